//! The screen, for a live cluster or a recording.

mod flame;
mod frame;
mod help;
mod keys;
mod pages;
mod screen;
mod source;
mod terminal;
#[cfg(test)]
mod tests;

use std::{future::pending, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

pub use self::source::{LiveSource, Stop};
use self::{
    frame::Mode,
    keys::Action,
    screen::{Question, Screen},
    terminal::{Input, Terminal},
};
use crate::{
    domain::{
        records::{EventKind, Pid, Tick},
        threads::sleep_until_any,
        units::Time,
    },
    explain::{
        findings::{self, Finding},
        model::Model,
    },
    store::recording::Recording,
    view::{logging, playback::Player, present::events::Item},
};

/// A trace that a key starts lasts no longer than this.
const TRACE_DURATION: Duration = Duration::from_secs(10);

struct App<'a> {
    screen: Screen,
    live: Option<&'a mut dyn LiveSource>,
    /// The recording; or, on the live screen, the last minutes while it is paused.
    player: Option<Player>,
    /// When a replay that is playing moves on.
    next_step: Option<Instant>,
    findings: Vec<Finding>,
    /// The time that `findings` are for.
    findings_at: Time,
    /// The backend that `live` was last told is selected.
    selected: Option<Pid>,
}

fn shown<'a>(player: &'a Option<Player>, live: &'a Option<&mut dyn LiveSource>) -> &'a Model {
    player
        .as_ref()
        .map(|player| &player.model)
        .or(live.as_ref().map(|live| live.model()))
        .expect("there is one or the other")
}

/// What a tick has that the user should not have to look for.
fn news_in(tick: Tick) -> Option<String> {
    let notice = tick.events.iter().rev().find_map(|event| match &event.what {
        EventKind::Notice(_) | EventKind::Alarm(_) | EventKind::Intervention(_) => {
            Some(format!("{}.", Item::Event(event).summary()))
        }
        _ => None,
    });
    notice
        .or(tick.trace.and_then(|trace| trace.ended).map(|reason| format!("The trace has ended: {reason}.")))
}

impl<'a> App<'a> {
    /// A player at the time that is shown. Live, it takes in the ticks that have come since the last.
    fn rewind(&mut self) -> Result<&mut Player> {
        if let Some(live) = &mut self.live {
            let time = self.player.as_ref().map_or(Time::MAX, |player| player.model.state.at);
            if self.player.as_mut().map(Player::peek).transpose()?.flatten().is_none() {
                self.player = Some(Player::open(Recording::in_memory(live.last_minutes())?, |_| Ok(time))?);
            }
        }
        self.next_step = None;
        Ok(self.player.as_mut().expect("a replay always has one"))
    }

    fn play_on(&mut self) -> Result<()> {
        let Some(player) = &mut self.player else { return Ok(()) };
        let wait = player.peek()?.map(|next| next.since(player.model.state.at).min(Duration::from_secs(1)));
        self.next_step = wait.map(|wait| Instant::now() + wait);
        Ok(())
    }

    /// Returns what to tell the user, if anything.
    fn act(&mut self, action: Action) -> Result<Option<String>> {
        let unless = |done: bool, message: &str| (!done).then(|| message.to_owned());
        Ok(match (action, &mut self.live) {
            (Action::Pause, Some(_)) if self.player.is_some() => self.player.take().and(None),
            (Action::Pause, None) if self.next_step.is_none() => self.play_on().map(|()| None)?,
            (Action::Pause, _) => self.rewind().map(|_| None)?,
            (Action::Forward, _) => unless(self.rewind()?.step()?, "This is the last tick."),
            (Action::Back, _) => self.rewind()?.step_back().map(|()| None)?,
            (Action::NextEvent, _) => unless(self.rewind()?.go_to_next_event()?, "There is no later event."),
            (Action::PreviousEvent, _) => {
                unless(self.rewind()?.go_to_previous_event()?, "There is no earlier event.")
            }
            (Action::GoTo(moment), live) => {
                if live.is_some() {
                    self.player = None;
                }
                let player = self.rewind()?;
                player.seek(moment.inside(&player.range())?)?;
                None
            }
            (Action::Save, Some(live)) => live.save_last_minutes().map(|()| None)?,
            (Action::Trace(level, pid), Some(live)) => {
                let is_tracing = live.model().state.past.is_tracing();
                live.toggle_trace(level, pid, TRACE_DURATION)?;
                self.screen.show_trace();
                self.player = None;
                unless(is_tracing, &format!("Tracing backend {pid} for up to 10 s. The same key stops it."))
            }
            (Action::AskToStop(pid), Some(live)) if self.player.is_none() => {
                self.screen.prompt =
                    Stop::of(live.model(), pid).map(|stop| (Question::Stop(stop), String::new()));
                unless(self.screen.prompt.is_some(), "That backend has gone.")
            }
            (Action::Stop(stop), Some(live)) => {
                live.stop(stop);
                None
            }
            (Action::Save | Action::Trace(..) | Action::Stop(_), None) | (Action::AskToStop(_), _) => {
                Some("That works on the live screen only.".to_owned())
            }
            (Action::Quit, _) => None,
        })
    }

