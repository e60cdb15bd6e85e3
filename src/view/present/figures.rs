//! Every figure of a backend, each described once. The screen, its help, text, CSV and JSON all draw on this.

use super::{
    sparkline::{SPARK_SPAN, SPARK_STEPS},
    value::Value,
};
use crate::{
    domain::{
        records::{Backend, Counters, Hardware, Ledger, Pid},
        units::MB,
    },
    explain::model::Model,
};

type Read = fn(&Model, &Backend) -> Value;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Text,
    Number,
    /// A number that takes the last seconds to work out, and so is left out of a single look.
    Rate,
    /// It needs the last minute, and can only be drawn.
    Chart,
}

/// A figure that tables have a column for.
pub struct Column {
    /// In CSV and JSON.
    pub name: &'static str,
    pub title: &'static str,
    /// Zero takes whatever room is left.
    pub width: usize,
    /// On a narrow screen, the highest ranks are left out first.
    pub rank: u8,
    pub kind: Kind,
    /// JSON goes without those that it has in `ledger` or `contexts`, and without rates.
    pub in_json: bool,
    pub help: &'static str,
    pub value: Read,
}

pub const COLUMNS: [Column; 22] = [
    Column {
        name: "pid",
        title: "PID",
        width: 7,
        rank: 0,
        kind: Kind::Number,
        in_json: true,
        help: "As the host sees it",
        value: |_, backend| Value::Id(backend.pid.into()),
    },
    Column {
        name: "user",
        title: "USER",
        width: 9,
        rank: 1,
        kind: Kind::Text,
        in_json: true,
        help: "The role that logged in",
        value: |_, backend| Value::of_text(backend.session.user.as_ref()),
    },
    Column {
        name: "database",
        title: "DATABASE",
        width: 10,
        rank: 6,
        kind: Kind::Text,
        in_json: true,
        help: "The database that it is connected to",
        value: |_, backend| Value::of_text(backend.session.database.as_ref()),
    },
    Column {
        name: "application",
        title: "APP",
        width: 12,
        rank: 9,
        kind: Kind::Text,
        in_json: true,
        help: "Its application_name",
        value: |_, backend| Value::of_text(backend.session.application.as_ref()),
    },
    Column {
        name: "state",
        title: "STATE",
        width: 7,
        rank: 1,
        kind: Kind::Text,
        in_json: true,
        help: "As in pg_stat_activity",
        value: |_, backend| Value::of_text(backend.activity.state.as_ref()),
    },
    Column {
        name: "private_bytes",
        title: "PRIVATE",
        width: 8,
        rank: 0,
        kind: Kind::Number,
        in_json: true,
        help: "Anonymous memory, resident or in swap. A group counts the pages inherited from the postmaster once",
        value: private,
    },
    Column {
        name: "in_contexts_bytes",
        title: "CONTEXTS",
        width: 8,
        rank: 2,
        kind: Kind::Number,
        in_json: false,
        help: "The part of PRIVATE that is in memory contexts",
        value: |_, backend| ledger_part(backend, |ledger| ledger.in_contexts),
    },
    Column {
        name: "retained_bytes",
        title: "RETAINED",
        width: 8,
        rank: 2,
        kind: Kind::Number,
        in_json: false,
        help: "The part that PostgreSQL has freed and the allocator still holds. With ? in OTHER, it includes that",
        value: |_, backend| retained(backend),
    },
    Column {
        name: "other_bytes",
        title: "OTHER",
        width: 8,
        rank: 7,
        kind: Kind::Number,
        in_json: false,
        help: "The part that is live outside contexts: JIT, libraries, stack",
        value: |_, backend| {
            if is_estimate(backend) { Value::Unknown } else { ledger_part(backend, |ledger| ledger.other) }
        },
    },
    Column {
        name: "peak_private_bytes",
        title: "PEAK",
        width: 8,
        rank: 6,
        kind: Kind::Number,
        in_json: true,
        help: "The highest PRIVATE since tracing began, between ticks too; in a group, of any one",
        value: |_, backend| Value::Largest(backend.counters.peak_private),
    },
    Column {
        name: "swap_bytes",
        title: "SWAP",
        width: 7,
        rank: 10,
        kind: Kind::Number,
        in_json: true,
        help: "The part of PRIVATE that is in swap",
        value: |_, backend| Value::Bytes(backend.counters.swap),
    },
    Column {
        name: "page_table_bytes",
        title: "PGTBL",
        width: 7,
        rank: 5,
        kind: Kind::Number,
        in_json: true,
        help: "Page tables, which are mostly for the shared buffers that it has touched",
        value: |_, backend| Value::Bytes(backend.counters.page_tables),
    },
    Column {
        name: "rss_bytes",
        title: "RSS",
        width: 7,
        rank: 8,
        kind: Kind::Number,
        in_json: true,
        help: "As top shows it, with shared memory: sums of it mean nothing, so a group shows the largest",
        value: |_, backend| Value::Largest(backend.counters.rss()),
    },
    Column {
        name: "temp_file_bytes",
        title: "TEMP",
        width: 7,
        rank: 11,
        kind: Kind::Number,
        in_json: true,
        help: "Its temporary files",
        value: |_, backend| Value::Bytes(backend.counters.temp_files),
    },
    Column {
        name: "faults_per_second",
        title: "FAULT/S",
        width: 7,
        rank: 12,
        kind: Kind::Rate,
        in_json: false,
        help: "Page faults, minor and major",
        value: |model, backend| Value::PerSecond(rate(model, backend, Counters::faults)),
    },
    Column {
        name: "cpu_ms_per_second",
        title: "CPU‰",
        width: 5,
        rank: 13,
        kind: Kind::Rate,
        in_json: false,
        help: "Milliseconds of CPU in each second",
        value: |model, backend| Value::PerSecond(rate(model, backend, |counters| counters.cpu_ms)),
    },
    Column {
        name: "storage_read_per_second",
        title: "DISK READ",
        width: 9,
        rank: 14,
        kind: Kind::Rate,
        in_json: false,
        help: "Reads that the page cache could not serve",
        value: |model, backend| {
            Value::BytesPerSecond(rate(model, backend, |counters| counters.storage_read) as i64)
        },
    },
    Column {
        name: "growth_per_second",
        title: "GROWTH",
        width: 8,
        rank: 1,
        kind: Kind::Rate,
        in_json: false,
        help: "The change in PRIVATE over the last five seconds",
        value: |model, backend| Value::BytesPerSecond(model.history.growth(backend)),
    },
    Column {
        name: "last_minute",
        title: "LAST MINUTE",
        width: SPARK_STEPS,
        rank: 3,
        kind: Kind::Chart,
        in_json: false,
        help: "PRIVATE, from zero up",
        value: last_minute,
    },
    Column {
        name: "top_context",
        title: "TOP CONTEXT",
        width: 18,
        rank: 4,
        kind: Kind::Text,
        in_json: false,
        help: "The name whose contexts add up to the most",
        value: |_, backend| Value::of_text(backend.contexts.as_ref().and_then(|contexts| contexts.largest())),
    },
    Column {
        name: "kind",
        title: "KIND",
        width: 19,
        rank: 15,
        kind: Kind::Text,
        in_json: true,
        help: "As backend_type in pg_stat_activity",
        value: |_, backend| Value::of_text(backend.session.kind.as_ref()),
    },
    Column {
        name: "query",
        title: "QUERY",
        width: 0,
        rank: 0,
        kind: Kind::Text,
        in_json: true,
        help: "Its running or last statement; or, for a background process, its kind",
        value: query,
    },
];

