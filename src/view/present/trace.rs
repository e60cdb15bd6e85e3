//! A window of call tracing.

use std::{cmp::Reverse, time::Duration};

use itertools::Itertools;

use super::{Column, Document, Table, Tone, bar};
use crate::domain::{
    records::{Level, Trace},
    text::{counted, or_blank},
    units::{quantity, size, span, sum},
};

pub fn headline(trace: &Trace) -> String {
    let level = if trace.level == Level::Malloc { "malloc" } else { "palloc" };
    let who = match &trace.pids[..] {
        [pid] => format!("backend {pid}"),
        pids => counted(pids.len(), "backend"),
    };
    let covered = span(Duration::try_from_secs_f64(trace.covered_seconds).unwrap_or_default());
    let end = trace.ended.as_ref().map_or_else(|| "so far".to_owned(), |reason| format!("until {reason}"));
    format!("Every {level} call in {who}, for {covered} from {}, {end}", trace.started.clock())
}

pub fn document(trace: &Trace) -> Document {
    let mut document = Document::default();
    let per_second = |count: u64| count as f64 / trace.covered_seconds.max(0.001);
    let outstanding =
        trace.stacks.iter().try_fold(0, |bytes, stack| Some(sum([bytes, stack.outstanding_bytes?])));
    document.heading(headline(trace));
    document.facts([
        ("Asked for", Some(format!("{} ({}/s)", size(trace.bytes), size(per_second(trace.bytes) as u64)))),
        ("Outstanding", if trace.level == Level::Malloc { outstanding.map(size) } else { None }),
    ]);
    trace.notes.iter().for_each(|note| document.text(Tone::Faint, format!("{note}.")));

    let calls =
        trace.calls.iter().filter(|(_, calls)| **calls > 0).sorted_by_key(|(_, calls)| Reverse(**calls));
    let rows = calls.map(|(name, calls)| [name.to_string(), calls.to_string(), quantity(per_second(*calls))]);
    document.table(
        "Calls",
        Table::new(
            [Column::text("FUNCTION", 32, 0), Column::figure("CALLS", 0), Column::figure("PER SECOND", 0)],
            rows,
        ),
    );

    let most = trace.sizes.iter().map(|(_, calls)| *calls).max().unwrap_or(0);
    let rows =
        trace.sizes.iter().map(|(bound, calls)| [size(*bound), calls.to_string(), bar(*calls, most, 40)]);
    document.table(
        "Sizes",
        Table::new([Column::figure("UP TO", 0), Column::figure("CALLS", 0), Column::rest("")], rows),
    );

    let rows = trace
        .contexts
        .iter()
        .map(|context| [context.name.to_string(), context.calls.to_string(), size(context.bytes)]);
    document.table(
        "By context",
        Table::new(
            [Column::text("CONTEXT", 40, 0), Column::figure("CALLS", 0), Column::figure("BYTES", 0)],
            rows,
        )
        .cut(12),
    );

    let rows = trace.stacks.iter().map(|stack| {
        let oldest = stack.oldest_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        [
            or_blank(stack.outstanding_bytes.filter(|bytes| *bytes > 0).map(size)),
            or_blank(oldest.map(span)),
            size(stack.bytes),
            stack.calls.to_string(),
            stack.frames.iter().rev().join(" < "),
        ]
    });
    let columns = [
        Column::figure("OUTSTANDING", 1),
        Column::figure("OLDEST", 2),
        Column::figure("BYTES", 0),
        Column::figure("CALLS", 0),
        Column::rest("STACK, INNERMOST FIRST"),
    ];
    let unknown: &[&str] = if trace.level == Level::Palloc { &["OUTSTANDING", "OLDEST"] } else { &[] };
    let table = Table::new(columns, rows).without(unknown).cut(20);
    document.table("By stack", table);
    document
}