    fn draw(&mut self, terminal: &mut Terminal) -> std::io::Result<()> {
        let model = shown(&self.player, &self.live);
        if self.findings_at != model.state.at {
            (self.findings_at, self.findings) =
                (model.state.at, findings::find(model, findings::Tense::Present));
        }
        let mode = match (&self.live, &self.player) {
            (Some(_), None) => Mode::Live,
            (Some(_), Some(_)) => Mode::Paused,
            (None, _) if self.next_step.is_some() => Mode::Playing,
            (None, _) => Mode::Replay,
        };
        terminal.draw(|frame| self.screen.draw(frame, model, &self.findings, mode))?;
        let selected = self.screen.selected_backend();
        if std::mem::replace(&mut self.selected, selected) != selected
            && let Some(live) = &self.live
        {
            live.select(selected);
        }
        Ok(())
    }

    async fn run(&mut self, until: Option<Instant>) -> Result<()> {
        let mut terminal = Terminal::open()?;
        let mut follows_key = true;
        loop {
            // The next key acts on what this one selected, and it is drawing that settles the selection.
            let is_behind = terminal.is_behind() || self.live.as_ref().is_some_and(|live| live.is_behind());
            let owes_frame = !std::mem::take(&mut follows_key) && is_behind;
            // A terminal that cannot be written to has gone away.
            if !owes_frame && self.draw(&mut terminal).is_err() {
                break;
            }
            let next_tick = async {
                match &mut self.live {
                    Some(live) => live.next_tick().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                advanced = next_tick => {
                    self.screen.message = news_in(advanced?).or(self.screen.message.take());
                }
                message = logging::latest() => self.screen.message = Some(message),
                () = sleep_until_any(self.next_step) => {
                    self.player.iter_mut().try_for_each(|player| player.step().map(drop))?;
                    self.play_on()?;
                }
                () = sleep_until_any(until) => break,
                input = terminal.input(owes_frame) => match input {
                    Input::Key(key) => {
                        follows_key = true;
                        match self.screen.press(key) {
                            Some(Action::Quit) => break,
                            Some(action) => {
                                let outcome = self.act(action);
                                self.screen.message = outcome.unwrap_or_else(|error| Some(format!("{error:#}")));
                            }
                            None => {}
                        }
                    }
                    Input::Redraw => {}
                    Input::End => break,
                },
            }
        }
        Ok(())
    }

    fn new(live: Option<&'a mut dyn LiveSource>, player: Option<Player>) -> Self {
        Self {
            screen: Screen::default(),
            live,
            player,
            next_step: None,
            findings: Vec::new(),
            findings_at: Time::MIN,
            selected: None,
        }
    }
}

pub async fn watch(live: &mut dyn LiveSource, until: Option<Instant>) -> Result<()> {
    App::new(Some(live), None).run(until).await
}

pub async fn replay(player: Player) -> Result<()> {
    let damage = player
        .gaps()
        .first()
        .map(|time| format!("The recording is damaged after {time}: that part is skipped."));
    let mut app = App::new(None, Some(player));
    app.screen.message = damage;
    app.run(None).await
}
