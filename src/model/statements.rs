//! Statements, grouped by their normalised text.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    recording::{ContextTotal, Statement, Work},
    sql::normalise,
    text::Text,
    units::Time,
};

const MOST_GROUPS: usize = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatementGroup {
    pub text: Text,
    pub runs: u64,
    pub running: u64,
    pub last: Time,
    /// Sums over the runs.
    pub peak_bytes: u64,
    pub left_bytes: u64,
    pub milliseconds: u64,
    pub work: Work,
    pub most_index_passes: u64,
    /// The run with the highest peak, with the fullest contexts of any run that came close to it.
    pub worst: Statement,
}

impl StatementGroup {
    /// Of a statement that runs again and again, only some runs have their contexts walked.
    fn take_fuller_contexts(&mut self, run: &Statement) {
        let worst = &mut self.worst;
        let is_close = run.peak_bytes >= worst.peak_bytes / 8 * 7;
        if is_close && ContextTotal::sum(&run.contexts) > ContextTotal::sum(&worst.contexts) {
            (worst.contexts, worst.holder) = (run.contexts.clone(), run.holder.clone());
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatementGroups(BTreeMap<Text, StatementGroup>);

impl StatementGroups {
    pub fn add(&mut self, statement: &Statement) {
        let text = Text::from(
            statement.query.as_ref().map_or_else(|| "(text unknown)".to_owned(), |query| normalise(query)),
        );
        let group = self.0.entry(text.clone()).or_insert_with(|| StatementGroup {
            text,
            runs: 0,
            running: 0,
            last: statement.started,
            peak_bytes: 0,
            left_bytes: 0,
            milliseconds: 0,
            work: Work::default(),
            most_index_passes: 0,
            worst: statement.clone(),
        });
        group.runs += 1;
        group.running += u64::from(statement.ended.is_none());
        group.last = group.last.max(statement.ended.unwrap_or(statement.started));
        group.peak_bytes += statement.peak_bytes;
        group.left_bytes += statement.left_bytes.unwrap_or(0);
        group.milliseconds +=
            statement.ended.map_or(0, |ended| ended.since(statement.started).as_millis() as u64);
        group.work = group.work.combine(&statement.work, u64::saturating_add);
        group.most_index_passes = group.most_index_passes.max(statement.work.index_passes);
        if statement.peak_bytes > group.worst.peak_bytes {
            let displaced = std::mem::replace(&mut group.worst, statement.clone());
            group.take_fuller_contexts(&displaced);
        } else {
            group.take_fuller_contexts(statement);
        }

        if self.0.len() > MOST_GROUPS + MOST_GROUPS / 2 {
            // The largest stay, and so do the latest.
            let groups = || self.0.values();
            let largest = groups().k_largest_by_key(MOST_GROUPS / 2, |group| group.worst.peak_bytes);
            let kept: Vec<Text> = largest
                .chain(groups().k_largest_by_key(MOST_GROUPS / 2, |group| group.last))
                .map(|group| group.text.clone())
                .collect();
            self.0.retain(|text, _| kept.contains(text));
        }
    }

    pub fn by_peak(self) -> Vec<StatementGroup> {
        self.0.into_values().sorted_by_key(|group| Reverse(group.worst.peak_bytes)).collect()
    }
}
