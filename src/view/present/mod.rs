//! What the views say, written once as documents. The screen, text and HTML each lay them out.

pub mod backend;
pub mod backends;
pub mod cluster;
pub mod contexts;
pub mod events;
mod execution;
pub mod figures;
pub mod findings;
pub mod glossary;
pub mod guard;
pub mod sparkline;
pub mod statements;
mod table;
pub mod trace;
pub mod value;

use unicode_width::UnicodeWidthStr;

pub use self::table::{Column, Table};
use crate::{
    domain::{
        text::{clip, counted, wrap},
        units::size,
    },
    explain::findings::Severity,
    view::present::sparkline::BARS,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Plain,
    Heading,
    TableHead,
    Faint,
    Chart,
    Code,
    Alert(Severity),
}

pub enum Block {
    Heading(String),
    /// A main heading, which a page lists at its top. The first string is its anchor.
    Section(&'static str, String),
    Text(Tone, String),
    Facts(Vec<(String, String)>),
    Table(Table),
    /// Sizes over time, oldest first, with a caption.
    Chart(String, Vec<Option<u64>>),
    /// A part that belongs together, and can be linked to by its anchor.
    Card(String, Document),
    /// Details that a page folds away under this title.
    Fold(String, Document),
    /// Details that a page shows only once a table's row has led to their anchor.
    Linked(String, Document),
    Gap,
}

#[derive(Default)]
pub struct Document(pub Vec<Block>);

pub type Line = (Tone, String);

const CHART_ROWS: u64 = 4;
/// How many steps a chart has, unless its data say otherwise.
pub const CHART_STEPS: usize = 60;

fn chart(caption: &str, steps: &[Option<u64>], width: usize) -> Vec<Line> {
    let top = steps.iter().flatten().max().map_or(1, |top| *top.max(&1));
    let stretch = (width.saturating_sub(10) / steps.len().max(1)).clamp(1, 2);
    let row = |row: u64| {
        let eighths = |value: u64| {
            ((value as f64 / top as f64 * (8 * CHART_ROWS) as f64).ceil() as u64)
                .saturating_sub(8 * row)
                .min(8)
        };
        let bars =
            steps.iter().map(|step| BARS[step.map_or(0, eighths) as usize].to_string().repeat(stretch));
        let label = if row == CHART_ROWS - 1 { size(top) } else { String::new() };
        (Tone::Chart, clip(&format!("{label:>8} │{}", bars.collect::<String>()), width))
    };
    (0..CHART_ROWS)
        .rev()
        .map(row)
        .chain([(Tone::Faint, clip(&format!("{:>8} └ {caption}", 0), width))])
        .collect()
}

fn facts(facts: &[(String, String)], width: usize) -> Vec<Line> {
    let indent = facts.iter().map(|(label, _)| label.width()).max().unwrap_or(0).min(width / 3);
    let lines = facts.iter().flat_map(|(label, value)| {
        let label = clip(label, indent);
        wrap(value, width.saturating_sub(indent + 2).max(1)).into_iter().enumerate().map(move |(at, line)| {
            let label = if at == 0 { &label } else { "" };
            (Tone::Plain, format!("{label}{}  {line}", " ".repeat(indent - label.width())))
        })
    });
    lines.collect()
}

impl Document {
    pub fn heading(&mut self, text: impl Into<String>) {
        self.gap();
        self.0.push(Block::Heading(text.into()));
    }

    pub fn section(&mut self, anchor: &'static str, title: impl Into<String>) {
        self.gap();
        self.0.push(Block::Section(anchor, title.into()));
    }

    pub fn gap(&mut self) {
        if self
            .0
            .last()
            .is_some_and(|last| !matches!(last, Block::Gap | Block::Heading(_) | Block::Section(..)))
        {
            self.0.push(Block::Gap);
        }
    }

    pub fn text(&mut self, tone: Tone, text: impl ToString) {
        self.0.push(Block::Text(tone, text.to_string()));
    }

    /// Adds a list of labelled facts. Those without a value are left out.
    pub fn facts<L: ToString>(&mut self, facts: impl IntoIterator<Item = (L, Option<String>)>) {
        self.0.push(Block::Facts(
            facts.into_iter().filter_map(|(label, value)| Some((label.to_string(), value?))).collect(),
        ));
    }

    /// Adds a table with its heading, unless it has no rows.
    pub fn table(&mut self, heading: &str, table: Table) {
        if !table.rows.is_empty() {
            self.heading(heading);
            self.bare_table(table);
        }
    }

    pub fn bare_table(&mut self, table: Table) {
        let left_out = table.left_out;
        self.0.push(Block::Table(table));
        self.and_more(left_out, "row");
    }

    /// Adds a block that has a document in it, unless that is empty.
    pub fn nest(&mut self, inner: Self, block: impl FnOnce(Self) -> Block) {
        if !inner.0.is_empty() {
            self.gap();
            self.0.push(block(inner));
        }
    }

    /// Takes out the folded details, in their order. Text has them at its end.
    pub fn take_folds(&mut self) -> Self {
        let mut folds = Self::default();
        for block in &mut self.0 {
            match block {
                Block::Card(_, inner) => folds.append(inner.take_folds()),
                Block::Fold(_, inner) => folds.append(std::mem::take(inner)),
                _ => {}
            }
        }
        self.0.retain(|block| !matches!(block, Block::Fold(..)));
        self.0.dedup_by(|one, other| matches!((one, other), (Block::Gap, Block::Gap)));
        self.0.pop_if(|last| matches!(last, Block::Gap));
        folds
    }

    /// Adds a line that says how many rows the table above leaves out, if it leaves out any.
    pub fn and_more(&mut self, count: u64, noun: &str) {
        if count > 0 {
            self.text(Tone::Faint, format!("Not listed: {}.", counted(count, &format!("more {noun}"))));
        }
    }

    pub fn chart(&mut self, caption: impl Into<String>, steps: Vec<Option<u64>>) {
        if steps.iter().flatten().count() > 1 {
            self.gap();
            self.0.push(Block::Chart(caption.into(), steps));
        }
    }

    pub fn append(&mut self, other: Self) {
        if !other.0.is_empty() {
            self.gap();
            self.0.extend(other.0);
        }
    }

    pub fn lines(&self, width: usize) -> Vec<Line> {
        let toned =
            |tone: Tone, text: &str| wrap(text, width.max(1)).into_iter().map(|line| (tone, line)).collect();
        let block = |block: &Block| match block {
            Block::Heading(text) | Block::Section(_, text) => toned(Tone::Heading, text),
            Block::Text(tone, text) => toned(*tone, text),
            Block::Facts(list) => facts(list, width),
            Block::Table(table) => table.roomy_lines(width),
            Block::Card(_, inner) | Block::Fold(_, inner) | Block::Linked(_, inner) => inner.lines(width),
            Block::Chart(caption, steps) => chart(caption, steps, width),
            Block::Gap => vec![(Tone::Plain, String::new())],
        };
        self.0.iter().flat_map(block).collect()
    }

    pub fn write(&self, out: &mut impl std::io::Write, width: usize) -> std::io::Result<()> {
        self.lines(width).iter().try_for_each(|(_, line)| writeln!(out, "{}", line.trim_end()))
    }
}

/// A bar of up to `width` cells.
pub fn bar(part: u64, whole: u64, width: usize) -> String {
    "█".repeat((part as f64 / whole.max(part).max(1) as f64 * width as f64).round() as usize)
}
