//! Who holds what: each running statement as a whole, and each backend's lasting memory by its cause.
//!
//! Every byte is in one holding at most, so that it gets one finding.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::NOTABLE;
use crate::{
    domain::{
        records::{
            Backend, ContextTotal, Lifetime, Pid, Profile, Profiler, Session, Statement, StatementGroup,
        },
        text::Text,
        units::{MB, Total, sum},
    },
    explain::{
        causes::{Account, Evidence, Part, Place, task_of},
        model::Model,
    },
};

/// A backend whose contexts add up to less than this has nothing to report.
const USUAL_CONTEXTS: u64 = 3 * MB;

pub(super) enum Source<'a> {
    /// A statement's peak, and how many runs that is the largest of.
    Statement(&'a Statement, u64),
    /// What a backend has for a statement that was not followed from its start.
    Working(&'a Backend),
    /// One cause's share of what a backend keeps between statements.
    Lasting(&'a Backend),
}

pub(super) struct Holding<'a> {
    pub source: Source<'a>,
    pub pid: Pid,
    pub bytes: u64,
    /// It has at least one part.
    pub account: Account<'a>,
}

impl<'a> Holding<'a> {
    fn whole(source: Source<'a>, pid: Pid, evidence: Evidence<'a>) -> Option<Self> {
        let (bytes, account) = (evidence.total(), Account::of(evidence));
        (bytes >= MB && !account.parts.is_empty()).then_some(Self { source, pid, bytes, account })
    }

    pub fn of_statement(statement: &'a Statement, runs: u64) -> Option<Self> {
        Self::whole(Source::Statement(statement, runs), statement.pid, Evidence::of_statement(statement))
    }

    pub fn main(&self) -> &Part<'a> {
        &self.account.parts[0]
    }

    pub fn query(&self) -> Option<&'a Text> {
        match self.source {
            Source::Statement(statement, _) => statement.query.as_ref(),
            Source::Working(backend) => backend.activity.query.as_ref(),
            Source::Lasting(_) => None,
        }
    }
}

/// A backend with its parallel workers, the leader first.
struct Team<'a> {
    members: Vec<&'a Backend>,
    shared: u64,
}

impl<'a> Team<'a> {
    /// All that it had at its last inspections, as far as it still has that.
    fn evidence(&self) -> Evidence<'a> {
        let leader = self.members[0];
        let contexts = ContextTotal::by_name(self.members.iter().flat_map(|member| member.context_totals()));
        let outside = |member: &&Backend| {
            member.ledger.as_ref().map_or(0, |ledger| ledger.other).min(member.counters.private())
        };
        // The contexts can be newer than the ledger, and then they have what the backend has gained since.
        let in_contexts = self.members.iter().map(|member| {
            let elsewhere =
                member.ledger.as_ref().map_or(0, |ledger| ledger.total.saturating_sub(ledger.in_contexts));
            member.counters.private().saturating_sub(elsewhere)
        });
        let allocated = ContextTotal::sum(&contexts);
        Evidence {
            in_contexts: in_contexts.total().min(sum([allocated, allocated / 8])),
            outside: self.members.iter().map(outside).total(),
            shared: self.shared,
            allocated: Evidence::sizes(&contexts),
            contexts,
            execution: leader.execution().map(|execution| &**execution),
            settings: leader.details.settings,
            is_autovacuum: leader.session.is(Session::AUTOVACUUM),
            has_jit: leader.details.has_jit,
            ..Evidence::default()
        }
    }
}

