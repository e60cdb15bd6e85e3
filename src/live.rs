//! Joins a collector to the model, and to wherever its ticks are kept.

use std::{
    env,
    fs::File,
    io::{IsTerminal, Stdout, Write, stdout},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    archive::Archive,
    collect::{Command, Feed, Options},
    model::{Model, State},
    recording::{Cause, Happening, Spool, Tick, Writer, create_private, is_compressed},
    text::counted,
    units::Time,
};

/// In a crash loop, the last minutes are saved no more often than this.
const BETWEEN_SAVES: Duration = Duration::from_secs(300);

pub enum Output {
    File(PathBuf, Writer<File>),
    Directory(Archive),
    Pipe(Writer<Stdout>),
}

impl Output {
    pub fn file(path: &Path) -> Result<Self> {
        Ok(Self::File(path.to_owned(), Writer::new(create_private(path)?, is_compressed(path))))
    }

    pub fn standard_output() -> Result<Self> {
        ensure!(!stdout().is_terminal(), "-o - is for a pipe: give a file's name, or redirect the output");
        Ok(Self::Pipe(Writer::new(stdout(), false)))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::File(path, _) => path,
            Self::Directory(archive) => archive.path(),
            Self::Pipe(_) => Path::new("standard output"),
        }
    }

    fn write(&mut self, tick: &Tick, before: &State) -> Result<()> {
        match self {
            Self::File(_, writer) => Ok(writer.write(tick, before)?),
            Self::Directory(archive) => archive.write(tick, before),
            Self::Pipe(writer) => Ok(writer.write(tick, before)?),
        }
    }

    fn close(&mut self) -> Result<()> {
        match self {
            Self::File(_, writer) => Ok(writer.end_segment().and_then(|()| writer.output().sync_all())?),
            Self::Directory(archive) => archive.close(),
            Self::Pipe(_) => Ok(()),
        }
    }
}

pub struct Live {
    pub model: Model,
    feed: Feed,
    output: Option<Output>,
    /// How many ticks could not be written, and whether the last was one of them.
    unwritten: (u64, bool),
    spool: Option<Spool>,
    saved: Option<Time>,
    /// What has been saved, to be said again once the screen is gone.
    saves: Vec<String>,
    notices: Vec<String>,
}

impl Live {
    /// Returns with the first tick, so the probes are attached by then.
    pub async fn start(
        options: Options,
        output: Option<Output>,
        keeps_last_minutes: bool,
    ) -> Result<(Self, Tick)> {
        let mut live = Self {
            model: Model::default(),
            feed: Feed::start(options),
            output,
            unwritten: (0, false),
            spool: keeps_last_minutes.then(Spool::new),
            saved: None,
            saves: Vec::new(),
            notices: Vec::new(),
        };
        let first = live.advance().await;
        if let (Err(_), Some(Output::File(path, _))) = (&first, &live.output) {
            // It was made a moment ago, and is empty.
            let _ = std::fs::remove_file(path);
        }
        Ok((live, first?))
    }

    pub fn send(&self, command: Command) {
        self.feed.send(command);
    }

    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    /// Waits for the next tick and takes it in. It can be cancelled without losing one.
    pub async fn advance(&mut self) -> Result<Tick> {
        let tick = self.feed.next().await?.context("the collector has stopped")?;
        self.take(&tick)?;
        Ok(tick)
    }

    fn take(&mut self, tick: &Tick) -> Result<()> {
        if let Some(output) = &mut self.output {
            let written = output.write(tick, &self.model.state);
            let (count, was_failing) = self.unwritten;
            self.unwritten = (count + u64::from(written.is_err()), written.is_err());
            match written {
                // A disk may have room again later, but a reader does not come back.
                Err(error) if matches!(output, Output::Pipe(_)) => return Err(error),
                Err(error) if !was_failing => self.notices.push(format!(
                    "Cannot write to {}: {error:#}. Tracing goes on.",
                    output.path().display()
                )),
                Ok(()) if was_failing => {
                    self.notices.push(format!("Writing to {} again.", output.path().display()))
                }
                _ => {}
            }
        }
        self.spool.iter_mut().try_for_each(|spool| spool.write(tick, &self.model.state))?;
        self.model.apply(tick);

        let is_oom_kill = tick
            .events
            .iter()
            .any(|event| matches!(&event.what, Happening::Death(death) if death.cause == Cause::OomKill));
        let is_kept = self.output.is_some() && !self.unwritten.1;
        if is_oom_kill
            && !is_kept
            && self.spool.is_some()
            && self.saved.is_none_or(|saved| tick.at.since(saved) > BETWEEN_SAVES)
        {
            self.saved = Some(tick.at);
            let notice = self.save("pgmemtrace-oom");
            self.notices.push(notice);
        }
        Ok(())
    }

    pub fn last_minutes(&mut self) -> Vec<u8> {
        self.spool.as_mut().map(Spool::bytes).unwrap_or_default()
    }

    fn save_in(&mut self, directory: &Path, name: &str) -> Result<PathBuf> {
        let path =
            std::path::absolute(directory.join(format!("{name}-{}.jsonl.zst", Time::now().compact())))?;
        let now = self.model.state.at;
        self.spool.iter_mut().try_for_each(|spool| spool.end_segment(now))?;
        let mut file = create_private(&path)?;
        file.write_all(&self.last_minutes())
            .and_then(|()| file.sync_all())
            .inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        Ok(path)
    }

    /// Saves the last minutes in the working directory, or else the temporary one. Says how it went.
    pub fn save(&mut self, name: &str) -> String {
        match self.save_in(Path::new("."), name).or_else(|_| self.save_in(&env::temp_dir(), name)) {
            Ok(path) => {
                self.saves.push(format!("Saved {}", path.display()));
                self.saves[self.saves.len() - 1].clone()
            }
            Err(error) => format!("The last minutes could not be saved: {error:#}"),
        }
    }

    /// Takes a last tick and closes the recording. Returns what has been saved.
    pub async fn finish(mut self) -> Result<Vec<String>> {
        self.feed.stop();
        while let Some(tick) = self.feed.next().await? {
            self.take(&tick)?;
        }
        if let Some(output) = &mut self.output {
            let (closed, path) = (output.close(), output.path().display());
            if self.unwritten.0 > 0 {
                bail!(
                    "{} could not be written to {path}: make room there; the rest of it opens",
                    counted(self.unwritten.0, "tick")
                );
            }
            closed.with_context(|| format!("cannot finish {path}"))?;
        }
        Ok(self.saves)
    }
}
