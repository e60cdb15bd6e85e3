//! What the user has chosen to look at.

use super::{flame::FlameView, source::Stop};
use crate::{
    domain::{records::Pid, text::Text, units::Time},
    view::present::backends::Arrangement,
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum View {
    #[default]
    Backends,
    Statements,
    Contexts,
    Stacks,
    Host,
    Events,
    Findings,
}

impl View {
    pub const ALL: [Self; 7] = [
        Self::Backends,
        Self::Statements,
        Self::Contexts,
        Self::Stacks,
        Self::Host,
        Self::Events,
        Self::Findings,
    ];
}

/// What a row of a list stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Backend(Pid),
    Group(Text),
    Statement(Text),
    Context(Text),
    Event(Time, String),
}

/// A place in a list. It stays at the top until it is moved, and then follows its subject.
#[derive(Default)]
pub struct Selection {
    pub index: usize,
    pub subject: Option<Subject>,
    pub follows: bool,
    /// The first row that is shown.
    pub top: usize,
}

impl Selection {
    pub fn step(&mut self, rows: isize) {
        self.index = self.index.saturating_add_signed(rows);
        (self.subject, self.follows) = (None, true);
    }

    /// Brings it up to date with the list as it is now, of which `height` rows are shown.
    pub fn settle(&mut self, subjects: &[Subject], height: usize) {
        let followed = if self.follows { self.subject.as_ref() } else { None };
        let found = followed.and_then(|subject| subjects.iter().position(|other| other == subject));
        self.index = found.unwrap_or(self.index).min(subjects.len().saturating_sub(1));
        self.subject = subjects.get(self.index).cloned();
        self.top = self
            .top
            .max((self.index + 1).saturating_sub(height))
            .min(self.index)
            .min(subjects.len().saturating_sub(height));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Question {
    Filter,
    Time,
    Stop(Stop),
}

#[derive(Default)]
pub struct Screen {
    pub view: View,
    pub arrangement: Arrangement,
    /// The selection in each view.
    pub selections: [Selection; View::ALL.len()],
    /// The subject whose page was opened with Enter.
    pub detail: Option<Subject>,
    pub shows_help: bool,
    /// The first line on the screen of whichever document is shown.
    pub scroll: usize,
    /// The rows that the body had when it was last drawn.
    pub height: usize,
    pub flame: FlameView,
    pub prompt: Option<(Question, String)>,
    /// A message for the user. It stays until the next key.
    pub message: Option<String>,
}

impl Screen {
    pub fn selection(&mut self) -> &mut Selection {
        &mut self.selections[self.view as usize]
    }

    pub fn selected_backend(&self) -> Option<Pid> {
        [&self.detail, &self.selections[View::Backends as usize].subject].into_iter().find_map(|subject| {
            match subject {
                Some(Subject::Backend(pid)) => Some(*pid),
                _ => None,
            }
        })
    }

    pub fn show(&mut self, view: View) {
        (self.view, self.detail, self.shows_help, self.scroll) = (view, None, false, 0);
    }

    pub fn shows_document(&self) -> bool {
        self.shows_help
            || self.detail.is_some()
            || matches!(self.view, View::Host | View::Findings)
            || self.view == View::Stacks && self.flame.source.is_document()
    }
}
