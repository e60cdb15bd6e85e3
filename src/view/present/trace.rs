//! A window of call tracing.

use std::{cmp::Reverse, time::Duration};

use itertools::Itertools;

use super::{Column, Document, Table, Tone, bar};
use crate::domain::{
    records::{Level, Trace, TracedStack},
    text::{counted, or_blank},
    units::{quantity, size, span, sum, totals_by_key},
};

/// So many stacks of a leak hunt are shown whole.
const MOST_LEAKS: usize = 3;

pub fn headline(trace: &Trace) -> String {
    let subject = match trace.level {
        Level::Malloc => "Every malloc call",
        Level::Palloc => "Every palloc call",
        Level::Leaks => "What was taken and kept",
    };
    let who = match &trace.pids[..] {
        [pid] => format!("backend {pid}"),
        pids => counted(pids.len(), "backend"),
    };
    let covered = span(Duration::try_from_secs_f64(trace.covered_seconds).unwrap_or_default());
    let end = trace.ended.as_ref().map_or_else(|| "so far".to_owned(), |reason| format!("until {reason}"));
    format!("{subject} in {who}, for {covered} from {}, {end}", trace.started.clock())
}

/// Innermost first, each with its line where that is known.
fn frames(stack: &TracedStack) -> impl Iterator<Item = String> {
    stack.frames.iter().enumerate().rev().map(|(at, function)| match stack.places.get(at) {
        Some(place) if place.contains(':') => format!("{function} ({place})"),
        _ => function.to_string(),
    })
}

fn leaks(trace: &Trace) -> Document {
    let mut document = Document::default();
    let kept = trace.stacks.iter().filter(|stack| stack.outstanding_bytes > Some(0));
    let by_line = kept.map(|stack| {
        let line = stack.line.as_ref().or(stack.frames.last());
        ((stack.ends_with_transaction, line, stack.context.as_ref()), stack.outstanding_bytes.unwrap_or(0))
    });
    let rows = totals_by_key(by_line).into_iter().sorted_by_key(|((is_passing, ..), _)| *is_passing);
    let rows = rows.map(|((is_passing, line, context), bytes)| {
        let place =
            format!("{}{}", or_blank(context), if is_passing { ", until the transaction ends" } else { "" });
        [size(bytes), or_blank(line), place]
    });
    let columns = [Column::figure("KEPT", 0), Column::text("LINE", 64, 0), Column::rest("CONTEXT")];
    document.table("By line", Table::new(columns, rows).cut(15));
    let lasting =
        trace.stacks.iter().filter(|stack| stack.lasting_bytes() > 0).take(MOST_LEAKS).collect_vec();
    if lasting.is_empty() && trace.ended.is_some() && trace.notes.is_empty() {
        document.text(
            Tone::Plain,
            "Nothing was kept. A context takes up to 8 MB at a time, so trace for as long as that much takes to leak.",
        );
    }
    for stack in lasting {
        document.heading(format!("{} by this stack, innermost first", size(stack.lasting_bytes())));
        document.text(Tone::Code, frames(stack).join(" < "));
    }
    document
}

pub fn document(trace: &Trace) -> Document {
    let mut document = Document::default();
    let per_second = |count: u64| count as f64 / trace.covered_seconds.max(0.001);
    let outstanding =
        trace.stacks.iter().try_fold(0, |bytes, stack| Some(sum([bytes, stack.outstanding_bytes?])));
    document.heading(headline(trace));
    document.facts([
        ("Asked for", Some(format!("{} ({}/s)", size(trace.bytes), size(per_second(trace.bytes) as u64)))),
        ("Outstanding", outstanding.filter(|_| trace.level == Level::Malloc).map(size)),
    ]);
    trace.notes.iter().for_each(|note| document.text(Tone::Faint, format!("{note}.")));
    if trace.level == Level::Leaks {
        document.append(leaks(trace));
        return document;
    }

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
            frames(stack).join(" < "),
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
