//! Lays a document out as HTML.

use itertools::Itertools;
use maud::{Html, html};

use crate::{
    domain::{text::clip, units::size},
    view::present::{Block, Document, Table, Tone, glossary},
};

/// A longer text starts folded, as its first this many characters.
const LONGEST_UNFOLDED: usize = 240;
/// A table with more columns becomes a list of cards on a narrow page.
const MOST_NARROW_COLUMNS: usize = 3;
/// The facts whose values are SQL.
const CODE: [&str; 4] = ["Statement", "Text", "Right now", "Inside"];

fn long_text(text: &str) -> Html {
    let start = clip(text, LONGEST_UNFOLDED);
    html! {
        @if start == text { (text) } @else { details.long { summary { span { (start) } } (text) } }
    }
}

fn table(table: &Table) -> Html {
    // A column that is blank throughout takes no room.
    let is_shown =
        |at: &usize| table.columns[*at].rank < 10 && table.rows.iter().any(|row| !row[*at].trim().is_empty());
    let columns = (0..table.columns.len()).filter(is_shown).map(|at| (at, &table.columns[at])).collect_vec();
    // The order of a tree's rows means something.
    let is_tree = table.columns.iter().any(|column| column.title == "PLAN");
    let is_wide = columns.len() > MOST_NARROW_COLUMNS && !is_tree;
    html! {
        table.wide[is_wide].tree[is_tree] {
            thead { tr { @for (_, column) in &columns {
                @let title = column.title.trim_end_matches('▼');
                th.figure[column.is_figure] scope="col" title=[glossary::meaning(title)] aria-sort=[(title != column.title).then_some("descending")] { (title) }
            } } }
            tbody { @for (place, row) in table.rows.iter().enumerate() {
                tr { @for (at, column) in &columns {
                    @let (cell, is_rest) = (&row[*at], column.most == 0);
                    @let label = (is_wide && !is_rest).then(|| column.title.trim_end_matches('▼'));
                    td.figure[column.is_figure].rest[is_rest].bars[cell.contains(['█', '▁', '▂', '▃', '▄', '▅', '▆', '▇']) && !is_rest] data-title=[label] {
                        @match table.links.get(place).filter(|_| is_rest) {
                            Some(anchor) => a href={ "#" (anchor) } { (clip(cell, LONGEST_UNFOLDED)) },
                            None if is_rest => (long_text(cell)),
                            None => (cell),
                        }
                    }
                } }
            } }
        }
    }
}

fn bars(caption: &str, steps: &[Option<u64>]) -> Html {
    let top = steps.iter().flatten().max().copied().unwrap_or(0);
    html! {
        figure.steps {
            div role="img" aria-label=(caption) {
                @for step in steps {
                    i style={ "height:" (format!("{:.0}", 100.0 * step.unwrap_or(0) as f64 / top.max(1) as f64)) "%" } {}
                }
            }
            figcaption { "Up to " (size(top)) ": " (caption) }
        }
    }
}

pub fn document(contents: &Document) -> Html {
    html! {
        @for block in &contents.0 {
            @match block {
                Block::Section(anchor, title) => h2 id=(anchor) { (title) },
                Block::Heading(text) => h3 { (text) },
                Block::Text(Tone::Alert(severity), text) => p class={ "alert " (severity.name()) } { (text) },
                Block::Text(tone, text) => p.faint[*tone == Tone::Faint].code[*tone == Tone::Code] { (text) },
                Block::Facts(facts) => dl { @for (label, value) in facts {
                    @let (label, is_code) = (label.trim(), CODE.contains(&label.trim()));
                    dt { (label) }
                    // Whoever has opened a statement has come to read its text.
                    dd.code[is_code] { @if is_code && label != "Text" { (long_text(value)) } @else { (value) } }
                } },
                Block::Table(rows) => (table(rows)),
                Block::Chart(caption, steps) => (bars(caption, steps)),
                Block::Card(anchor, inner) => section.card id=(anchor) { (document(inner)) },
                Block::Fold(title, inner) => details.fold { summary { (title) } (document(inner)) },
                Block::Linked(anchor, inner) => section.linked id=(anchor) {
                    a.back href="#statements" { "Back to the list" }
                    (document(inner))
                },
                Block::Gap => {},
            }
        }
    }
}