/// The figures that only JSON has room for.
const DETAILS: [(&str, Read); 20] = [
    ("container_pid", |_, backend| pid(backend.born.inner_pid)),
    ("leader_pid", |_, backend| pid(backend.session.leader)),
    ("client", |_, backend| Value::of_text(backend.session.client.as_ref())),
    ("anon_bytes", |_, backend| Value::Bytes(backend.counters.anon)),
    ("file_bytes", |_, backend| Value::Bytes(backend.counters.file)),
    ("shmem_bytes", |_, backend| Value::Bytes(backend.counters.shmem)),
    ("hugetlb_bytes", |_, backend| Value::Bytes(backend.counters.hugetlb)),
    ("virtual_bytes", |_, backend| Value::Bytes(backend.counters.virtual_size)),
    ("own_bytes", |model, backend| Value::Bytes(model.ledger.own_bytes(backend))),
    ("mapped_bytes", |model, backend| {
        if_measured(model.state.cluster.hooked, Value::Bytes(backend.counters.mapped))
    }),
    ("unmapped_bytes", |model, backend| {
        if_measured(model.state.cluster.hooked, Value::Bytes(backend.counters.unmapped))
    }),
    ("minor_faults", |_, backend| Value::Count(backend.counters.minor_faults)),
    ("major_faults", |_, backend| Value::Count(backend.counters.major_faults)),
    ("read_bytes", |_, backend| Value::Bytes(backend.counters.read)),
    ("storage_read_bytes", |_, backend| Value::Bytes(backend.counters.storage_read)),
    ("storage_written_bytes", |_, backend| Value::Bytes(backend.counters.storage_written)),
    ("tlb_flushes", |model, backend| {
        if_measured(model.state.cluster.counts_tlb_flushes, Value::Count(backend.counters.tlb_flushes))
    }),
    ("dtlb_misses", |_, backend| hardware(backend, |counted| counted.dtlb_misses)),
    ("cache_misses", |_, backend| hardware(backend, |counted| counted.cache_misses)),
    ("instructions", |_, backend| hardware(backend, |counted| counted.instructions)),
];

