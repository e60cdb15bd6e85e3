//! Statements that grew memory, and autovacuum runs.

use std::time::Duration;

use itertools::Itertools;

use super::{Column, Document, Table, backend::settings_line, contexts, execution};
use crate::{
    domain::{
        records::{StatementGroup, Work},
        text::{counted, or_blank},
        units::{size, span},
    },
    explain::{causes::task_of, model::holder_of},
};

fn unless_zero(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { size(bytes) }
}

fn mean_time(group: &StatementGroup) -> String {
    group.mean_milliseconds().map_or_else(|| "running".to_owned(), |mean| span(Duration::from_millis(mean)))
}

pub fn table(groups: &[StatementGroup]) -> Table {
    let rows = groups.iter().map(|group| {
        [
            size(group.worst.peak_bytes),
            size(group.peak_bytes / group.runs.max(1)),
            unless_zero(group.worst.left_bytes.unwrap_or(0)),
            unless_zero(group.work.temp_bytes),
            group.runs.to_string(),
            mean_time(group),
            group.last.clock(),
            or_blank(group.worst.session.current_role()),
            or_blank(group.worst.session.application.as_ref()),
            group.worst.tags.values().join(" "),
            or_blank(holder_of(&group.worst).map(|holder| holder.name)),
            group.text.to_string(),
        ]
    });
    let columns = [
        Column::figure("PEAK", 0),
        Column::figure("MEAN", 6),
        Column::figure("LEFT", 1),
        Column::figure("TEMP", 3),
        Column::figure("RUNS", 2),
        Column::figure("TIME", 4),
        Column::figure("LAST", 7),
        Column::text("ROLE", 12, 3),
        Column::text("APP", 12, 5),
        Column::text("TAGS", 24, 2),
        Column::text("HELD BY", 21, 1),
        Column::rest("STATEMENT"),
    ];
    let has_tags = groups.iter().any(|group| !group.worst.tags.is_empty());
    Table::new(columns, rows).without(if has_tags { &[] } else { &["TAGS"] })
}

fn work(work: &Work) -> Option<String> {
    let parts = [
        (work.buffers_read, format!("{} read", counted(work.buffers_read, "buffer"))),
        (work.buffers_dirtied, format!("{} dirtied", counted(work.buffers_dirtied, "buffer"))),
        (work.wal_bytes, format!("{} of WAL", size(work.wal_bytes))),
        (work.full_page_images, counted(work.full_page_images, "full-page image")),
        (work.temp_bytes, format!("{} of temporary files", size(work.temp_bytes))),
    ];
    let done = parts.into_iter().filter(|(amount, _)| *amount > 0).map(|(_, text)| text).join(", ");
    Some(done).filter(|done| !done.is_empty())
}

pub fn document(group: &StatementGroup) -> Document {
    let worst = &group.worst;
    let mut document = Document::default();
    document.heading(format!("Statement: {}, on average {}", counted(group.runs, "run"), mean_time(group)));
    document.facts([
        ("Text", Some(group.text.to_string())),
        ("Query id", worst.query_id.map(|id| id.to_string())),
        ("All runs", if group.runs > 1 { work(&group.work) } else { None }),
    ]);
    document.heading(format!("The largest, in backend {} at {}", worst.pid, worst.started));
    let libraries =
        worst.libraries.iter().map(|(name, bytes)| format!("{} by {name}", size(*bytes))).join(", ");
    let seen = worst.execution.as_deref();
    let task = task_of(worst.task, seen, worst.profile.as_ref());
    let facts = [
        ("Session", worst.session.describe_with_database(&worst.tags)),
        ("Grew while", task.map(|task| task.name().to_owned())),
        ("Peak", Some(format!("{} above where it started", size(worst.peak_bytes)))),
        ("Held by", holder_of(worst).map(|holder| format!("{}: {}", holder.name, size(holder.bytes)))),
        (
            "Workers",
            (worst.workers > 0).then(|| {
                format!("{}, with {} of dynamic shared memory", worst.workers, size(worst.dsm_bytes))
            }),
        ),
        ("Left behind", worst.left_bytes.map(size)),
        ("Took", worst.ended.map(|ended| span(ended.since(worst.started)))),
        ("Libraries", Some(libraries).filter(|libraries| !libraries.is_empty())),
        ("Work", work(&worst.work)),
        ("Index passes", (worst.work.index_passes > 0).then(|| worst.work.index_passes.to_string())),
        ("Settings", worst.settings.as_ref().map(settings_line)),
    ];
    document.facts(facts.into_iter().chain(execution::inside(seen)));
    execution::add_plans(&mut document, seen, worst.query.as_ref());
    document.table("Contexts at its peak, as allocated", contexts::totals(&worst.contexts));
    document
}

/// Only the functions and the plans of its largest run, for a report.
pub fn plans(group: &StatementGroup) -> Document {
    let worst = &group.worst;
    let title = format!("{} in backend {}", size(worst.peak_bytes), worst.pid);
    execution::document(&title, worst.execution.as_deref(), worst.query.as_ref())
}
