//! What each key does.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{
    flame::Source,
    screen::{Question, Screen, Selection, Subject, View},
    source::Stop,
};
use crate::{
    domain::{
        records::{Level, Pid},
        units::TypedTime,
    },
    view::present::{
        backends::GROUPINGS,
        figures::{COLUMNS, Kind, position},
    },
};

/// What a key asks for when the screen cannot do it alone.
pub enum Action {
    Quit,
    Pause,
    Forward,
    Back,
    GoTo(TypedTime),
    NextEvent,
    PreviousEvent,
    Save,
    Trace(Level, Pid),
    AskToStop(Pid),
    Stop(Stop),
}

impl Screen {
    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.message = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Action::Quit);
        }
        if self.prompt.is_some() {
            return self.answer(key.code);
        }
        let views = View::ALL.len();
        let page = self.height.max(2) as isize - 1;
        match key.code {
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char(' ') => return Some(Action::Pause),
            KeyCode::Char('t') => return Some(Action::Forward),
            KeyCode::Char('T') => return Some(Action::Back),
            KeyCode::Char('n') => return Some(Action::NextEvent),
            KeyCode::Char('N') => return Some(Action::PreviousEvent),
            KeyCode::Char('w') => return Some(Action::Save),
            KeyCode::Char('a') => return self.require_backend().map(|pid| Action::Trace(Level::Malloc, pid)),
            KeyCode::Char('A') => return self.require_backend().map(|pid| Action::Trace(Level::Palloc, pid)),
            KeyCode::Char('L') => return self.require_backend().map(|pid| Action::Trace(Level::Leaks, pid)),
            KeyCode::Char('x') => return self.require_backend().map(Action::AskToStop),
            KeyCode::Char('b') => self.prompt = Some((Question::Time, String::new())),
            KeyCode::Char('/') => self.prompt = Some((Question::Filter, self.arrangement.filter.clone())),
            KeyCode::Char('?') | KeyCode::F(1) => (self.shows_help, self.scroll) = (!self.shows_help, 0),
            KeyCode::Char(digit @ '1'..='7') => self.show(View::ALL[digit as usize - '1' as usize]),
            KeyCode::Tab => self.show(View::ALL[(self.view as usize + 1) % views]),
            KeyCode::BackTab => self.show(View::ALL[(self.view as usize + views - 1) % views]),
            KeyCode::Char('j') | KeyCode::Down => self.step(1),
            KeyCode::Char('k') | KeyCode::Up => self.step(-1),
            KeyCode::PageDown => self.step(page),
            KeyCode::PageUp => self.step(-page),
            KeyCode::Home => self.step(isize::MIN / 2),
            KeyCode::End => self.step(isize::MAX / 2),
            KeyCode::Char('h') | KeyCode::Left => self.flame.sideways(-1),
            KeyCode::Char('l') | KeyCode::Right => self.flame.sideways(1),
            KeyCode::Char('m') if self.view == View::Stacks => self.flame.show(self.flame.source.next()),
            KeyCode::Char('s') => self.sort_by_next(1),
            KeyCode::Char('S') => self.sort_by_next(COLUMNS.len() - 1),
            KeyCode::Char('r') => self.arrangement.reversed ^= true,
            KeyCode::Char('g') => self.group_by_next(),
            KeyCode::Enter => self.open(),
            KeyCode::Esc | KeyCode::Backspace => self.go_back(),
            _ => {}
        }
        None
    }

    fn answer(&mut self, key: KeyCode) -> Option<Action> {
        let (question, mut text) = self.prompt.take()?;
        if let Question::Stop(stop) = question {
            return (key == KeyCode::Char('y')).then_some(Action::Stop(stop));
        }
        match key {
            KeyCode::Char(typed) => text.push(typed),
            KeyCode::Backspace => drop(text.pop()),
            KeyCode::Esc => text.clear(),
            _ => {}
        }
        if question == Question::Filter {
            self.arrangement.filter.clone_from(&text);
        }
        match (key, question) {
            (KeyCode::Enter, Question::Time) => {
                return text.parse().map(Action::GoTo).map_err(|error| self.message = Some(error)).ok();
            }
            (KeyCode::Enter | KeyCode::Esc, _) => {}
            _ => self.prompt = Some((question, text)),
        }
        None
    }

    fn step(&mut self, rows: isize) {
        if self.shows_document() {
            self.scroll = self.scroll.saturating_add_signed(rows);
        } else if self.view == View::Stacks {
            self.flame.descend(rows);
        } else {
            self.selection().step(rows);
        }
    }

    fn require_backend(&mut self) -> Option<Pid> {
        let selected = self.selected_backend();
        if selected.is_none() {
            self.message = Some("Select a backend first.".to_owned());
        }
        selected
    }

    pub fn show_trace(&mut self) {
        self.selections[View::Backends as usize].follows = true;
        self.show(View::Stacks);
        self.flame.show(Source::Calls);
    }

    fn sort_by_next(&mut self, step: usize) {
        let following = (1..).map(|times| (self.arrangement.sort + times * step) % COLUMNS.len());
        self.arrangement.sort =
            following.into_iter().find(|at| COLUMNS[*at].kind != Kind::Chart).unwrap_or(0);
        self.selections[View::Backends as usize] = Selection::default();
    }

    fn group_by_next(&mut self) {
        let mut groupings = [None].into_iter().chain(GROUPINGS.map(|name| Some(position(name))));
        self.arrangement.group = groupings
            .by_ref()
            .find(|group| *group == self.arrangement.group)
            .and_then(|_| groupings.next().flatten());
        self.selections[View::Backends as usize] = Selection::default();
        self.show(View::Backends);
    }

    fn open(&mut self) {
        if self.shows_document() {
            return;
        }
        match self.selection().subject.clone() {
            _ if self.view == View::Stacks => self.flame.zoom_in(),
            Some(Subject::Group(label)) => {
                (self.arrangement.group, self.arrangement.filter) = (None, label.to_string())
            }
            subject => (self.detail, self.scroll) = (subject, 0),
        }
    }

    fn go_back(&mut self) {
        let went_back = std::mem::take(&mut self.shows_help)
            || self.detail.take().is_some()
            || self.view == View::Stacks && self.flame.zoom_out();
        if !went_back {
            self.arrangement.filter.clear();
            *self.selection() = Selection::default();
        }
        self.scroll = 0;
    }
}
