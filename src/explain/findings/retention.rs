//! Memory that PostgreSQL has freed and the allocator keeps, or that may be.

use rustc_hash::FxHashSet;

use super::{
    Finding, NOTABLE, Tense,
    ranking::{Ranking, WORTH_LISTING},
    who,
};
use crate::{
    domain::{
        records::{Backend, JEMALLOC, Pid, StatementGroup, TCMALLOC},
        units::{Total, size},
    },
    explain::model::Model,
};

pub(super) const ID: &str = "allocator-retained";
pub(super) const REMEDY: &str = "It is no leak: the same backend will reuse it. Reconnecting returns it, and DISCARD \
    ALL does not. Recycle pooled connections sooner, or run such statements in a connection of their own.";

/// What is outside contexts and not known to be live, where that is an estimate or where it is not.
fn retained<'a>(
    model: &'a Model,
    estimated: bool,
    is_explained: impl Fn(Pid) -> bool,
) -> Option<Ranking<'a>> {
    let retained = |backend: &Backend| {
        let ledger = backend.ledger.as_ref().filter(|ledger| ledger.is_estimate() == estimated)?;
        let bytes = ledger.retained.min(backend.counters.private());
        // What a running statement has freed is a part of its own peak.
        let running = model.state.running.get(&backend.session.leader.unwrap_or(backend.pid));
        (running.is_none_or(|statement| statement.peak_bytes < bytes / 2) && !is_explained(backend.pid))
            .then_some(bytes)
    };
    Ranking::of(model, WORTH_LISTING, retained).filter(|ranking| ranking.bytes >= NOTABLE)
}

pub(super) fn allocator_name(model: &Model) -> &str {
    model.state.cluster.allocator.as_deref().unwrap_or("this allocator")
}

pub(super) const UNCERTAIN_REMEDY: &str = "Reconnecting returns it either way. To tell which it is, run `pgmemtrace \
                                trace --backend PID` while it grows: a leak shows as outstanding, with its \
                                stack.";

fn retained_or_leaked(model: &Model, tense: Tense) -> Option<Finding> {
    let ranking = retained(model, true, |_| false)?;
    let summary = format!(
        "{} in {} {} outside any memory context, and may be freed memory that the allocator keeps, or a leak",
        size(ranking.bytes),
        who(&ranking.pids),
        tense.pick("is", "was")
    );
    let largest = ranking.largest();
    let unread =
        format!("The books of {} cannot be read, so the two cannot be told apart", allocator_name(model));
    let jit = largest.details.has_jit.then(|| format!("Backend {} has run the JIT compiler", largest.pid));
    Some(Finding {
        evidence: [unread].into_iter().chain(jit).collect(),
        remedy: UNCERTAIN_REMEDY.to_owned(),
        ..ranking.finding(model, "retained-or-leaked", summary)
    })
}

/// The environment variable that has each allocator return free pages without delay.
const RETURN_AT_ONCE: [(&str, &str); 2] =
    [(JEMALLOC, "MALLOC_CONF=dirty_decay_ms:0"), (TCMALLOC, "TCMALLOC_AGGRESSIVE_DECOMMIT=true")];

