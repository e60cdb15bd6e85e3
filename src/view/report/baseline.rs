//! Two recordings side by side, so that a changed setting can be judged.

use std::time::Duration;

use serde::Serialize;

use super::Report;
use crate::{
    domain::{
        records::StatementGroup,
        text::Text,
        units::{quantity, size, span},
    },
    view::present::{Column, Document, Table},
};

const MOST_STATEMENTS: usize = 10;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Unit {
    Bytes,
    Count,
    Milliseconds,
}

#[derive(Serialize)]
struct Measure {
    name: &'static str,
    unit: Unit,
    baseline: Option<u64>,
    current: Option<u64>,
}

#[derive(Serialize)]
struct StatementChange {
    query: Text,
    measures: [Measure; 3],
}

#[derive(Serialize)]
pub struct Comparison {
    measures: Vec<Measure>,
    /// The statements that grew memory in both recordings.
    statements: Vec<StatementChange>,
}

type Figure<T> = (&'static str, Unit, fn(&T) -> Option<u64>);

const FIGURES: [Figure<Report>; 16] = [
    ("recorded time", Unit::Milliseconds, |r| Some(r.model.state.age().as_millis() as u64)),
    ("peak memory", Unit::Bytes, |r| Some(r.past().peak.ledger.total())),
    ("private memory at the peak", Unit::Bytes, |r| Some(r.past().peak.ledger.private())),
    ("largest statement", Unit::Bytes, |r| {
        r.model.statement_groups().first().map(|group| group.worst.peak_bytes)
    }),
    ("peak page tables", Unit::Bytes, |r| Some(r.past().most_page_tables)),
    ("statement time", Unit::Milliseconds, |r| Some(r.past().totals.active_ms)),
    ("CPU time", Unit::Milliseconds, |r| Some(r.past().totals.cpu_ms)),
    ("minor faults", Unit::Count, |r| Some(r.past().totals.minor_faults)),
    ("major faults", Unit::Count, |r| Some(r.past().totals.major_faults)),
    ("TLB flushes", Unit::Count, |r| {
        r.model.state.cluster.counts_tlb_flushes.then_some(r.past().totals.tlb_flushes)
    }),
    ("data TLB misses", Unit::Count, |r| r.past().totals.dtlb_misses),
    ("cache misses", Unit::Count, |r| r.past().totals.cache_misses),
    ("read", Unit::Bytes, |r| Some(r.past().totals.read)),
    ("read from storage", Unit::Bytes, |r| Some(r.past().totals.storage_read)),
    ("written", Unit::Bytes, |r| Some(r.past().totals.storage_written)),
    ("temporary files", Unit::Bytes, |r| Some(r.past().totals.temp_bytes)),
];

const STATEMENT_FIGURES: [Figure<StatementGroup>; 3] = [
    ("peak", Unit::Bytes, |group| Some(group.worst.peak_bytes)),
    ("mean time", Unit::Milliseconds, StatementGroup::mean_milliseconds),
    ("mean temporary files", Unit::Bytes, |group| group.work.temp_bytes.checked_div(group.runs)),
];

impl Measure {
    fn of<T>((name, unit, figure): Figure<T>, baseline: &T, current: &T) -> Self {
        Self { name, unit, baseline: figure(baseline), current: figure(current) }
    }

    fn row(&self) -> [String; 4] {
        let show = |value: Option<u64>| match (value, self.unit) {
            (None, _) => "?".to_owned(),
            (Some(bytes), Unit::Bytes) => size(bytes),
            (Some(count), Unit::Count) => quantity(count as f64),
            (Some(milliseconds), Unit::Milliseconds) => span(Duration::from_millis(milliseconds)),
        };
        let change = match self.baseline.zip(self.current) {
            Some((before @ 1.., now)) => format!("{:+.0}%", 100.0 * (now as f64 / before as f64 - 1.0)),
            _ => String::new(),
        };
        [self.name.to_owned(), show(self.baseline), show(self.current), change]
    }
}

impl Comparison {
    pub fn new(baseline: &Report, current: &Report) -> Self {
        let before = baseline.model.statement_groups();
        let statements = current.model.statement_groups().into_iter().filter_map(|now| {
            let before = before.iter().find(|group| group.text == now.text && !now.is_mixed())?;
            Some(StatementChange {
                measures: STATEMENT_FIGURES.map(|figure| Measure::of(figure, before, &now)),
                query: now.text,
            })
        });
        Self {
            measures: FIGURES.map(|figure| Measure::of(figure, baseline, current)).into(),
            statements: statements.collect(),
        }
    }

    pub fn document(&self) -> Document {
        let table = |measures: &[Measure]| {
            let columns = [
                Column::text("", 30, 0),
                Column::figure("BASELINE", 0),
                Column::figure("NOW", 0),
                Column::figure("CHANGE", 0),
            ];
            Table::new(columns, measures.iter().map(Measure::row))
        };
        let mut document = Document::default();
        document.table("Against the baseline", table(&self.measures));
        for statement in self.statements.iter().take(MOST_STATEMENTS) {
            document.table(
                &crate::domain::text::clip(&statement.query.to_string(), 200),
                table(&statement.measures),
            );
        }
        document.and_more(self.statements.len().saturating_sub(MOST_STATEMENTS) as u64, "statement");
        document
    }
}