/// Moves the contexts that `is_moved` picks into evidence of their own, with their share of the touched bytes.
/// What stays is what lasts, and is taken to have been touched first.
fn split_off<'a>(evidence: &mut Evidence<'a>, is_moved: impl Fn(&Evidence, &str) -> bool) -> Evidence<'a> {
    let (moved, kept): (Vec<_>, Vec<_>) =
        evidence.allocated.iter().cloned().partition(|(name, _)| is_moved(evidence, name));
    let all = evidence.allocated.iter().map(|(_, bytes)| *bytes).total();
    let lasting = kept.iter().map(|(_, bytes)| *bytes).total();
    let overhead = (evidence.in_contexts as f64 / all.max(1) as f64).max(1.0);
    let lasting = evidence.in_contexts.min((lasting as f64 * overhead) as u64);
    let in_contexts = std::mem::replace(&mut evidence.in_contexts, lasting) - lasting;
    evidence.allocated = kept;
    Evidence { in_contexts, allocated: moved, outside: 0, shared: 0, ..evidence.clone() }
}

fn take_away(evidence: &mut Evidence, statement: &Evidence) {
    for (name, bytes) in &mut evidence.allocated {
        let grown = statement.allocated_in(&[name]).min(*bytes);
        *bytes -= grown;
        evidence.in_contexts = evidence.in_contexts.saturating_sub(grown);
    }
    evidence.outside = evidence.outside.saturating_sub(statement.outside);
}

/// Whether a backend's contexts were read during the statement that it runs now, as far as that can be told.
fn shows_statement(model: &Model, backend: &Backend) -> bool {
    let inspected = backend.ledger.as_ref().map(|ledger| ledger.at).max(model.state.past.since);
    match backend.execution() {
        _ if backend.activity.state.is_none() => true,
        Some(_) => backend.current_execution().is_some(),
        None => backend.activity.started <= inspected,
    }
}

/// The holding of the statement that the team runs. It is taken out of `evidence`, which keeps what lasts.
fn working<'a>(model: &'a Model, leader: &'a Backend, evidence: &mut Evidence<'a>) -> Option<Holding<'a>> {
    // On an unknown major, no session has a state.
    let is_running = leader.activity.is_active() || leader.activity.state.is_none();
    let statement = model.state.running.get(&leader.pid);
    let mut found = split_off(evidence, |evidence, name| match evidence.lifetime_of(name) {
        Some(Lifetime::Statement) => true,
        Some(Lifetime::Transaction) => is_running,
        _ => false,
    });
    found.shared = std::mem::take(&mut evidence.shared);
    let is_current = shows_statement(model, leader);
    if let Some(statement) =
        statement.filter(|statement| !is_current || statement.peak_bytes >= found.total() / 4 * 3)
    {
        take_away(evidence, &Evidence::of_statement(statement));
        if statement.workers == 0 {
            // Blocks that came and went during an inspection seem to be in no context. What lasts can be no more
            // than what the backend had besides the statement.
            let most = leader.counters.peak_private.max(leader.counters.private());
            let besides = most.saturating_sub(statement.peak_bytes.saturating_sub(statement.dsm_bytes));
            evidence.outside = evidence.outside.min(besides.saturating_sub(evidence.in_contexts));
        }
        return Holding::of_statement(statement, 1);
    }
    if !is_running || !is_current {
        return None;
    }
    if leader.activity.is_active() && found.in_contexts >= NOTABLE {
        found.outside = std::mem::take(&mut evidence.outside);
    }
    found.profile = statement.and_then(|statement| statement.profile.as_ref());
    found.task = task_of(statement.and_then(|statement| statement.task), found.execution, found.profile);
    Holding::whole(Source::Working(leader), leader.pid, found)
}

