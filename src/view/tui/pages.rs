//! The body of the screen: a list, a document or a flame graph.

use itertools::Itertools;
use ratatui::{
    buffer::Buffer,
    layout::Rect,
    style::{Modifier, Style},
};

use super::{
    frame::style,
    help,
    screen::{Screen, Subject, View},
};
use crate::{
    domain::text::{clip, wrap},
    explain::{findings::Finding, model::Model},
    view::present::{
        self, Document, Line, Table, Tone, backends::all_columns, contexts::ByName, events::Item,
    },
};

const NARROW: u16 = 110;
const STRIP_ROWS: usize = 2;

fn note(text: &str) -> Document {
    let mut document = Document::default();
    document.text(Tone::Faint, text);
    document
}

fn event_subject(item: &Item) -> Subject {
    Subject::Event(item.at(), item.summary())
}

fn detail(model: &Model, subject: &Subject) -> Option<Document> {
    match subject {
        Subject::Backend(pid) => {
            model.state.backends.get(pid).map(|backend| present::backend::document(model, backend))
        }
        Subject::Statement(key) => model
            .statement_groups()
            .iter()
            .find(|group| group.key() == *key)
            .map(present::statements::document),
        Subject::Context(name) => Some(present::contexts::document(model, name)),
        Subject::Event(..) => Item::all(&model.state.past)
            .into_iter()
            .find(|item| event_subject(item) == *subject)
            .map(Item::document),
        Subject::Group(_) => None,
    }
}

fn put(buffer: &mut Buffer, area: Rect, row: usize, (tone, text): &Line) {
    let y = area.y + row as u16;
    buffer.set_stringn(area.x, y, text, area.width.into(), style(*tone));
    if *tone == Tone::TableHead {
        buffer.set_style(Rect { y, height: 1, ..area }, style(*tone));
    }
}

impl Screen {
    fn document(&self, model: &Model, findings: &[Finding]) -> Document {
        match (&self.detail, self.view) {
            _ if self.shows_help => help::document(),
            (Some(subject), _) => detail(model, subject).unwrap_or_else(|| {
                note("It is not there at this time. T steps back, and Esc returns to the list.")
            }),
            (None, View::Host) => present::cluster::document(model),
            (None, View::Findings) => present::findings::document(findings),
            (None, _) => (model.state.past.trace.as_ref()).map_or_else(
                || note("There is no trace yet: a or A starts one on the selected backend."),
                present::trace::document,
            ),
        }
    }

    /// Settles the selection among `subjects`, and says which of them are shown.
    fn window(&mut self, subjects: &[Subject]) -> std::ops::Range<usize> {
        let rows = self.height.saturating_sub(1);
        self.selection().settle(subjects, rows);
        let top = self.selection().top;
        top..subjects.len().min(top + rows)
    }

    /// The rows that are shown, and what to say if there are none.
    fn list(&mut self, model: &Model) -> (Table, &'static str) {
        let arrangement = self.arrangement.clone();
        let (subjects, mut table, if_empty): (Vec<Subject>, Table, _) = match self.view {
            View::Statements => {
                let groups = model
                    .statement_groups()
                    .into_iter()
                    .filter(|group| {
                        arrangement.matches(&group.text)
                            || arrangement.matches(&group.worst.session.describe(&group.worst.tags))
                    })
                    .collect_vec();
                let subjects = groups.iter().map(|group| Subject::Statement(group.key())).collect();
                (
                    subjects,
                    present::statements::table(&groups),
                    "No statement has grown a backend by a megabyte yet.",
                )
            }
            View::Contexts => {
                let rows = arrangement.rows(model, model.state.backends.values());
                let backends = rows.iter().flat_map(|row| row.members.iter().copied()).collect_vec();
                let ByName { names, table } = present::contexts::by_name(model, &backends, 200);
                (
                    names.into_iter().map(Subject::Context).collect(),
                    table,
                    "No backend has been inspected yet.",
                )
            }
            View::Events => {
                let items = Item::all(&model.state.past)
                    .into_iter()
                    .filter(|item| arrangement.matches(&item.summary()))
                    .collect_vec();
                (
                    items.iter().map(event_subject).collect(),
                    present::events::table(&items),
                    "Nothing has happened yet.",
                )
            }
            // There may be thousands, so only the rows that are shown are made.
            _ => {
                let rows = arrangement.rows(model, model.state.backends.values());
                let subjects = rows.iter().map(|row| {
                    row.label.clone().map_or(Subject::Backend(row.members[0].pid), Subject::Group)
                });
                let window = self.window(&subjects.collect_vec());
                return (arrangement.table(model, &rows[window], &all_columns()), "There is no backend.");
            }
        };
        table.rows = table.rows.drain(self.window(&subjects)).collect();
        (table, if_empty)
    }

    pub(super) fn draw_body(&mut self, model: &Model, findings: &[Finding], area: Rect, buffer: &mut Buffer) {
        self.height = area.height.into();
        let inner = Rect { x: area.x + 1, width: area.width.saturating_sub(2), ..area };
        if self.shows_document() {
            let lines = self.document(model, findings).lines(inner.width.into());
            self.scroll = self.scroll.min(lines.len().saturating_sub(self.height));
            lines
                .iter()
                .skip(self.scroll)
                .take(self.height)
                .enumerate()
                .for_each(|(row, line)| put(buffer, inner, row, line));
            if self.scroll + self.height < lines.len() {
                buffer.set_string(area.right() - 1, area.bottom() - 1, "↓", Modifier::BOLD);
            }
        } else if self.view == View::Stacks {
            self.flame.draw(model, inner, buffer);
        } else {
            // A narrow list leaves a statement little room, so the selected one is repeated under it.
            let has_strip =
                area.width < NARROW && self.height > 4 * STRIP_ROWS && self.view != View::Contexts;
            self.height -= if has_strip { STRIP_ROWS } else { 0 };
            let (table, if_empty) = self.list(model);
            let mut lines = table.lines(inner.width.into());
            if table.rows.is_empty() {
                let has_filter = !self.arrangement.filter.is_empty();
                lines.push((
                    Tone::Faint,
                    if has_filter { "Nothing matches the filter. Esc clears it." } else { if_empty }
                        .to_owned(),
                ));
            }
            lines.iter().take(self.height).enumerate().for_each(|(row, line)| put(buffer, inner, row, line));
            let (top_of_strip, selection) = (self.height, self.selection());
            if let Some(row) = table.rows.get(selection.index.saturating_sub(selection.top)) {
                let width = usize::from(inner.width);
                let text =
                    row.last().filter(|_| has_strip).map(|text| clip(text, STRIP_ROWS * width - width / 4));
                for (at, line) in text.iter().flat_map(|text| wrap(text, width)).take(STRIP_ROWS).enumerate()
                {
                    put(buffer, inner, top_of_strip + at, &(Tone::Code, line));
                }
                let y = area.y + 1 + (selection.index - selection.top) as u16;
                buffer.set_string(area.x, y, "▶", Style::new());
                buffer.set_style(Rect { y, height: 1, ..area }, Modifier::REVERSED);
            }
        }
    }
}
