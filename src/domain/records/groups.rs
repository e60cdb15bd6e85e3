//! Statements, summed by their normalised text and by who ran them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, btree_map::Entry},
};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{ContextTotal, Statement, Work};
use crate::domain::{
    sql::normalise,
    text::Text,
    units::{Gain, Time},
};

const MOST_GROUPS: usize = 100;
/// The text of the group that takes the runs of those that there is no room for.
const OTHERS: &str = "(other statements)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatementGroup {
    pub text: Text,
    pub runs: u64,
    pub running: u64,
    pub last: Time,
    /// This and the next three are sums over the runs.
    pub peak_bytes: u64,
    pub left_bytes: u64,
    pub milliseconds: u64,
    pub work: Work,
    pub most_index_passes: u64,
    /// The run with the highest peak, with the fullest contexts of any run that came close to it.
    pub worst: Statement,
}

impl StatementGroup {
    pub fn of(run: &Statement) -> Self {
        Self {
            text: run.query.as_ref().map_or_else(|| "(text unknown)".into(), |query| normalise(query).into()),
            runs: 1,
            running: run.ended.is_none().into(),
            last: run.ended.unwrap_or(run.started),
            peak_bytes: run.peak_bytes,
            left_bytes: run.left_bytes.unwrap_or(0),
            milliseconds: run.ended.map_or(0, |ended| ended.since(run.started).as_millis() as u64),
            work: run.work,
            most_index_passes: run.work.index_passes,
            worst: run.clone(),
        }
    }

    /// What tells it from every other group. Runs of different roles, applications or tags are kept apart.
    pub fn key(&self) -> Text {
        let Statement { session, tags, .. } = &self.worst;
        if self.is_mixed() {
            return self.text.clone();
        }
        format!("{:?}", (&self.text, session.current_role(), &session.application, tags)).into()
    }

    /// Whether this is the group that collects the runs of many different statements.
    pub fn is_mixed(&self) -> bool {
        &*self.text == OTHERS
    }

    /// The mean time of the runs that have ended.
    pub fn mean_milliseconds(&self) -> Option<u64> {
        self.milliseconds.checked_div(self.runs.saturating_sub(self.running))
    }

    fn absorb(&mut self, mut other: Self) {
        self.runs.gain(other.runs);
        self.running.gain(other.running);
        self.last = self.last.max(other.last);
        self.peak_bytes.gain(other.peak_bytes);
        self.left_bytes.gain(other.left_bytes);
        self.milliseconds.gain(other.milliseconds);
        self.work = self.work.combine(&other.work, u64::saturating_add);
        self.most_index_passes = self.most_index_passes.max(other.most_index_passes);
        if other.worst.peak_bytes > self.worst.peak_bytes {
            std::mem::swap(&mut self.worst, &mut other.worst);
        }
        // Of a statement that runs again and again, only some runs have their contexts walked.
        let (is_mixed, mut lesser) = (self.is_mixed(), other.worst);
        let is_close = lesser.peak_bytes >= self.worst.peak_bytes / 8 * 7;
        if !is_close || is_mixed {
            return;
        }
        let read = |run: &Statement| run.execution.as_ref().map(|execution| execution.working_bytes);
        if read(&lesser) > read(&self.worst) {
            self.worst.execution = lesser.execution.take();
        }
        let sampled = |run: &Statement| run.profile.as_ref().map(|profile| profile.bytes);
        if sampled(&lesser) > sampled(&self.worst) {
            self.worst.profile = lesser.profile.take();
        }
        if ContextTotal::sum(&lesser.contexts) > ContextTotal::sum(&self.worst.contexts) {
            self.worst.contexts = lesser.contexts;
            self.worst.context_growth = lesser.context_growth;
            self.worst.recorded_holder = lesser.recorded_holder;
        }
    }
}

/// A bounded number of groups, in which every run is counted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Text, StatementGroup>")]
pub struct StatementGroups(BTreeMap<Text, StatementGroup>);

/// The keys in a file are not relied on, since a release may tell groups apart in another way.
impl From<BTreeMap<Text, StatementGroup>> for StatementGroups {
    fn from(recorded: BTreeMap<Text, StatementGroup>) -> Self {
        let mut groups = Self::default();
        recorded.into_values().for_each(|group| groups.insert(group));
        groups
    }
}

impl StatementGroups {
    pub fn add(&mut self, run: &Statement) {
        self.merge(StatementGroup::of(run));
    }

    pub fn merge(&mut self, group: StatementGroup) {
        self.insert(group);
        if self.0.len() > MOST_GROUPS + MOST_GROUPS / 2 {
            self.condense(MOST_GROUPS);
        }
    }

    fn insert(&mut self, group: StatementGroup) {
        match self.0.entry(group.key()) {
            Entry::Occupied(mut known) => known.get_mut().absorb(group),
            Entry::Vacant(place) => drop(place.insert(group)),
        }
    }

    /// Keeps about `most` groups apart: the largest, and the latest. The rest become one.
    pub fn condense(&mut self, most: usize) {
        let groups = || self.0.values();
        let largest = groups().k_largest_by_key(most / 2, |group| group.worst.peak_bytes);
        let latest = groups().k_largest_by_key(most / 2, |group| group.last);
        let kept: Vec<Text> = largest.chain(latest).map(StatementGroup::key).collect();
        for (key, group) in std::mem::take(&mut self.0) {
            let text = if kept.contains(&key) { group.text.clone() } else { OTHERS.into() };
            self.insert(StatementGroup { text, ..group });
        }
    }

    pub fn by_peak(self) -> Vec<StatementGroup> {
        self.0.into_values().sorted_by_key(|group| Reverse(group.worst.peak_bytes)).collect()
    }
}
