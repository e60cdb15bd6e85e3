//! Alarms and interventions, as JSON.

use serde_json::{Value, json};

use super::json::{last_state, with_fields};
use crate::{
    domain::records::{Action, Alarm, Event, EventKind, Intervention, Reason, Team},
    view::present::events::Item,
};

fn team(team: &Team) -> Value {
    let (cause, remedy) = team.cause_and_remedy();
    let fields = json!({
        "application": team.state.session.application,
        "workers": team.workers,
        "dynamic_shared_bytes": team.dynamic_shared,
        "cause": cause,
        "remedy": remedy,
    });
    with_fields(last_state(&team.state), fields)
}

pub fn alarm(alarm: &Alarm) -> Value {
    let fields = json!({
        "action": alarm.plan.ok(),
        "restraint": alarm.plan.err(),
        "guarded": alarm.is_guarded,
        "limit_bytes": alarm.limit,
        "headroom_bytes": alarm.headroom,
    });
    with_fields(
        alarm.culprit.as_ref().map_or(json!({ "pid": null, "query": null, "cause": null }), team),
        fields,
    )
}

pub fn intervention(intervention: &Intervention) -> Value {
    let fields = json!({
        "action": intervention.action,
        "reason": intervention.reason,
        "limit_bytes": intervention.limit,
        "headroom_bytes": intervention.headroom,
    });
    with_fields(team(&intervention.team), fields)
}

/// One for each signal or refused block, with what came of it.
pub(super) fn interventions(events: &[Event]) -> Value {
    let signals = events.iter().enumerate().filter_map(|(at, event)| {
        let EventKind::Intervention(signal) = &event.what else { return None };
        let (pid, mut was_refused, mut freed) =
            (signal.team.state.pid, signal.action == Action::RefuseMemory, None);
        let sequel = if was_refused { &[] } else { &events[at + 1..] };
        for later in sequel {
            match &later.what {
                EventKind::Freed { pid: other, bytes } if *other == pid => freed = Some(*bytes),
                EventKind::Intervention(next) if next.team.state.pid == pid => match next.action {
                    Action::RefuseMemory => was_refused = true,
                    _ => freed = Some(0),
                },
                _ => {}
            }
            if freed.is_some() {
                break;
            }
        }
        let fields = json!({
            "at": event.at,
            "summary": Item::Event(event).summary(),
            "memory_refused": was_refused,
            "freed_bytes": freed,
        });
        (signal.reason != Reason::GrewAfterCancel).then(|| with_fields(intervention(signal), fields))
    });
    signals.collect()
}