/// The code that grew each backend with much outside contexts: in the statement that left the most behind,
/// or else in the last minutes.
pub(super) fn lasting_profiles(model: &Model, groups: &[StatementGroup]) -> FxHashMap<Pid, Profile> {
    let outside = |backend: &Backend| Some(backend.ledger.as_ref()?.other).filter(|bytes| *bytes >= NOTABLE);
    let mut recent: FxHashMap<Pid, Profiler> = FxHashMap::default();
    for (_, growth) in &model.history.stacks {
        if model.state.backends.get(&growth.pid).and_then(outside).is_some() {
            // A frame without a name is called by its library and its address.
            let libraries = growth.frames.iter().filter_map(|frame| Some(frame.split_once("+0x")?.0.into()));
            let functions = growth.frames.iter().filter(|frame| !frame.contains("+0x")).cloned();
            recent.entry(growth.pid).or_default().add(
                &functions.collect_vec(),
                &libraries.collect_vec(),
                growth.bytes,
            );
        }
    }
    let profiles = model.state.backends.values().filter_map(|backend| {
        let least = Some(outside(backend)? / 2);
        let runs = groups.iter().map(|group| &group.worst);
        let culprit = runs
            .filter(|run| run.pid == backend.pid && run.left_bytes >= least)
            .max_by_key(|run| run.left_bytes);
        let profile =
            culprit.and_then(|run| run.profile.clone()).or_else(|| recent.get(&backend.pid)?.profile());
        Some((backend.pid, profile?))
    });
    profiles.collect()
}

/// One holding if one cause has most of what the backend keeps, and otherwise one for each cause.
fn lasting<'a>(
    leader: &'a Backend,
    evidence: Evidence<'a>,
    profile: Option<&'a Profile>,
) -> Vec<Holding<'a>> {
    let ledger =
        leader.ledger.as_ref().filter(|ledger| !ledger.is_estimate() && !leader.activity.is_active());
    let spare = leader.counters.private().saturating_sub(evidence.total());
    let retained = ledger.map_or(0, |ledger| ledger.retained.min(spare));
    // The stacks are of use only for what no context's name explains.
    let profile = profile.filter(|_| evidence.outside > evidence.in_contexts);
    let Account { evidence, parts } = Account::of(Evidence { retained, profile, ..evidence });
    let is_worth_listing = |part: &Part| match part.largest().place {
        // Loading LLVM alone takes about twice this much.
        Place::Outside => part.touched >= if evidence.has_jit { 2 * NOTABLE } else { NOTABLE },
        Place::Context(_) => part.touched >= MB && ContextTotal::sum(&evidence.contexts) >= USUAL_CONTEXTS,
        _ => false,
    };
    let holding = |bytes, parts| Holding {
        source: Source::Lasting(leader),
        pid: leader.pid,
        bytes,
        account: Account { evidence: evidence.clone(), parts },
    };
    if parts.first().is_some_and(|main| is_worth_listing(main) && main.touched >= evidence.total() / 5 * 3) {
        return vec![holding(evidence.total(), parts)];
    }
    parts.into_iter().filter(is_worth_listing).map(|part| holding(part.touched, vec![part])).collect()
}

/// What is held now, the largest first.
pub(super) fn current<'a>(model: &'a Model, profiles: &'a FxHashMap<Pid, Profile>) -> Vec<Holding<'a>> {
    let (state, shared) = (&model.state, FxHashMap::from_iter(model.state.segment_holders()));
    let has_much = |backend: &&Backend| {
        backend.contexts.as_ref().is_some_and(|contexts| contexts.total() >= USUAL_CONTEXTS)
            || backend.ledger.as_ref().is_some_and(|ledger| ledger.other >= NOTABLE)
            || shared.contains_key(&backend.pid)
            || state.running.contains_key(&backend.pid)
    };
    let teams = state
        .backends
        .values()
        .filter(has_much)
        .into_group_map_by(|backend| backend.session.leader.unwrap_or(backend.pid));
    let holdings = teams.into_iter().flat_map(|(pid, mut members)| {
        members.retain(|member| member.pid != pid);
        members.splice(..0, state.backends.get(&pid));
        let team = Team { members, shared: shared.get(&pid).copied().unwrap_or(0) };
        let (leader, mut evidence) = (team.members[0], team.evidence());
        let working = working(model, leader, &mut evidence);
        lasting(leader, evidence, profiles.get(&pid)).into_iter().chain(working)
    });
    holdings.sorted_by_key(|holding| (Reverse(holding.bytes), holding.pid)).collect()
}
