//! One finding for each cause that holds much now, and one for each statement that took much before.

use itertools::Itertools;

use super::{
    Finding, FindingPart, LARGE, NOTABLE, Severity, Subject, Tense,
    holdings::{self, Holding, Source},
    is_large_in_sum, kubernetes, who,
    wording::{evidence, remedy},
};
use crate::{
    domain::{
        records::{Lifetime, StatementGroup},
        text::or_blank,
        units::{Total, size},
    },
    explain::{
        causes::{Advice, Place, families::SORTS},
        model::Model,
    },
};

/// The id of a finding about a few sorts. Many have that of their family.
const SORT: &str = "sort";

fn summary(holdings: &[Holding], bytes: u64, advice: &Advice, tense: Tense) -> String {
    let (largest, pids) = (&holdings[0], holdings.iter().map(|holding| holding.pid).unique().collect_vec());
    let main = holdings.iter().map(|holding| holding.main().touched).total();
    let share = or_blank((main < bytes / 10 * 9).then(|| format!(", {} of it", size(main))));
    let (total, (_, holds), standing) = (size(bytes), largest.main().kind(), &advice.standing);
    let subject = match (&largest.source, holdings.len()) {
        (Source::Statement(statement, _), 1) => {
            let verb = if statement.ended.is_some() { "took" } else { tense.pick("has taken", "took") };
            format!("A statement in {} {verb}", who(&pids))
        }
        _ if pids.len() == 1 => format!("Backend {} {}", largest.pid, tense.pick("holds", "held")),
        _ => format!("{} {}", who(&pids), tense.pick("hold", "held")),
    };
    let each = if pids.len() > 1 && advice.setting.is_some() && !standing.is_empty() {
        " in the largest"
    } else {
        ""
    };
    format!("{subject} {total}{share} for {holds}{standing}{each}")
}

/// What dynamic shared memory has to fit in, and whether this much of it crowds that.
fn room_for_shared(model: &Model, bytes: u64) -> Option<(String, bool)> {
    let (host, configuration) = (&model.state.host, model.state.cluster.configuration);
    let (total, free) = host.dev_shm_size.zip(host.dev_shm_free)?;
    let line = format!(
        "It lies in /dev/shm, which holds {} and has {} free. When that is full the statement fails: {}",
        size(total),
        size(free),
        if model.state.cluster.pod.is_some() {
            kubernetes::DEV_SHM
        } else {
            "Docker gives it 64 MB unless --shm-size says more"
        }
    );
    let is_elsewhere = configuration.is_some_and(|configuration| configuration.uses_dev_shm == Some(false));
    (!is_elsewhere).then_some((line, bytes > total / 2))
}

