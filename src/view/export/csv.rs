//! Backends or statements, as a table for a spreadsheet or a database.

use std::{
    fmt::{self, Write as _},
    io::Write,
};

use anyhow::Result;
use itertools::Itertools;

use crate::view::{
    playback::Reading,
    present::{
        figures::{COLUMNS, Kind},
        value::Value,
    },
};
use crate::{
    domain::{
        records::{Session, Statement},
        text::{Text, or_blank},
    },
    explain::model::holder_of,
};

/// A spreadsheet would run a cell that starts with one of these as a formula.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

fn write_cell(value: &Value, cell: &mut String) -> fmt::Result {
    match value {
        Value::Text(text) | Value::Absent(text) if text.trim_start().starts_with(FORMULA_STARTS) => {
            write!(cell, "'{text}")
        }
        Value::Text(text) | Value::Absent(text) => write!(cell, "{text}"),
        figure => figure.number().map_or(Ok(()), |number| write!(cell, "{number}")),
    }
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Rows {
    /// Each backend, at each tick in which it changed
    #[default]
    Backends,
    /// Each run of a statement that grew memory
    Statements,
}

fn text(text: Option<&Text>) -> Value {
    text.cloned().map_or(Value::Unknown, Value::Text)
}

/// A column's name, and how it is read.
type StatementColumn = (&'static str, fn(&Statement) -> Value);

const STATEMENT_COLUMNS: [StatementColumn; 13] = [
    ("pid", |run| Value::Id(run.pid.into())),
    ("user", |run| text(run.session.user.as_ref())),
    ("role", |run| text(run.session.current_role())),
    ("database", |run| text(run.session.database.as_ref())),
    ("application", |run| text(run.session.application.as_ref())),
    ("tags", |run| {
        Value::Text(run.tags.iter().map(|(key, value)| format!("{key}={value}")).join(",").into())
    }),
    ("peak_bytes", |run| Value::Bytes(run.peak_bytes)),
    ("left_bytes", |run| run.left_bytes.map_or(Value::Unknown, Value::Bytes)),
    ("dynamic_shared_bytes", |run| Value::Bytes(run.dsm_bytes)),
    ("temp_bytes", |run| Value::Bytes(run.work.temp_bytes)),
    ("workers", |run| Value::Count(run.workers.into())),
    ("holder", |run| text(holder_of(run).map(|holder| holder.name).as_ref())),
    ("query", |run| text(run.query.as_ref())),
];

/// Runs that were recorded only in sum are one row, with the figures of their largest.
fn write_statements(reading: &Reading, out: impl Write) -> Result<()> {
    let mut table = csv::Writer::from_writer(out);
    table.write_record(
        ["started", "ended", "query_id", "runs"].into_iter().chain(STATEMENT_COLUMNS.map(|(name, _)| name)),
    )?;
    let mut cell = String::new();
    let mut write = |run: &Statement, runs: u64| -> Result<()> {
        let ended = run.ended.map(|ended| ended.rfc3339());
        for field in [run.started.rfc3339(), or_blank(ended), or_blank(run.query_id), runs.to_string()] {
            table.write_field(field)?;
        }
        for (_, read) in STATEMENT_COLUMNS {
            cell.clear();
            write_cell(&read(run), &mut cell)?;
            table.write_field(&cell)?;
        }
        Ok(table.write_record(None::<&str>)?)
    };
    let (model, _) = reading.fold(|_, tick, _| {
        tick.statements.iter().filter(|run| run.ended.is_some()).try_for_each(|run| write(run, 1))?;
        tick.more_statements.iter().try_for_each(|group| match group.is_mixed() {
            true => write(
                &Statement {
                    query: Some(group.text.clone()),
                    query_id: None,
                    session: Session::default(),
                    ..group.worst.clone()
                },
                group.runs,
            ),
            false => write(&group.worst, group.runs),
        })
    })?;
    model.state.running.values().try_for_each(|run| write(run, 1))?;
    Ok(table.flush()?)
}

pub fn write(reading: &Reading, rows: Rows, out: impl Write) -> Result<()> {
    match rows {
        Rows::Backends => write_backends(reading, out),
        Rows::Statements => write_statements(reading, out),
    }
}

fn write_backends(reading: &Reading, out: impl Write) -> Result<()> {
    let columns = COLUMNS.iter().filter(|column| column.kind != Kind::Chart).collect_vec();
    let mut table = csv::Writer::from_writer(out);
    table.write_record(["time"].into_iter().chain(columns.iter().map(|column| column.name)))?;
    let (mut is_first, mut cell) = (true, String::new());
    reading.fold(|model, tick, departed| {
        let (time, backends) = (tick.at.rfc3339(), &model.state.backends);
        let current = match std::mem::take(&mut is_first) {
            true => backends.values().collect_vec(),
            false => tick
                .backends
                .iter()
                .filter(|update| update.exited.is_none())
                .filter_map(|update| backends.get(&update.pid))
                .collect(),
        };
        for backend in departed.iter().chain(current) {
            table.write_field(&time)?;
            for column in &columns {
                cell.clear();
                write_cell(&(column.value)(model, backend), &mut cell)?;
                table.write_field(&cell)?;
            }
            table.write_record(None::<&str>)?;
        }
        Ok(())
    })?;
    Ok(table.flush()?)
}