/// The index in `COLUMNS` of the one with this name.
pub fn position(name: &str) -> usize {
    COLUMNS.iter().position(|column| column.name == name).expect("it is the name of a column")
}

pub fn for_json() -> impl Iterator<Item = (&'static str, Read)> {
    COLUMNS.iter().filter(|column| column.in_json).map(|column| (column.name, column.value)).chain(DETAILS)
}

fn pid(pid: Option<Pid>) -> Value {
    pid.map_or(Value::Unknown, |pid| Value::Id(pid.into()))
}

fn if_measured(is_measured: bool, value: Value) -> Value {
    if is_measured { value } else { Value::Unknown }
}

fn hardware(backend: &Backend, event: fn(Hardware) -> Option<u64>) -> Value {
    backend.hardware.and_then(event).map_or(Value::Unknown, Value::Count)
}

fn rate(model: &Model, backend: &Backend, count: fn(&Counters) -> u64) -> u64 {
    model.history.rate(backend, count).round() as u64
}

fn private(model: &Model, backend: &Backend) -> Value {
    let own = model.ledger.own_bytes(backend);
    Value::Private { own, inherited: backend.counters.private() - own }
}

fn ledger_part(backend: &Backend, part: fn(&Ledger) -> u64) -> Value {
    let Some(ledger) = &backend.ledger else { return Value::Unknown };
    let has_changed_much = ledger.total.abs_diff(backend.counters.private()) > ledger.total / 5 + MB;
    // The ledger and the counters were read at different times, and a part must not exceed the whole.
    let bytes = part(ledger).min(backend.counters.private());
    if has_changed_much || backend.details.unreadable.is_some() {
        Value::Estimate(bytes)
    } else {
        Value::Bytes(bytes)
    }
}

fn is_estimate(backend: &Backend) -> bool {
    backend.ledger.as_ref().is_some_and(|ledger| ledger.is_estimate())
}

fn retained(backend: &Backend) -> Value {
    match ledger_part(backend, |ledger| ledger.retained) {
        Value::Bytes(bytes) if is_estimate(backend) => Value::Estimate(bytes),
        value => value,
    }
}

fn last_minute(model: &Model, backend: &Backend) -> Value {
    let Some(process) = model.history.of_process(backend.pid) else { return Value::Steps(Vec::new()) };
    Value::Steps(process.private.steps(model.state.at, SPARK_SPAN, SPARK_STEPS, |bytes| *bytes))
}

fn query(_: &Model, backend: &Backend) -> Value {
    match &backend.activity.query {
        Some(query) => Value::Text(query.clone()),
        None => Value::Absent(backend.session.kind.clone().unwrap_or_default()),
    }
}
