use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    poll::{PollFd, PollFlags, poll},
    pty::{Winsize, openpty},
};

use super::*;

/// A program on a real pseudo-terminal, and what a terminal would show of it.
pub struct Terminal {
    master: Option<File>,
    pub screen: vt100::Parser,
    /// All that the program wrote.
    pub bytes: Vec<u8>,
    pub child: Guard,
}

impl Terminal {
    pub fn open(command: &Command, columns: u16, rows: u16) -> Self {
        let pty =
            openpty(&Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        for end in [&pty.master, &pty.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        let mut session = Command::new("setsid");
        session.arg("--ctty").arg(command.get_program()).args(command.get_args()).env("TERM", "xterm");
        session.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        session.current_dir(command.get_current_dir().unwrap_or("/".as_ref()));
        session
            .stdin(pty.slave.try_clone().unwrap())
            .stdout(pty.slave.try_clone().unwrap())
            .stderr(pty.slave);
        Self {
            child: Guard::spawn(&mut session),
            master: Some(pty.master.into()),
            screen: vt100::Parser::new(rows.try_into().unwrap(), columns.try_into().unwrap(), 0),
            bytes: Vec::new(),
        }
    }

    /// Returns whether anything came.
    pub fn read(&mut self, milliseconds: u16) -> bool {
        let mut master = self.master.as_ref().unwrap();
        let mut buffer = [0; 1 << 16];
        let is_ready = poll(&mut [PollFd::new(master.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(1);
        let count = if is_ready { master.read(&mut buffer).unwrap_or(0) } else { 0 };
        self.screen.process(&buffer[..count]);
        self.bytes.extend(&buffer[..count]);
        count > 0
    }

    pub fn contents(&self) -> String {
        let screen = self.screen.screen();
        screen.rows(0, screen.size().1.into()).map(|row| row.trim_end().to_owned() + "\n").collect()
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.master.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
        self
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> &mut Self {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !self.contents().contains(text) {
            let has_ended = !self.read(100) && self.child.0.try_wait().unwrap().is_some();
            assert!(Instant::now() < deadline && !has_ended, "no {text:?} on:\n{}", self.contents());
        }
        self
    }

    /// The screen once every key so far has been dealt with: a prompt is opened behind them, and closed.
    pub fn settled(&mut self) -> String {
        self.press("/").wait_for("Filter:").press("\r").wait_for("q quit");
        while self.read(100) {}
        self.contents()
    }

    /// As when an ssh connection drops.
    pub fn hang_up(&mut self) {
        self.master = None;
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        wait_for("the program to exit", || {
            let status = self.child.0.try_wait().unwrap();
            while self.master.is_some() && self.read(0) {}
            status
        })
    }
}
