//! What somebody should hear of at once: a kill in sight, a new warning, a death or an intervention.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::{
    present::{events::Item, guard::statement},
    report::{json, json_guard},
};
use crate::{
    domain::{
        records::{Cause, Event, EventKind, Tick},
        text::counted,
        units::Time,
    },
    explain::{
        findings::{self, Finding, Severity, Tense},
        model::{Model, PostMortem},
    },
};

const BETWEEN_SEARCHES: Duration = Duration::from_secs(5);
/// A warning is new again once it has been gone for this long.
const FORGOTTEN: Duration = Duration::from_secs(600);
/// So many alerts in a minute are passed on, and the rest counted. Deaths are always passed on.
const MOST_PER_MINUTE: u32 = 20;

pub struct Alert {
    pub line: String,
    pub json: Value,
}

#[derive(Default)]
pub struct Alerts {
    searched: Option<Instant>,
    /// By each finding's id and cause: its highest severity, and when it was last seen.
    warnings: FxHashMap<(&'static str, Option<&'static str>), (Severity, Instant)>,
    /// When the present minute began, and how many alerts it has had.
    minute: Option<(Instant, u32)>,
    left_out: u64,
}

impl Alert {
    fn new(kind: &str, at: Time, line: String, details: Value, model: &Model) -> Self {
        let fields = json!({
            "event": kind,
            "at": at,
            "summary": line,
            "cluster": json::identity(&model.state.cluster),
        });
        Self { line, json: json::with_fields(details, fields) }
    }

    fn of_event(event: &Event, model: &Model) -> Option<Self> {
        let summary = || Item::Event(event).summary();
        let (kind, line, details) = match &event.what {
            EventKind::Alarm(alarm) => ("kill_in_sight", summary(), json_guard::alarm(alarm)),
            EventKind::Intervention(done) => ("intervention", summary(), json_guard::intervention(done)),
            EventKind::FailedAllocation { backend, .. } => (
                "failed_allocation",
                summary() + &statement(backend.query.as_deref()),
                json::last_state(backend),
            ),
            // A crash has one post-mortem, which counts its further deaths.
            EventKind::Death(death) => {
                let post_mortem = PostMortem::of(&model.state.past.post_mortems, event.at, death)?;
                let finding = post_mortem.finding();
                let words = match death.cause {
                    Cause::OomKill => finding.summary,
                    _ => Item::Death(post_mortem).summary(),
                };
                let line = words + &statement(finding.statements.first().map(|query| &**query));
                ("death", line, json::death(event.at, death, Some(post_mortem)))
            }
            _ => return None,
        };
        Some(Self::new(kind, event.at, line, details, model))
    }

    fn of_finding(finding: &Finding, model: &Model) -> Self {
        let query = finding.statements.first().map(|query| &**query);
        let label = if finding.severity == Severity::Critical { "Critical" } else { "Warning" };
        let line = format!("{label}: {}{}", finding.summary, statement(query));
        let details =
            json::with_fields(json!(finding), json!({ "pid": finding.pids.first(), "query": query }));
        Self::new("warning", model.state.at, line, details, model)
    }
}

impl Alerts {
    /// Whether this event reaches the log as an alert.
    pub fn covers(what: &EventKind) -> bool {
        use EventKind::*;
        matches!(what, Alarm(_) | Intervention(_) | FailedAllocation { .. } | Death(_))
    }

    fn new_warnings(&mut self, model: &Model) -> Vec<Alert> {
        if self.searched.is_some_and(|searched| searched.elapsed() < BETWEEN_SEARCHES) {
            return Vec::new();
        }
        let now = *self.searched.insert(Instant::now());
        self.warnings.retain(|_, (_, seen)| now - *seen < FORGOTTEN);
        let mut found = findings::find(model, Tense::Present);
        found.retain(|finding| {
            if finding.severity == Severity::Info || finding.is_of_event() {
                return false;
            }
            let (told, seen) =
                self.warnings.entry((finding.id, finding.cause)).or_insert((Severity::Info, now));
            *seen = now;
            std::mem::replace(told, finding.severity.max(*told)) < finding.severity
        });
        found.iter().map(|finding| Alert::of_finding(finding, model)).collect()
    }

    /// The alerts that `tick` brings. The model has taken it in.
    pub fn after(&mut self, tick: &Tick, model: &Model) -> Vec<Alert> {
        let mut alerts = Vec::from_iter(tick.events.iter().filter_map(|event| Alert::of_event(event, model)));
        alerts.extend(self.new_warnings(model));
        if self.minute.take_if(|(began, _)| began.elapsed() >= Duration::from_secs(60)).is_some()
            && let count @ 1.. = std::mem::take(&mut self.left_out)
        {
            log::info!("{} left out in the last minute: the recording has them", counted(count, "alert"));
        }
        alerts.retain(|alert| {
            let (_, count) = self.minute.get_or_insert((Instant::now(), 0));
            *count += 1;
            let is_passed_on = *count <= MOST_PER_MINUTE || alert.json["event"] == "death";
            self.left_out += u64::from(!is_passed_on);
            is_passed_on
        });
        alerts
    }
}
