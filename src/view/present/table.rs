//! Tables that give up their least important columns to fit.

use unicode_width::UnicodeWidthStr;

use super::{Line, Tone};
use crate::domain::text::clip;

#[derive(Clone)]
pub struct Column {
    pub title: String,
    /// A column is as wide as its cells, but no less than `least` and no more than `most`.
    pub least: usize,
    pub most: usize,
    pub is_figure: bool,
    /// When the table does not fit, the column of highest rank is left out first. Rank 0 always stays.
    pub rank: u8,
}

impl Column {
    pub fn figure(title: &str, rank: u8) -> Self {
        Self { title: title.to_owned(), least: 0, most: 20, is_figure: true, rank }
    }

    pub fn text(title: &str, most: usize, rank: u8) -> Self {
        Self { title: title.to_owned(), least: 0, most, is_figure: false, rank }
    }

    /// The last column, which takes whatever room is left.
    pub fn rest(title: &str) -> Self {
        Self::text(title, 0, 0)
    }
}

/// With less room than this, the last column's text goes on a line of its own.
const CRAMPED: usize = 40;

#[derive(Default)]
pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
    /// Where the first rows lead, on a page.
    pub links: Vec<String>,
    /// How many more rows there were.
    pub left_out: u64,
}

impl Table {
    pub fn new<const N: usize>(columns: [Column; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self { columns: columns.into(), rows: rows.into_iter().map(Vec::from).collect(), ..Self::default() }
    }

    /// Keeps the first `most` rows. A document says how many more there were.
    pub fn cut(mut self, most: usize) -> Self {
        self.left_out += self.rows.len().saturating_sub(most) as u64;
        self.rows.truncate(most);
        self
    }

    /// Adds a column before the last, unless all of its cells are blank.
    pub fn with(mut self, column: Column, cells: impl IntoIterator<Item = String>) -> Self {
        let (at, cells) = (self.columns.len() - 1, Vec::from_iter(cells));
        if cells.iter().any(|cell| !cell.trim().is_empty()) {
            self.columns.insert(at, column);
            self.rows.iter_mut().zip(cells).for_each(|(row, cell)| row.insert(at, cell));
        }
        self
    }

    /// Leaves out the columns with these titles.
    pub fn without(mut self, titles: &[&str]) -> Self {
        while let Some(at) = self.columns.iter().position(|column| titles.contains(&column.title.as_str())) {
            self.columns.remove(at);
            self.rows.iter_mut().for_each(|row| drop(row.remove(at)));
        }
        self
    }

    /// The columns that fit, each with its width.
    fn fit(&self, width: usize) -> Vec<(usize, usize)> {
        let wanted = |(at, column): (usize, &Column)| {
            let widest =
                self.rows.iter().map(|row| row[at].width()).chain([column.title.width()]).max().unwrap_or(0);
            (
                at,
                if column.most == 0 {
                    (width / 5).clamp(12, 48).min(widest.max(column.least))
                } else {
                    widest.clamp(column.least, column.most)
                },
            )
        };
        let mut shown: Vec<(usize, usize)> = self.columns.iter().enumerate().map(wanted).collect();
        let needed = |shown: &[(usize, usize)]| shown.iter().map(|(_, width)| width + 1).sum::<usize>() - 1;
        while needed(&shown) > width {
            let ranks = shown.iter().map(|(at, _)| self.columns[*at].rank);
            let Some((least_important, 1..)) = ranks.enumerate().max_by_key(|(_, rank)| *rank) else { break };
            shown.remove(least_important);
        }
        let spare = width.saturating_sub(needed(&shown));
        if let Some((_, last)) = shown.last_mut().filter(|(at, _)| self.columns[*at].most == 0) {
            *last += spare;
        }
        shown
    }

    /// The room that the last column gets, if that is too little to read a statement in.
    fn cramped_room(&self, width: usize) -> Option<usize> {
        let (at, room) = self.fit(width).pop()?;
        (self.columns[at].most == 0 && room < CRAMPED).then_some(room)
    }

    /// Like `lines`, but a text that would be cut short in a cramped last column has the next line to itself.
    pub(super) fn roomy_lines(&self, width: usize) -> Vec<Line> {
        let Some(room) = self.cramped_room(width) else { return self.lines(width) };
        let mut rows = self.rows.clone();
        let long =
            rows.iter_mut().map(|row| row.last_mut().filter(|text| text.width() > room).map(std::mem::take));
        let long = Vec::from_iter([None].into_iter().chain(long));
        let lines = self.lines_of(&rows, width).into_iter().zip(long);
        let below = |text: String| (Tone::Faint, clip(&format!("  └ {text}"), width));
        lines.flat_map(|(line, text)| [line].into_iter().chain(text.map(below))).collect()
    }

    /// The head, then one line for each row.
    pub fn lines(&self, width: usize) -> Vec<Line> {
        self.lines_of(&self.rows, width)
    }

    fn lines_of(&self, rows: &[Vec<String>], width: usize) -> Vec<Line> {
        let shown = self.fit(width);
        let line = |cell: &dyn Fn(usize) -> String| {
            let cells = shown.iter().map(|(at, width)| {
                let text = cell(*at);
                let padding = " ".repeat(width.saturating_sub(text.width()));
                if self.columns[*at].is_figure { padding + &text } else { text + &padding }
            });
            clip(itertools::join(cells, " ").trim_end(), width)
        };
        let width_of =
            |column: usize| shown.iter().find(|(at, _)| *at == column).map_or(0, |(_, width)| *width);
        let head = (Tone::TableHead, line(&|at| clip(&self.columns[at].title, width_of(at))));
        let rows = rows.iter().map(|row| (Tone::Plain, line(&|at| clip(&row[at], width_of(at)))));
        [head].into_iter().chain(rows).collect()
    }
}
