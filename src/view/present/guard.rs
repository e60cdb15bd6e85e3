//! Alarms and interventions: each in one line, and the top of its page.

use super::{Document, Tone};
use crate::{
    domain::{
        records::{Action, Alarm, Event, EventKind, Intervention, Team},
        text::{clip, or_blank},
        units::size,
    },
    explain::findings::Tense,
};

const LONGEST_STATEMENT: usize = 200;

/// What ends a line of the log that is about a statement.
pub fn statement(query: Option<&str>) -> String {
    or_blank(query.map(|query| format!(". Statement: {}", clip(query, LONGEST_STATEMENT))))
}

fn holding(team: &Team, tense: Tense) -> String {
    format!(". {}{}", team.describe(tense), statement(team.state.query.as_deref()))
}

fn alarm_headline(alarm: &Alarm) -> String {
    let subject = if alarm.is_guarded { "The guard will" } else { "With --guard, pgmemtrace would" };
    let pid = or_blank(alarm.culprit.as_ref().map(|team| team.state.pid));
    let plan = match (alarm.plan, &alarm.culprit) {
        (Ok(Action::Terminate), _) => format!("terminate backend {pid} near the limit"),
        (Ok(_), _) => format!("cancel the statement of backend {pid} near the limit"),
        (Err(restraint), Some(_)) => format!("leave backend {pid} alone: {}", restraint.words()),
        (Err(restraint), None) => format!("stop nothing: {}", restraint.words()),
    };
    format!(
        "A kill is in sight, with {} of {} left. {subject} {plan}",
        size(alarm.headroom),
        size(alarm.limit)
    )
}

pub fn alarm(alarm: &Alarm) -> String {
    alarm_headline(alarm) + &or_blank(alarm.culprit.as_ref().map(|team| holding(team, Tense::Present)))
}

pub fn intervention(intervention: &Intervention) -> String {
    intervention.headline() + &holding(&intervention.team, Tense::Past)
}

/// What the client was told, which does not say why.
fn clients_error(action: Action) -> &'static str {
    match action {
        Action::Cancel => "canceling statement due to user request",
        Action::Terminate => "terminating connection due to administrator command",
        Action::RefuseMemory => "out of memory",
    }
}

/// `team` is the event's.
pub(super) fn add_page(event: &Event, team: &Team, document: &mut Document) {
    let (headline, error) = match &event.what {
        EventKind::Intervention(done) => (done.headline(), Some(clients_error(done.action).to_owned())),
        EventKind::Alarm(alarm) => (alarm_headline(alarm), None),
        _ => return,
    };
    document.heading(format!("{}: {headline}", event.at));
    document.text(Tone::Plain, format!("{}.", team.describe(Tense::Past)));
    document.text(Tone::Plain, team.cause_and_remedy().1);
    document.facts([("Its client saw", error)]);
}
