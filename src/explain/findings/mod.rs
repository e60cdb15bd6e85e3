//! Pure rules over the model: what is wrong, the evidence, and what to change.

mod cluster;
mod holders;
mod holdings;
mod idle;
mod incidents;
mod interventions;
mod kubernetes;
mod leak;
mod merging;
mod on_disk;
mod ranking;
mod retention;
mod statements;
#[cfg(test)]
mod tests;
mod urgent;
mod verdict;
mod wording;

use std::cmp::Reverse;

use serde::Serialize;

use self::merging::{Subject, shortlist};
pub use self::{
    merging::{conclude, merge},
    verdict::Verdict,
};
use crate::{
    domain::{
        records::{Event, EventKind, LastState, Pid, QueryId, Session, Tags},
        text::{Text, counted},
        units::{MB, Time},
    },
    explain::model::{Model, Past, PostMortem},
};

/// What one backend or statement holds gets no finding below this size.
const NOTABLE: u64 = 16 * MB;
/// From this size on it gets a warning, unless a setting asked for the memory.
const LARGE: u64 = 64 * MB;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    #[default]
    Info,
    Warning,
    Critical,
}

impl Severity {
    fn warning_if(condition: bool) -> Self {
        if condition { Self::Warning } else { Self::Info }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// A report keeps findings from earlier ticks, which speak of what is no longer so.
#[derive(Clone, Copy)]
pub enum Tense {
    Present,
    Past,
}

impl Tense {
    fn pick(self, present: &'static str, past: &'static str) -> &'static str {
        match self {
            Self::Present => present,
            Self::Past => past,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct FindingPart {
    pub cause: Option<&'static str>,
    pub holds: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Finding {
    pub id: &'static str,
    /// Its row in the table of causes.
    pub cause: Option<&'static str>,
    pub severity: Severity,
    /// When it was at its worst; for a statement, when that began.
    pub at: Time,
    /// How many incidents, or runs of its statement, it stands for.
    pub repeats: Option<u64>,
    /// The largest of the backends that it is about, the largest first; and how many more there are.
    pub pids: Vec<Pid>,
    pub more_pids: usize,
    /// Who ran the first of `statements`, in words; and that statement's id.
    pub who: Option<String>,
    pub query_id: Option<QueryId>,
    pub bytes: u64,
    pub summary: String,
    pub evidence: Vec<String>,
    pub statements: Vec<Text>,
    /// What `bytes` is made of, if it is one statement's.
    pub parts: Vec<FindingPart>,
    /// The setting that limits this memory, and the value that the remedy gives it.
    pub setting: Option<&'static str>,
    pub advised_value: Option<String>,
    pub remedy: String,
    /// What the remedy would save.
    pub saves_bytes: Option<u64>,
    /// What would stop it now. Only a critical finding has this.
    pub sql: Option<String>,
    #[serde(skip)]
    subject: Subject,
    /// Set if it describes a state or a setting and names no cause. Such a finding comes after those that do.
    #[serde(skip)]
    is_context: bool,
    /// The most that any finding had which this one has replaced. A slow decline must not wear the worst down.
    #[serde(skip)]
    most_bytes: u64,
    /// Ending the statements of `pids` frees it; otherwise it takes ending their sessions.
    #[serde(skip)]
    ends_with_statement: bool,
    /// Who holds it now, and how much. It is empty for what is over.
    #[serde(skip)]
    holders: Vec<(Pid, u64)>,
    /// The backend and the start of the one statement that it is about.
    #[serde(skip)]
    run: Option<(Pid, Time)>,
}

impl Finding {
    /// Whether it tells of one event, and not of a state.
    pub fn is_of_event(&self) -> bool {
        incidents::IDS.contains(&self.id) || [interventions::ID, kubernetes::EVICTED].contains(&self.id)
    }

    /// Says who ran its first statement.
    fn run_by(self, session: &Session, tags: &Tags, query_id: Option<QueryId>) -> Self {
        Self { who: session.describe_with_database(tags), query_id, ..self }
    }

    /// Makes it a finding about the statement of this process.
    fn about(self, state: &LastState) -> Self {
        let subject = Subject::of(state.query.as_ref().filter(|_| state.is_active()));
        Self { subject, ..self.run_by(&state.session, &state.tags, state.query_id) }
    }

    /// A key for sorting, in which the most important finding is lowest.
    pub fn rank(&self) -> impl Ord + use<> {
        // A kill comes before the findings that led up to it.
        (
            Reverse(self.severity),
            self.id != incidents::OOM_KILL,
            self.is_context,
            Reverse(self.repeats.filter(|_| self.is_of_event())),
            Reverse(self.bytes),
            self.id,
        )
    }
}

/// "backend 812", or "3 backends".
fn who(pids: &[Pid]) -> String {
    match pids {
        [pid] => format!("backend {pid}"),
        _ => counted(pids.len(), "backend"),
    }
}

/// Whether an amount that many backends add up to is large on this server.
fn is_large_in_sum(model: &Model, bytes: u64) -> bool {
    bytes >= (model.ledger.limit / 10).max(2 * LARGE)
}

fn is_near_limit(model: &Model) -> bool {
    let limit = model.state.host.nearest_limit();
    let share_left = limit.headroom() as f64 / limit.bytes as f64;
    share_left < 0.1 || share_left < 0.3 && model.time_to_limit().is_some_and(|left| left.as_secs() < 600)
}

/// The findings about what is held, or was. They have yet to go through `conclude`.
pub fn find_states(model: &Model, tense: Tense) -> Vec<Finding> {
    let mut groups = model.statement_groups();
    groups.retain(|group| !group.is_mixed());
    let mut findings = holders::find(model, &groups, tense);
    retention::add(model, &groups, tense, &mut findings);
    findings.extend(on_disk::find(model, tense));
    findings.extend(statements::find(model, &groups));
    findings.extend(cluster::find(model, tense));
    findings.extend(kubernetes::page_cache(model, tense));
    findings.extend(idle::find(model, &findings, tense));
    findings.extend(leak::find(model, &findings, tense));
    if is_near_limit(model) {
        findings.iter_mut().for_each(|finding| urgent::escalate(model, finding));
    }
    for finding in &mut findings {
        finding.at = finding.run.map_or(model.state.at, |(_, started)| started);
    }
    shortlist(findings)
}

/// The finding about an event, if it is an incident. A death's comes from its post-mortem instead.
pub fn of_event(event: &Event, post_mortems: &[PostMortem]) -> Option<Finding> {
    let finding = match &event.what {
        EventKind::FailedAllocation { bytes, backend } => {
            incidents::failed_allocation(event.at, *bytes, backend)
        }
        EventKind::Intervention(intervention) => intervention.finding(event.at),
        EventKind::ContainerStop(stop) => kubernetes::eviction(stop, post_mortems)?,
        _ => return None,
    };
    Some(Finding { at: event.at, ..finding })
}

pub fn find(model: &Model, tense: Tense) -> Vec<Finding> {
    let Past { events, post_mortems, .. } = &model.state.past;
    let of_events = events.iter().filter_map(|event| of_event(event, post_mortems));
    conclude(find_states(model, tense), post_mortems.iter().map(PostMortem::finding).chain(of_events))
}