/// `holdings` have one main cause, and the largest comes first.
fn describe(model: &Model, holdings: &[Holding], tense: Tense) -> Option<Finding> {
    let (largest, bytes) = (holdings.first()?, holdings.iter().map(|holding| holding.bytes).total());
    if largest.bytes < NOTABLE && bytes < LARGE {
        return None;
    }
    let (main, account) = (largest.main(), &largest.account);
    let advice = main.advice(&account.evidence);
    let (mut id, _) = main.kind();
    let pids = holdings.iter().map(|holding| holding.pid).unique().collect_vec();
    if [SORT, SORTS.id].contains(&id) {
        let is_multiplied = main.cause.is_some() && (!advice.is_asked_for || pids.len() > 4);
        id = if is_multiplied { SORTS.id } else { SORT };
    }
    let shared = (main.largest().place == Place::Shared).then(|| room_for_shared(model, bytes)).flatten();
    let is_crowding = shared.as_ref().is_some_and(|(_, crowds)| *crowds);
    // A parallel statement's allowance is multiplied by its processes, and has to fit in /dev/shm.
    let is_asked_for = advice.is_asked_for && ![SORTS.id, "dynamic-shared-memory"].contains(&id);
    let is_large = largest.bytes >= LARGE || is_large_in_sum(model, bytes);

    let (run, is_over) = match largest.source {
        Source::Statement(statement, _) => (Some(statement.started), statement.ended.is_some()),
        Source::Working(backend) => (backend.activity.started, false),
        Source::Lasting(_) => (None, false),
    };
    // Reconnecting frees a backend's lesser parts too.
    let saving = |leaves: u64| match (leaves, &largest.source) {
        (0, Source::Lasting(_)) => bytes,
        _ => holdings.iter().map(|holding| holding.main().touched.saturating_sub(leaves)).total(),
    };
    let parts = account.parts.iter().map(|part| FindingPart {
        holds: part.kind().1,
        cause: part.cause.map(|cause| cause.name),
        bytes: part.touched,
    });
    let (session, tags, query_id, repeats) = match largest.source {
        Source::Statement(run, runs) => (&run.session, &run.tags, run.query_id, Some(runs)),
        Source::Working(backend) => {
            (&backend.session, &backend.activity.tags, backend.activity.query_id, None)
        }
        Source::Lasting(backend) => (&backend.session, &backend.activity.tags, None, None),
    };
    let ends_with_statement = run.is_some() && main.largest().lifetime != Some(Lifetime::Session);
    let finding = Finding {
        id,
        repeats,
        subject: Subject::of(holdings.iter().filter_map(Holding::query).filter(|_| ends_with_statement)),
        cause: main.cause.map(|cause| cause.name),
        severity: Severity::warning_if(
            is_large && !is_asked_for || is_crowding || bytes >= LARGE.max(model.ledger.limit / 4),
        ),
        bytes,
        summary: summary(holdings, bytes, &advice, tense),
        evidence: evidence(largest, holdings.len() > 1)
            .into_iter()
            .chain(shared.map(|(line, _)| line))
            .collect(),
        parts: if holdings.len() == 1 { parts.collect() } else { Vec::new() },
        statements: holdings.iter().filter_map(Holding::query).unique().take(3).cloned().collect(),
        setting: advice.setting,
        remedy: remedy(main, &advice),
        saves_bytes: advice.leaves.map(saving),
        advised_value: advice.value,
        holders: holdings.iter().filter(|_| !is_over).map(|holding| (holding.pid, holding.bytes)).collect(),
        ends_with_statement,
        run: run.filter(|_| holdings.len() == 1).map(|started| (largest.pid, started)),
        pids,
        ..Finding::default()
    };
    Some(finding.run_by(session, tags, query_id))
}

pub(super) fn find(model: &Model, groups: &[StatementGroup], tense: Tense) -> Vec<Finding> {
    let profiles = holdings::lasting_profiles(model, groups);
    let by_cause =
        holdings::current(model, &profiles).into_iter().into_group_map_by(|holding| holding.main().kind());
    let by_cause = by_cause.into_iter().sorted_by(|(one, _), (other, _)| one.cmp(other));
    let now = by_cause.filter_map(|(_, holdings)| describe(model, &holdings, tense)).collect_vec();

    // If most of a statement's memory is still held, the finding about that says what it has become.
    let is_still_held = |group: &&StatementGroup| {
        let holders = now.iter().filter(|finding| finding.run.is_none()).flat_map(|finding| &finding.holders);
        let held = holders.filter(|(pid, _)| *pid == group.worst.pid).map(|(_, bytes)| *bytes).total();
        held.min(group.worst.left_bytes.unwrap_or(0)) > group.worst.peak_bytes / 4 * 3
    };
    let large = groups.iter().take_while(|group| group.worst.peak_bytes >= NOTABLE);
    let over = large.filter(|group| group.worst.ended.is_some() && !is_still_held(group));
    let before =
        over.filter_map(|group| describe(model, &[Holding::of_statement(&group.worst, group.runs)?], tense));
    let before = before.collect_vec();
    [now, before].concat()
}
