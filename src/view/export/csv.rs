//! Backends or statements, as a table for a spreadsheet or a database.

use core::fmt::NumBuffer;
use std::io::Write;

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
        text::or_blank,
    },
    explain::model::holder_of,
};

/// A spreadsheet would run a cell that starts with one of these as a formula.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// Writes a table, one whole row at a time, which is what the csv crate is fastest at.
struct Table<W: Write> {
    writer: csv::Writer<W>,
    row: csv::ByteRecord,
}

impl<W: Write> Table<W> {
    fn new<'a>(out: W, names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut writer = csv::WriterBuilder::new().buffer_capacity(1 << 16).from_writer(out);
        writer.write_record(names)?;
        Ok(Self { writer, row: csv::ByteRecord::new() })
    }

    /// `first` are the cells that no user had a hand in.
    fn write_row(&mut self, first: &[&str], values: impl Iterator<Item = Value>) -> Result<()> {
        self.row.clear();
        self.row.extend(first);
        for value in values {
            let mut push = |cell: &str| self.row.push_field(cell.as_bytes());
            match (&value, value.number()) {
                (_, Some(number)) => push(number.format_into(&mut NumBuffer::new())),
                (Value::Text(text) | Value::Absent(text), _) => match text.one_line() {
                    line if line.trim_start().starts_with(FORMULA_STARTS) => push(&format!("'{line}")),
                    line => push(&line),
                },
                _ => push(""),
            }
        }
        Ok(self.writer.write_byte_record(&self.row)?)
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

/// A column's name, and how it is read.
type StatementColumn = (&'static str, fn(&Statement) -> Value);

const STATEMENT_COLUMNS: [StatementColumn; 13] = [
    ("pid", |run| Value::Id(run.pid.into())),
    ("user", |run| Value::of_text(run.session.user.as_ref())),
    ("role", |run| Value::of_text(run.session.current_role())),
    ("database", |run| Value::of_text(run.session.database.as_ref())),
    ("application", |run| Value::of_text(run.session.application.as_ref())),
    ("tags", |run| {
        Value::Text(run.tags.iter().map(|(key, value)| format!("{key}={value}")).join(",").into())
    }),
    ("peak_bytes", |run| Value::Bytes(run.peak_bytes)),
    ("left_bytes", |run| run.left_bytes.map_or(Value::Unknown, Value::Bytes)),
    ("dynamic_shared_bytes", |run| Value::Bytes(run.dsm_bytes)),
    ("temp_bytes", |run| Value::Bytes(run.work.temp_bytes)),
    ("workers", |run| Value::Count(run.workers.into())),
    ("holder", |run| Value::of_text(holder_of(run).map(|holder| holder.name).as_ref())),
    ("query", |run| Value::of_text(run.query.as_ref())),
];

/// Runs that were recorded only in sum are one row, with the figures of their largest.
fn write_statements(reading: &Reading, out: impl Write) -> Result<()> {
    let names = ["started", "ended", "query_id", "runs"].into_iter();
    let mut table = Table::new(out, names.chain(STATEMENT_COLUMNS.map(|(name, _)| name)))?;
    let mut write = |run: &Statement, runs: u64| {
        let ended = or_blank(run.ended.map(|ended| ended.rfc3339()));
        let first = [run.started.rfc3339(), ended, or_blank(run.query_id), runs.to_string()];
        table.write_row(
            &first.each_ref().map(String::as_str),
            STATEMENT_COLUMNS.iter().map(|(_, read)| read(run)),
        )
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
    Ok(table.writer.flush()?)
}

pub fn write(reading: &Reading, rows: Rows, out: impl Write) -> Result<()> {
    match rows {
        Rows::Backends => write_backends(reading, out),
        Rows::Statements => write_statements(reading, out),
    }
}

fn write_backends(reading: &Reading, out: impl Write) -> Result<()> {
    let columns = COLUMNS.iter().filter(|column| column.kind != Kind::Chart).collect_vec();
    let mut table = Table::new(out, ["time"].into_iter().chain(columns.iter().map(|column| column.name)))?;
    let mut is_first = true;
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
            table.write_row(&[&time], columns.iter().map(|column| (column.value)(model, backend)))?;
        }
        Ok(())
    })?;
    Ok(table.writer.flush()?)
}
