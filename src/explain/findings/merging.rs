//! Makes one list of the findings of many times: each distinct cause once, and its repeats with it.

use std::time::Duration;

use itertools::Itertools;

use super::{Finding, Severity, incidents::OOM_KILL, retention};
use crate::domain::{
    sql::normalise,
    text::{Text, counted},
    units::size,
};

const MOST_PIDS: usize = 20;
/// Of one cause, so many statements are remembered, and so many of those get a finding of their own.
const MOST_REMEMBERED: usize = 100;
const MOST_APART: usize = 3;
/// What was critical this shortly before an OOM kill led up to it.
const LEAD_UP: Duration = Duration::from_secs(600);

/// What tells a finding from the others of its cause.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Subject {
    /// Nothing does: it is about sessions, or about the cluster.
    #[default]
    Any,
    /// Its normalised text.
    Statement(Text),
    SeveralStatements,
    /// Something other than a session, which is to blame for a kill.
    Party(&'static str),
}

impl Subject {
    pub(super) fn of<'a>(queries: impl IntoIterator<Item = &'a Text>) -> Self {
        match queries.into_iter().unique().map(|query| normalise(query)).dedup().at_most_one() {
            Ok(only) => only.map_or(Self::Any, |text| Self::Statement(text.into())),
            Err(_) => Self::SeveralStatements,
        }
    }
}

impl Finding {
    fn kind(&self) -> (&'static str, Option<&'static str>) {
        (self.id, self.cause)
    }

    /// Whether both have the same cause, in the same statement.
    pub fn is_repeat_of(&self, other: &Self) -> bool {
        self.kind() == other.kind() && self.subject == other.subject && self.setting == other.setting
    }

    fn is_about_the_same(&self, other: &Self) -> bool {
        // What a statement has taken becomes its session's, if it is kept.
        let is_kept = || {
            [self, other].iter().any(|finding| finding.subject == Subject::Any)
                && self.pids.iter().take(MOST_PIDS).any(|pid| other.pids.contains(pid))
        };
        self.kind() == other.kind() && (self.subject == other.subject || is_kept())
    }
}

/// Keeps the worst of those that are about the same thing, and puts the most important first. Of two that are much
/// alike, it keeps the one that comes first.
pub(super) fn shortlist(findings: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
    let mut kept: Vec<Finding> = Vec::new();
    for mut finding in findings {
        let Some(known) = kept.iter_mut().find(|known| known.is_about_the_same(&finding)) else {
            kept.push(finding);
            continue;
        };
        let weight = |finding: &Finding, bytes| (finding.severity, !finding.is_context, bytes);
        let most = finding.bytes.max(finding.most_bytes);
        if weight(&finding, most / 16 * 15) > weight(known, known.bytes) {
            std::mem::swap(known, &mut finding);
        } else if known.severity == finding.severity {
            known.most_bytes = known.most_bytes.max(most);
        }
        if known.subject == finding.subject {
            known.repeats = known.repeats.max(finding.repeats);
        }
    }
    kept.sort_by_key(Finding::rank);
    kept
}

/// The worst of each, from the findings of two times. A run of a statement keeps only its later finding, which has
/// its whole peak, at the highest severity that it reached.
pub fn merge(mut later: Vec<Finding>, mut earlier: Vec<Finding>) -> Vec<Finding> {
    // That a statement's memory was retained says more than the statement alone, once its backend has gone.
    let is_retention = |finding: &Finding| finding.id == retention::ID && finding.run.is_some();
    later.retain(|new| {
        is_retention(new) || !earlier.iter().any(|old| is_retention(old) && old.run == new.run)
    });
    earlier.retain(|old| {
        let successor = later.iter_mut().find(|new| new.run.is_some() && new.run == old.run);
        successor.map(|new| new.severity = new.severity.max(old.severity)).is_none()
    });
    // A backend that was worth stopping earlier has moved on since, or its pid is another's.
    for old in &mut earlier {
        old.sql = later.iter().find(|new| new.is_about_the_same(old)).and_then(|new| new.sql.clone());
    }
    let mut merged = shortlist(later.into_iter().chain(earlier));
    let mut counts = rustc_hash::FxHashMap::default();
    merged.retain(|finding| {
        *counts.entry(finding.kind()).and_modify(|count| *count += 1).or_insert(1) <= MOST_REMEMBERED
    });
    merged
}

/// One finding for each cause: that of its latest incident, with the number of them all.
fn group_repeats(incidents: &[Finding]) -> Vec<Finding> {
    let mut groups: Vec<Finding> = Vec::new();
    for incident in incidents.iter().sorted_by_key(|incident| incident.at).rev() {
        match groups.iter_mut().find(|group| group.is_repeat_of(incident)) {
            Some(group) => group.repeats = group.repeats.map(|repeats| repeats + 1),
            None => groups.push(Finding { repeats: Some(1), ..incident.clone() }),
        }
    }
    groups
}

/// Leaves a few statements of each cause apart, and sums the smaller ones up in the first.
fn fold_smaller(findings: Vec<Finding>) -> Vec<Finding> {
    let by_kind = findings.into_iter().into_group_map_by(Finding::kind).into_values();
    let folded = by_kind.flat_map(|mut alike| {
        // One that has to be stopped now, or that had a large share of the worst, is never folded away.
        let worst = alike.iter().map(|finding| finding.bytes).max().unwrap_or(0);
        let mut place = 0;
        let smaller = alike.extract_if(.., |finding| {
            place += 1;
            let stands_out =
                finding.severity > Severity::Info && finding.bytes >= worst / 2 && place <= 3 * MOST_APART;
            place > MOST_APART && !stands_out && finding.sql.is_none()
        });
        let sizes = smaller.map(|finding| finding.bytes).collect_vec();
        if let Some(largest) = sizes.iter().max() {
            let count = counted(sizes.len(), "more statement");
            alike[0]
                .evidence
                .push(format!("Not listed: {count} with this cause, of up to {}", size(*largest)));
        }
        alike
    });
    folded.collect()
}

/// The list that people see, from the findings about states and those about each incident.
pub fn conclude(mut states: Vec<Finding>, incidents: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
    let incidents = Vec::from_iter(incidents);
    // What led up to a kill is over, and the kill's own finding is the critical one.
    for state in states.iter_mut().filter(|state| state.severity == Severity::Critical && state.sql.is_none())
    {
        let is_its_end = |kill: &Finding| {
            let has_taken_it = state.pids.iter().any(|pid| kill.pids.contains(pid));
            kill.id == OOM_KILL && kill.at >= state.at && (has_taken_it || kill.at.since(state.at) < LEAD_UP)
        };
        if incidents.iter().any(is_its_end) {
            state.severity = Severity::Warning;
        }
    }
    states.sort_by_key(Finding::rank);
    let mut findings = [fold_smaller(states), group_repeats(&incidents)].concat();
    for finding in &mut findings {
        finding.more_pids = finding.pids.len().saturating_sub(MOST_PIDS);
        finding.pids.truncate(MOST_PIDS);
    }
    findings.sort_by_key(|finding| (finding.rank(), finding.cause, finding.at));
    findings
}
