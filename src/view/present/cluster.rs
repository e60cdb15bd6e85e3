//! The cluster's ledger, and its host.

use itertools::Itertools;

use super::{Block, CHART_STEPS, Column, Document, Table, Tone, bar};
use crate::{
    domain::{
        records::{Cluster, LimitKind, Session},
        text::{counted, or_blank},
        units::{setting, signed_size, size, span, sum},
    },
    explain::model::{ClusterLedger, ClusterSample, Model, WINDOW},
};

/// Its pod, "PostgreSQL 17.4" and its `cluster_name`, as far as it has them.
pub fn names(cluster: &Cluster) -> impl Iterator<Item = String> {
    let product = format!("PostgreSQL {}", cluster.version.as_deref().unwrap_or("of unknown version"));
    cluster
        .pod
        .as_ref()
        .map(ToString::to_string)
        .into_iter()
        .chain([product])
        .chain(cluster.name.as_ref().map(ToString::to_string))
}

/// "PostgreSQL 17.4  pid 812  214 backends".
pub fn title(model: &Model) -> String {
    let cluster = &model.state.cluster;
    let Some(pid) = cluster.running_pid() else {
        return match &cluster.unreadable {
            Some(reason) => format!("Cannot attach: {reason}"),
            None => format!(
                "{} is down: waiting for it to start",
                cluster.pod.as_ref().map_or_else(|| "PostgreSQL".to_owned(), ToString::to_string)
            ),
        };
    };
    let inner = model.state.backends.get(&pid).and_then(|postmaster| postmaster.born.inner_pid);
    let backends =
        model.state.backends.values().filter(|backend| !backend.session.is(Session::POSTMASTER)).count();
    let pid = inner.map_or_else(|| format!("pid {pid}"), |inner| format!("pid {pid} ({inner} inside)"));
    names(cluster).chain([pid, counted(backends, "backend")]).join("  ")
}

/// "cgroup 11.2 GB / 16.0 GB".
pub fn usage(model: &Model) -> String {
    let limit = model.state.host.nearest_limit();
    let name = match limit.kind {
        LimitKind::Kill => limit.name(),
        LimitKind::Throttle => "memory.high",
        LimitKind::Commit => "committed",
    };
    format!("{name} {} / {}", size(limit.used), size(limit.bytes))
}

/// "+38 MB/s, limit in about 2m10s", or nothing.
pub fn outlook(model: &Model) -> String {
    let rate = model.steady_growth().map(|(rate, _)| format!("{}/s", signed_size(rate as i64)));
    or_blank(rate) + &or_blank(model.time_to_limit().map(|left| format!(", limit in about {}", span(left))))
}

pub fn nearest_limit(model: &Model) -> String {
    let limit = model.state.host.nearest_limit();
    format!("{}: {}, with {} of room", limit.describe(), size(limit.bytes), size(limit.headroom()))
}

pub fn working_set(model: &Model) -> Option<String> {
    let set = model.state.host.working_set?;
    let cache = if set.cache == 0 { "none".to_owned() } else { size(set.cache) };
    Some(format!("{} as Kubernetes shows it, of which {cache} is page cache", size(set.bytes)))
}

pub fn ledger_table(ledger: &ClusterLedger) -> Table {
    let ours = ledger.parts().into_iter();
    let free = sum([ledger.limit, ledger.swapped]).saturating_sub(sum([
        ledger.total(),
        ledger.not_ours,
        ledger.cache,
    ]));
    let around = [
        ("= PostgreSQL", ledger.total()),
        ("not PostgreSQL", ledger.not_ours),
        ("page cache", ledger.cache),
        ("free", free),
    ];
    let rows = ours
        .chain(around)
        .filter(|(_, bytes)| *bytes > 0)
        .map(|(part, bytes)| [part.to_owned(), size(bytes), bar(bytes, ledger.limit, 40)]);
    Table::new(
        [Column::text("PART", 20, 0), Column::figure("SIZE", 0), Column::text("OF THE LIMIT", 40, 1)],
        rows,
    )
}

fn shared_memory(model: &Model, document: &mut Document) {
    let (state, shared) = (&model.state, &model.state.shared);
    let pages = match (shared.huge_pages, state.host.limit.counts_huge_pages()) {
        (true, false) => "in huge pages, which the cgroup's total leaves out",
        (true, true) => "in huge pages",
        (false, _) => "in ordinary pages",
    };
    let buffers = shared.buffers.map(|buffers| {
        let percent = |count: u32| buffers.percent(&[count]);
        let counts = buffers
            .by_usage
            .iter()
            .enumerate()
            .map(|(usage, count)| format!("{usage}: {}%", percent(*count)))
            .join(", ");
        format!(
            "{}% unused, {}% dirty; by usage count {counts} (a sample of {})",
            percent(buffers.unused),
            percent(buffers.dirty),
            buffers.sampled()
        )
    });
    let room = state
        .host
        .dev_shm_size
        .zip(state.host.dev_shm_free)
        .map(|(total, free)| format!("; /dev/shm has {} free of {}", size(free), size(total)));
    document.heading("Shared memory");
    let holders = state.segment_holders().into_iter().take(3).map(|(pid, bytes)| {
        let query = state.backends.get(&pid).and_then(|backend| backend.activity.query.as_ref());
        ("  held by", Some(format!("{pid}, {}: {}", size(bytes), or_blank(query))))
    });
    let facts = [
        (
            "Main segment",
            Some(format!(
                "{}, of which {} has been touched, {pages}",
                size(shared.size),
                size(shared.allocated)
            )),
        ),
        (
            "Holds",
            Some(
                shared.parts.iter().map(|(purpose, bytes)| format!("{purpose} {}", size(*bytes))).join(", "),
            ),
        ),
        ("Buffers", buffers),
        ("Dynamic", Some(format!("{}{}", size(model.ledger.dynamic_shared), room.unwrap_or_default()))),
    ];
    document.facts(facts.into_iter().chain(holders));
}