fn retention(model: &Model, ranking: &Ranking, groups: &[StatementGroup], tense: Tense) -> Option<Finding> {
    let largest = ranking.largest();
    let heaps = || ranking.backends.iter().filter_map(|(backend, _)| backend.ledger.as_ref()?.heap.as_ref());
    let reclaimable = size(heaps().map(|heap| heap.reclaimable).total());
    let allocator = allocator_name(model);
    let setting = RETURN_AT_ONCE.iter().find(|(name, _)| *name == allocator).map(|(_, setting)| setting);
    let evidence = if setting.is_some() {
        vec![format!(
            "{reclaimable} of it is in whole free pages, which {allocator} gives back only as the backend goes on working"
        )]
    } else {
        let pin = heaps().next()?.pinned_by.as_ref().map_or_else(
            || "an allocation outside any live context".to_owned(),
            |name| format!("a block of {name}"),
        );
        vec![
            format!("malloc_trim(0) would return {reclaimable} of it"),
            format!(
                "free() shrinks the heap only from the top, which in backend {} is pinned by {pin}",
                largest.pid
            ),
        ]
    };
    let tuning = setting.map(|setting| {
        format!(" With {setting} in the server's environment, free pages go back at once, at the cost of more page faults.")
    });
    let causes = groups
        .iter()
        .map(|group| &group.worst)
        .filter(|worst| ranking.pids.contains(&worst.pid) && worst.left_bytes >= Some(NOTABLE));
    let summary = format!(
        "{} in {} {} by the allocator",
        size(ranking.bytes),
        who(&ranking.pids),
        tense.pick("has been freed by PostgreSQL and is kept", "had been freed by PostgreSQL and was kept")
    );
    Some(Finding {
        evidence,
        statements: causes.filter_map(|worst| worst.query.clone()).take(3).collect(),
        remedy: format!("{REMEDY}{}", tuning.unwrap_or_default()),
        // While a statement runs, freed memory is about to be used again.
        is_context: largest.activity.is_active(),
        ..ranking.finding(model, ID, summary)
    })
}

/// What the allocator keeps of the ended statement that `finding` is about, if that is most of what it keeps.
fn kept_of(model: &Model, finding: &Finding) -> Option<u64> {
    let (pid, _) = finding.run.filter(|_| finding.holders.is_empty())?;
    let ledger = model.state.backends.get(&pid)?.ledger.as_ref().filter(|ledger| !ledger.is_estimate())?;
    (ledger.retained >= NOTABLE && finding.bytes >= ledger.retained / 4 * 3).then_some(ledger.retained)
}

/// Adds the findings about retained memory. What is a part of one of `findings` gets no second one.
pub(super) fn add(model: &Model, groups: &[StatementGroup], tense: Tense, findings: &mut Vec<Finding>) {
    let (mut explained, mut taken_for_variables) = (FxHashSet::default(), Vec::new());
    for mut finding in std::mem::take(findings) {
        match kept_of(model, &finding) {
            // A function asks for its variables in so many words. The surprise is that their memory stays.
            Some(kept) if finding.cause == Some("function-variables") && kept >= finding.bytes / 2 => {
                taken_for_variables.push(finding);
                continue;
            }
            Some(kept) => {
                explained.insert(finding.pids[0]);
                finding.evidence.push(format!(
                    "The allocator {} {} of it after PostgreSQL freed it, for this backend to reuse. Reconnecting returns that",
                    tense.pick("keeps", "kept"),
                    size(kept.min(finding.bytes))
                ));
            }
            None => {}
        }
        findings.push(finding);
    }
    let holders =
        findings.iter().filter(|finding| finding.run.is_none()).flat_map(|finding| &finding.holders);
    let is_whole = |(pid, bytes): &&(Pid, u64)| {
        model
            .state
            .backends
            .get(pid)
            .is_some_and(|backend| *bytes >= model.ledger.own_bytes(backend) / 10 * 9)
    };
    explained.extend(holders.filter(is_whole).map(|(pid, _)| *pid));
    let ranking = retained(model, false, |pid| explained.contains(&pid));
    match (ranking.and_then(|ranking| retention(model, &ranking, groups, tense)), taken_for_variables.first())
    {
        (Some(mut kept), Some(taken)) => {
            kept.evidence
                .splice(..0, [taken.summary.clone()].into_iter().chain(taken.evidence.iter().cloned()));
            kept.remedy = format!("{} To take less to begin with: {}", kept.remedy, taken.remedy);
            findings.push(Finding { run: taken.run, cause: taken.cause, who: taken.who.clone(), ..kept });
        }
        (kept, _) => findings.extend(kept.into_iter().chain(taken_for_variables)),
    }
    findings.extend(retained_or_leaked(model, tense));
}
