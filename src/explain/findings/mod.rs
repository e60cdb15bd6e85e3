//! Pure rules over the model: what is wrong, the evidence, and what to change.

mod cluster;
mod holders;
mod holdings;
mod idle;
mod incidents;
mod interventions;
mod kubernetes;
mod leak;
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

pub use self::verdict::Verdict;
use crate::{
    domain::{
        records::Pid,
        text::{Text, counted},
        units::{MB, Time},
    },
    explain::model::Model,
};

/// What one backend or statement holds gets no finding below this size.
const NOTABLE: u64 = 16 * MB;
/// From this size on it gets a warning, unless a setting asked for the memory.
const LARGE: u64 = 64 * MB;
const MOST_PIDS: usize = 20;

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
    /// The backends that it is about, the largest first.
    pub pids: Vec<Pid>,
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

    /// A key for sorting, in which the most important finding is lowest.
    pub fn rank(&self) -> impl Ord + use<> {
        // A kill comes before the findings that led up to it.
        (
            Reverse(self.severity),
            self.id != incidents::OOM_KILL,
            self.is_context,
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

/// Keeps one finding of each kind, and puts the most important first. Of two that are much alike, it keeps the
/// one that comes first.
fn shortlist(findings: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
    let mut kept: Vec<Finding> = Vec::new();
    for finding in findings {
        let weight = |finding: &Finding, bytes| (finding.severity, !finding.is_context, bytes);
        let most = finding.bytes.max(finding.most_bytes);
        match kept.iter_mut().find(|known| (known.id, known.cause) == (finding.id, finding.cause)) {
            Some(known) if weight(&finding, most / 16 * 15) > weight(known, known.bytes) => *known = finding,
            Some(known) if known.severity == finding.severity => {
                known.most_bytes = known.most_bytes.max(most)
            }
            Some(_) => {}
            None => kept.push(finding),
        }
    }
    kept.sort_by_key(Finding::rank);
    kept
}

/// The worst of each kind, from the findings of two times. A statement keeps only its later finding, which has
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
    earlier.iter_mut().for_each(|old| {
        old.sql = later
            .iter()
            .find(|new| (new.id, new.cause) == (old.id, old.cause))
            .and_then(|new| new.sql.clone());
    });
    shortlist(later.into_iter().chain(earlier))
}

pub fn find(model: &Model, tense: Tense) -> Vec<Finding> {
    let mut groups = model.statement_groups();
    groups.retain(|group| !group.is_mixed());
    let mut findings = holders::find(model, &groups, tense);
    retention::add(model, &groups, tense, &mut findings);
    findings.extend(on_disk::find(model, tense));
    findings.extend(statements::find(model, &groups));
    findings.extend(cluster::find(model, tense));
    findings.extend(idle::find(model, &findings, tense));
    findings.extend(leak::find(model, &findings, tense));
    if is_near_limit(model) {
        findings.iter_mut().for_each(|finding| urgent::escalate(model, finding));
    }
    findings.extend(incidents::find(model));
    findings.extend(interventions::find(model));
    findings.extend(kubernetes::find(model, tense));
    findings.iter_mut().for_each(|finding| finding.pids.truncate(MOST_PIDS));
    shortlist(findings)
}