fn host(model: &Model, document: &mut Document) {
    let (host, limit) = (&model.state.host, &model.state.host.limit);
    let rate = |figure: fn(&ClusterSample) -> u64| {
        model
            .history
            .cluster_rate(figure)
            .map_or_else(|| "?".to_owned(), |rate| format!("{}/s", size(rate as u64)))
    };
    let saving = model.huge_page_saving().zip(model.huge_pages_needed());
    let saving = saving
        .map(|(bytes, pages)| format!("; huge pages would save {} (vm.nr_hugepages = {pages})", size(bytes)));
    let huge_used = host.huge_total.saturating_sub(host.huge_free);
    document.heading("Host");
    document.facts([
        ("Nearest limit", Some(nearest_limit(model))),
        (
            "Next victim",
            model.next_victim().map(|victim| {
                format!(
                    "{}, for which the OOM killer counts {}",
                    victim.pid,
                    size(victim.counters.oom_weight())
                )
            }),
        ),
        ("Memory", Some(format!("{}, of which {} is available", size(host.total), size(host.available)))),
        (
            "Page cache",
            Some(format!(
                "{}; refaults {}",
                size(limit.cache),
                limit.refaulted.map_or_else(|| "unknown".to_owned(), |_| rate(|sample| sample.refaulted))
            )),
        ),
        ("Working set", working_set(model)),
        (
            "Swap",
            Some(match host.swap_total {
                0 => "none".to_owned(),
                total => format!(
                    "{} of {} used, {} by backends; in {}, out {}",
                    size(limit.swap_used),
                    size(total),
                    size(model.ledger.swapped),
                    rate(|sample| sample.swapped_in),
                    rate(|sample| sample.swapped_out)
                ),
            }),
        ),
        (
            "Pressure",
            Some(limit.pressure.map_or_else(
                || "unknown: the kernel has no PSI".to_owned(),
                |share| format!("tasks waited for memory {share:.1}% of the last 10 s"),
            )),
        ),
        (
            "Committed",
            Some(format!(
                "{} of {}, {}",
                size(host.committed),
                size(host.commit_limit),
                if host.strict_commit { "which is enforced" } else { "which is not enforced" }
            )),
        ),
        ("Page tables", Some(format!("{}{}", size(model.ledger.page_tables), saving.unwrap_or_default()))),
        (
            "Huge pages",
            Some(format!(
                "{} set aside: {} used, {} only reserved",
                size(host.huge_total),
                size(huge_used),
                size(host.huge_reserved)
            )),
        ),
        (
            "Transparent",
            Some(format!(
                "{} anonymous, {} shared",
                size(host.transparent_anon),
                size(host.transparent_shmem)
            )),
        ),
    ]);
}

pub fn missing(model: &Model) -> Document {
    Document(
        model.state.cluster.missing.iter().map(|gap| Block::Text(Tone::Faint, format!("{gap}."))).collect(),
    )
}

pub fn document(model: &Model) -> Document {
    let mut document = Document::default();
    let (cluster, now) = (&model.state.cluster, model.state.at);
    document.table(
        "The cluster's ledger, with shared and inherited memory counted once",
        ledger_table(&model.ledger),
    );
    let chart =
        |figure: fn(&ClusterSample) -> u64| model.history.cluster.steps(now, WINDOW, CHART_STEPS, figure);
    document.chart("PostgreSQL over the last 3 minutes", chart(|sample| sample.ledger.total()));
    shared_memory(model, &mut document);
    host(model, &mut document);
    document.chart("page tables over the last 3 minutes", chart(|sample| sample.ledger.page_tables));
    document.heading("Cluster");
    document.facts([
        ("Data directory", cluster.data_directory.as_ref().map(ToString::to_string)),
        ("Port", cluster.port.map(|port| port.to_string())),
        ("Pod", cluster.pod.as_ref().map(ToString::to_string)),
        ("Container", cluster.container.as_ref().map(ToString::to_string)),
        ("Allocator", cluster.allocator.as_ref().map(ToString::to_string)),
        (
            "Settings",
            cluster.configuration.map(|configuration| {
                let defaults = super::backend::settings_line(&configuration.defaults);
                format!(
                    "shared_buffers {}, max_connections {}, {defaults}",
                    setting(configuration.shared_buffers),
                    configuration.max_connections
                )
            }),
        ),
    ]);
    document.append(missing(model));
    document
}
