//! Takes the terminal over, and gives it back whatever happens.

use std::{io, mem::ManuallyDrop, os::fd::AsFd, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyEvent},
    style::Color,
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
};

pub enum Input {
    Key(KeyEvent),
    Resize,
    /// A signal, or the terminal has gone away.
    End,
}

pub struct Terminal {
    /// Dropping it would print, and so panic, if the terminal has gone away.
    inner: ManuallyDrop<DefaultTerminal>,
    inputs: mpsc::UnboundedReceiver<Input>,
    signals: [Signal; 4],
}

impl Terminal {
    pub fn open() -> io::Result<Self> {
        let [hangup, interrupt, quit, terminate] =
            [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::quit(), SignalKind::terminate()]
                .map(signal);
        let signals = [hangup?, interrupt?, quit?, terminate?];
        // This also has a panic restore the terminal before it prints.
        let inner = ManuallyDrop::new(ratatui::try_init()?);
        let (keys, inputs) = mpsc::unbounded_channel();
        let hangups = keys.clone();
        thread::spawn(move || -> Result<(), mpsc::error::SendError<Input>> {
            loop {
                match event::read() {
                    Ok(Event::Key(key)) => keys.send(Input::Key(key))?,
                    Ok(_) => keys.send(Input::Resize)?,
                    Err(_) => return keys.send(Input::End),
                }
            }
        });
        // crossterm spins on a terminal that has gone, and SIGHUP does not reach every process.
        thread::spawn(move || {
            while poll(&mut [PollFd::new(io::stdout().as_fd(), PollFlags::empty())], PollTimeout::NONE)
                .is_err()
            {}
            hangups.send(Input::End)
        });
        Ok(Self { inner, inputs, signals })
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let drawn = self.inner.draw(|frame| {
            draw(frame);
            // Left to crossterm, each colour would become a reset, which takes bold and reverse too.
            for cell in frame.buffer_mut().content.iter_mut().filter(|_| is_plain) {
                cell.set_fg(Color::Reset).set_bg(Color::Reset);
            }
        });
        drawn.map(drop)
    }

    pub async fn input(&mut self) -> Input {
        let [hangup, interrupt, quit, terminate] = &mut self.signals;
        tokio::select! {
            input = self.inputs.recv() => input.unwrap_or(Input::End),
            _ = hangup.recv() => Input::End,
            _ = interrupt.recv() => Input::End,
            _ = quit.recv() => Input::End,
            _ = terminate.recv() => Input::End,
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.inner.show_cursor();
        let _ = ratatui::try_restore();
    }
}
