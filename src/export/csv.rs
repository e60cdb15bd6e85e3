//! One row for each backend at each tick in which it changed.

use std::io::Write;

use anyhow::Result;
use itertools::Itertools;

use crate::model::{
    Reading,
    columns::{COLUMNS, Value},
};

/// A spreadsheet would run a cell that starts with one of these as a formula.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

fn cell(value: &Value) -> String {
    match value {
        Value::Text(text) if text.trim_start().starts_with(FORMULA_STARTS) => format!("'{text}"),
        Value::Text(text) => text.to_string(),
        figure => crate::text::or_blank(figure.number()),
    }
}

pub fn write(reading: &Reading, out: impl Write) -> Result<()> {
    let columns = COLUMNS.iter().filter(|column| !column.name.is_empty()).collect_vec();
    let mut table = csv::Writer::from_writer(out);
    table.write_record(["time"].into_iter().chain(columns.iter().map(|column| column.name)))?;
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
            table.write_field(&time)?;
            table.write_record(columns.iter().map(|column| cell(&(column.value)(model, backend))))?;
        }
        Ok(())
    })?;
    Ok(table.flush()?)
}
