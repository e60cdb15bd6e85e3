//! What is observed, as the types that a recording holds. docs/recording.md describes the file.
//!
//! Every type here is part of the file format. A later release may add fields and kinds of event.
//! A figure that is added has to be an `Option`, so that it is unknown in the recordings that lack it.

mod backend;
mod census;
mod cluster;
mod contexts;
mod event;
mod execution;
mod groups;
mod growth;
mod guard;
mod pod;
mod profile;
mod query_id;
mod unknown;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub use self::{
    backend::*,
    census::*,
    cluster::*,
    contexts::*,
    event::*,
    execution::*,
    groups::{StatementGroup, StatementGroups},
    growth::*,
    guard::*,
    pod::*,
    profile::{Profile, Profiler},
    query_id::QueryId,
    unknown::{known_items, known_or_none},
};
use crate::domain::units::Time;

/// How the host's clock has been set since the recorder started. Times are in order between two steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockSteps {
    pub count: u32,
    /// The sum of all the steps. Forward is positive.
    pub milliseconds: i64,
}

impl ClockSteps {
    /// What the clock would have said at `time`, had it never been set.
    pub fn undo(self, time: Time) -> Time {
        time.shifted(self.milliseconds.saturating_neg())
    }
}

/// Processes that came and went, and are recorded only in sum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BriefProcesses {
    pub count: u64,
    pub counters: Counters,
}

/// All that changed since the tick before.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tick {
    pub at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub clock_steps: ClockSteps,
    pub cluster: Option<Cluster>,
    pub host: Option<Host>,
    pub shared: Option<Shared>,
    /// Their order matters: a pid may exit and be born again within one tick.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<Update>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub statements: Vec<Statement>,
    /// The runs that ended and are not among `statements`, in sum.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_statements: Vec<StatementGroup>,
    pub more_processes: Option<Box<BriefProcesses>>,
    /// All dynamic shared memory, as the hooks measured it. Otherwise it is summed from each backend's segments.
    pub dynamic_shared: Option<u64>,
    /// How far private memory had been above its present size since the tick before: together with that, if known.
    pub spike: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub growth: Vec<Growth>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "known_items")]
    pub events: Vec<Event>,
    #[serde(default, deserialize_with = "known_or_none")]
    pub trace: Option<Trace>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_events: u64,
    /// So many ticks before this one could not be written. It has their events, and nothing else.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_ticks: u64,
    /// The CPU time that pgmemtrace itself used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost_us: u64,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn invented(path: &str, read: &Value, recorded: &Value) -> Vec<String> {
        let within = |key: String, read, recorded| invented(&format!("{path}/{key}"), read, recorded);
        match read {
            Value::Object(fields) => {
                fields.iter().flat_map(|(key, field)| within(key.clone(), field, &recorded[key])).collect()
            }
            Value::Array(items) => {
                (0..items.len()).flat_map(|at| within(at.to_string(), &items[at], &recorded[at])).collect()
            }
            Value::Number(_) if !recorded.is_number() => vec![path.to_owned()],
            _ => Vec::new(),
        }
    }

    #[test]
    fn reading_an_old_tick_makes_up_no_figure() {
        let ticks = Vec::from_iter(
            crate::testing::LINES
                .iter()
                .filter(|line| line["pgmemtrace"].is_null() && line["past"].is_null()),
        );
        assert!(ticks.len() > 100);
        for recorded in ticks {
            let read = serde_json::to_value(Tick::deserialize(recorded).unwrap()).unwrap();
            assert_eq!(invented("", &read, recorded), [""; 0]);
        }
    }
}
