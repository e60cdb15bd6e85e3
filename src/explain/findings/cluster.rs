//! The cluster as a whole: page tables, shared buffers, pressure, and the room under its limit.

use std::{cmp::Reverse, time::Duration};

use itertools::Itertools;

use super::{Finding, LARGE, Severity, Tense, is_near_limit, kubernetes::huge_page_resource};
use crate::{
    domain::{
        records::LimitKind,
        text::counted,
        units::{KB, MB, setting, size, span, sum},
    },
    explain::model::Model,
};

/// From this much shared memory on, doing without huge pages is worth a word.
const LARGE_SHARED_MEMORY: u64 = 2048 * MB;
/// The percentage of time spent waiting for memory, and the bytes per second back from swap, that are thrashing.
const THRASHING_PRESSURE: f32 = 15.0;
const THRASHING_SWAP_RATE: u64 = 10 * MB;
/// With fewer seconds than this left, being near the limit is critical.
const CRITICAL_SECONDS: u64 = 120;
const RAISE_HIGH: &str = "raise memory.high, which systemd calls MemoryHigh.";

/// What to do about a shortage. Once it is over, there is no holder left to end.
fn relieve(tense: Tense, otherwise: &str) -> String {
    format!("{}, or {otherwise}", tense.pick("End the largest holder", "Deal with what held the memory then"))
}

fn page_tables(model: &Model, tense: Tense) -> Option<Finding> {
    let (ledger, state) = (&model.ledger, &model.state);
    let (saving, pages) = model.huge_page_saving().zip(model.huge_pages_needed())?;
    let fell_back = state.cluster.configuration.is_some_and(|configuration| configuration.wants_huge_pages);
    let configuration = state.cluster.configuration;
    let pool = match configuration.and_then(|configuration| configuration.huge_page_size) {
        Some(bytes) => format!("/sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages", bytes / KB),
        None => "vm.nr_hugepages".to_owned(),
    };
    let is_sysv = configuration.is_some_and(|configuration| configuration.has_sysv_memory == Some(true));
    let page_size =
        configuration.and_then(|configuration| configuration.huge_page_size).or(state.host.huge_page_size)?;
    let in_container = match (&state.cluster.pod, &state.cluster.container) {
        (Some(_), _) => format!(
            " The pool is the node's, whose kubelet has to be restarted, and the container needs {} in resources.limits.",
            huge_page_resource(state.shared.size, page_size)
        ),
        (None, Some(_)) => " Its container has to be allowed huge pages too.".to_owned(),
        (None, None) => String::new(),
    };
    let remedy = format!(
        "Set {pool} = {pages}{} and huge_pages = on, then restart.{in_container} Or pool connections: each one pays for \
         the buffers that it touches.",
        if is_sysv { ", shared_memory_type = mmap" } else { "" },
    );
    if saving < LARGE / 2 {
        // Huge pages would save a small server little, so it is told only if it seems to have meant to use
        // them.
        return (fell_back && (state.host.huge_total > 0 || state.shared.size >= LARGE_SHARED_MEMORY)).then(
            || Finding {
                id: "huge-pages-fell-back",
                bytes: saving,
                summary: format!(
                    "huge_pages = try fell back to ordinary pages: the cluster needs {} of huge pages, and \
                     {} are set aside",
                    size(state.shared.size),
                    size(state.host.huge_total)
                ),
                remedy,
                saves_bytes: Some(saving),
                is_context: true,
                ..Finding::default()
            },
        );
    }
    let largest =
        state.backends.values().sorted_by_key(|backend| Reverse(backend.counters.page_tables)).collect_vec();
    let ceiling = state.host.page_tables_for(state.shared.size);
    Some(Finding {
        id: "page-tables",
        severity: Severity::warning_if(saving >= 3 * LARGE / 2 || saving >= ledger.limit / 10),
        pids: largest.iter().map(|backend| backend.pid).collect(),
        bytes: ledger.page_tables,
        summary: format!(
            "Page tables {} {}: each of {} {} the shared buffers for itself",
            tense.pick("take", "took"),
            size(ledger.page_tables),
            counted(ledger.processes, "process"),
            tense.pick("maps", "mapped")
        ),
        evidence: [
            Some(format!(
                "The largest has {}, and each may reach {} for {} of shared memory",
                size(largest.first()?.counters.page_tables),
                size(ceiling),
                size(state.shared.size)
            )),
            fell_back.then(|| "huge_pages = try fell back to ordinary pages".to_owned()),
        ]
        .into_iter()
        .flatten()
        .collect(),
        remedy,
        saves_bytes: Some(saving),
        holders: largest.iter().map(|backend| (backend.pid, backend.counters.page_tables)).collect(),
        ..Finding::default()
    })
}

fn shared_buffers(model: &Model, tense: Tense) -> Option<Finding> {
    let (state, limit) = (&model.state, &model.state.host.limit);
    let configured = state.cluster.configuration?.shared_buffers;
    let refaults = model.history.cluster_rate(|sample| sample.refaulted).unwrap_or(0.0) as u64;
    if configured > limit.bytes / 2 && limit.cache < limit.bytes / 8 && refaults > MB {
        let lower = limit.bytes / 4 / MB * MB;
        return Some(Finding {
            id: "shared-buffers-too-large",
            severity: Severity::Warning,
            bytes: configured,
            summary: format!(
                "shared_buffers ({}) {} the page cache {}, and evicted pages {} read again at {}/s",
                setting(configured),
                tense.pick("leaves", "left"),
                size(limit.cache),
                tense.pick("are", "were"),
                size(refaults)
            ),
            remedy: format!(
                "Set shared_buffers = {}, a quarter of the {}'s limit, and restart.",
                setting(lower),
                limit.name()
            ),
            saves_bytes: Some(model.ledger.shared.saturating_sub(lower)),
            is_context: true,
            ..Finding::default()
        });
    }
    let buffers = state.shared.buffers.filter(|buffers| buffers.unused == 0)?;
    let reads = state
        .backends
        .values()
        .map(|backend| model.history.rate(backend, |counters| counters.read))
        .sum::<f64>() as u64;
    let cold = buffers.percent(&buffers.by_usage[..2]);
    (reads > configured / 60 && cold >= 50 && configured < limit.bytes / 4).then(|| Finding {
        id: "shared-buffers-too-small",
        bytes: configured,
        summary: format!(
            "The working set {} not fit in shared_buffers ({}): backends read {}/s from files",
            tense.pick("does", "did"),
            setting(configured),
            size(reads)
        ),
        evidence: vec![format!("Every sampled buffer is in use, and {cold}% have a usage count below 2")],
        remedy: "Try twice the shared_buffers, up to a quarter of the memory, and judge it with `report \
                 --baseline`."
            .to_owned(),
        is_context: true,
        ..Finding::default()
    })
}

fn thrashing(model: &Model, tense: Tense) -> Option<Finding> {
    let limit = &model.state.host.limit;
    let swapped_in = model.history.cluster_rate(|sample| sample.swapped_in).unwrap_or(0.0) as u64;
    let stalled = limit.pressure.unwrap_or(0.0);
    let is_full = sum([limit.used, limit.cache]) >= limit.bytes / 10 * 9;
    if limit.kind == LimitKind::Throttle && is_full && stalled >= THRASHING_PRESSURE {
        let kill =
            limit.kill_at.map(|most| format!("Nothing is killed below its memory.max, {}", size(most)));
        return Some(Finding {
            id: "throttled",
            severity: Severity::Warning,
            bytes: limit.used,
            summary: format!(
                "The cluster {} throttled at {}, {}: its tasks {} {stalled:.0}% of the time",
                tense.pick("is", "was"),
                limit.describe(),
                size(limit.bytes),
                tense.pick("wait", "waited")
            ),
            evidence: kill.into_iter().collect(),
            remedy: relieve(tense, RAISE_HIGH),
            is_context: true,
            ..Finding::default()
        });
    }
    (stalled >= THRASHING_PRESSURE || swapped_in >= THRASHING_SWAP_RATE).then(|| Finding {
        id: "thrashing",
        severity: Severity::Warning,
        bytes: limit.swap_used,
        summary: format!(
            "The {} {} thrashing, with tasks waiting for memory {stalled:.0}% of the time and {}/s coming back \
             from swap",
            limit.name(),
            tense.pick("is", "was"),
            size(swapped_in)
        ),
        remedy: relieve(tense, "run fewer statements at once. More swap only makes it last longer."),
        is_context: true,
        ..Finding::default()
    })
}

fn near_limit(model: &Model, tense: Tense) -> Option<Finding> {
    let limit = model.state.host.nearest_limit();
    if !is_near_limit(model) {
        return None;
    }
    let victim = model.next_victim()?;
    let left = model.time_to_limit();
    let when = left.map_or_else(String::new, |left| {
        format!(", which at that rate of growth lasts about {}", span(left.max(Duration::from_secs(1))))
    });
    let has = tense.pick("has", "had");
    let in_use = format!(
        "PostgreSQL {has} {}, and other programs and the kernel {}",
        size(model.ledger.total()),
        size(model.ledger.not_ours)
    );
    let (subject, beyond, remedy) = match limit.kind {
        LimitKind::Kill => (
            limit.name(),
            format!(
                "Of the cluster, the OOM killer would {} {} first, for which it counts {}",
 tense.pick("take", "have taken"),
                victim.pid,
                size(victim.counters.oom_weight())
            ),
            match tense {
                Tense::Present => "End the largest holder now: a kill restarts the whole cluster, whichever backend it takes.".to_owned(),
                Tense::Past => relieve(tense, "raise the limit. With --guard, a runaway is stopped before the kill."),
            },
        ),
        LimitKind::Throttle => (
            "cgroup's memory.high",
            "Beyond it nothing is killed, and every backend that needs memory is slowed down".to_owned(),
            relieve(tense, RAISE_HIGH),
        ),
        LimitKind::Commit => (
            "commit limit",
            "Under vm.overcommit_memory = 2, it counts all that is mapped. Beyond it, statements fail with \"out of \
             memory\""
                .to_owned(),
            relieve(tense, "raise vm.overcommit_ratio."),
        ),
    };
    Some(Finding {
        id: "near-limit",
        severity: if left.is_some_and(|left| left.as_secs() < CRITICAL_SECONDS) {
            Severity::Critical
        } else {
            Severity::Warning
        },
        pids: Vec::from_iter((limit.kind == LimitKind::Kill).then_some(victim.pid)),
        bytes: limit.used,
        summary: format!(
            "The {subject} {has} {} left of {}{when}",
            size(limit.headroom()),
            size(limit.bytes)
        ),
        evidence: vec![in_use, beyond],
        remedy,
        is_context: true,
        ..Finding::default()
    })
}

pub(super) fn find(model: &Model, tense: Tense) -> Vec<Finding> {
    [page_tables, shared_buffers, thrashing, near_limit]
        .iter()
        .filter_map(|rule| rule(model, tense))
        .collect()
}
