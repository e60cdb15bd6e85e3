//! A directory of recordings that keeps itself within an age and a size.

mod thinning;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::{
    model::State,
    recording::{Recording, Tick, Writer, create_private, create_private_directory},
    units::Time,
};

const PREFIX: &str = "recording-";
const WHOLE: &str = ".jsonl.zst";
const THINNED: &str = ".thin.jsonl.zst";
const UNFINISHED: &str = ".thin.tmp";
const LONGEST_FILE: Duration = Duration::from_secs(3600);
/// A file takes at most this fraction of the size, and of the age.
const PARTS: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

pub struct Archive {
    directory: PathBuf,
    retention: Retention,
    /// Locked for as long as this recorder runs.
    _lock: File,
    current: Option<(Time, Writer<File>)>,
    tidying: Option<JoinHandle<Result<()>>>,
}

struct Entry {
    path: PathBuf,
    started: Time,
    suffix: &'static str,
    bytes: u64,
    modified: Time,
}

/// Only what an archive itself names so, oldest first.
/// A recording that someone has copied in or renamed is not.
fn own_files(directory: &Path) -> Result<Vec<Entry>> {
    let entries = fs::read_dir(directory)?.flatten().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let (stamp, suffix) = [THINNED, UNFINISHED, WHOLE]
            .iter()
            .find_map(|suffix| Some((name.strip_suffix(suffix)?, *suffix)))?;
        let started = Time::from_compact(stamp.strip_prefix(PREFIX)?)?;
        let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_ours = metadata.len() == 0 || suffix == UNFINISHED || Recording::open(&entry.path()).is_ok();
        is_ours.then_some(Entry {
            path: entry.path(),
            started,
            suffix,
            bytes: metadata.len(),
            modified: metadata.modified().ok()?.try_into().ok()?,
        })
    });
    Ok(entries.sorted_by_key(|entry| entry.started).collect())
}

fn path_in(directory: &Path, started: Time, suffix: &str) -> PathBuf {
    directory.join(format!("{PREFIX}{}{suffix}", started.compact()))
}

/// The whole file goes only once the thinned one is safely in its place.
fn thin(directory: &Path, entry: &mut Entry) -> Result<()> {
    let (unfinished, thinned) =
        (path_in(directory, entry.started, UNFINISHED), path_in(directory, entry.started, THINNED));
    let write = || -> Result<u64> {
        let mut writer = Writer::new(create_private(&unfinished)?, true);
        thinning::thin(&Recording::open(&entry.path)?, &mut writer)?;
        let file = writer.output();
        file.set_modified(entry.modified.into())?;
        file.sync_all()?;
        Ok(file.metadata()?.len())
    };
    let bytes = write().inspect_err(|_| drop(fs::remove_file(&unfinished)))?;
    fs::rename(&unfinished, &thinned)?;
    fs::remove_file(std::mem::replace(&mut entry.path, thinned))?;
    entry.bytes = bytes;
    Ok(())
}

/// Makes room for the file that starts at `current`: by thinning the oldest first, and only then by deleting.
fn tidy(directory: &Path, retention: Retention, current: Time) -> Result<()> {
    let earlier = own_files(directory)?.into_iter().filter(|entry| entry.started < current);
    let (expired, mut kept): (Vec<Entry>, Vec<Entry>) = earlier.partition(|entry| {
        entry.suffix == UNFINISHED || entry.bytes == 0 || current.since(entry.modified) > retention.age
    });
    expired.iter().try_for_each(|entry| fs::remove_file(&entry.path))?;

    let room = retention.bytes - retention.bytes / u64::from(PARTS);
    let mut total: u64 = kept.iter().map(|entry| entry.bytes).sum();
    for entry in kept.iter_mut().filter(|entry| entry.suffix == WHOLE) {
        if total > room {
            total -= entry.bytes;
            // Where even that finds no room, deleting makes some.
            let _ = thin(directory, entry);
            total += entry.bytes;
        }
    }
    for entry in &kept {
        if total > room {
            fs::remove_file(&entry.path)?;
            total -= entry.bytes;
        }
    }
    Ok(())
}

impl Archive {
    pub fn open(directory: &Path, retention: Retention) -> Result<Self> {
        create_private_directory(directory)?;
        let lock = File::open(directory).with_context(|| format!("cannot open {}", directory.display()))?;
        ensure!(
            lock.try_lock().is_ok(),
            "another pgmemtrace is recording into {}: choose another directory",
            directory.display()
        );
        Ok(Self { directory: directory.to_owned(), retention, _lock: lock, current: None, tidying: None })
    }

    pub fn path(&self) -> &Path {
        &self.directory
    }

    pub fn write(&mut self, tick: &Tick, before: &State) -> Result<()> {
        let Retention { age, bytes } = self.retention;
        let is_full = |(started, writer): &mut (Time, Writer<File>)| {
            tick.at.since(*started) >= LONGEST_FILE.min(age / PARTS)
                || writer.output().metadata().is_ok_and(|file| file.len() >= bytes / u64::from(PARTS))
        };
        let closed = self.current.take_if(is_full).map(|(_, mut writer)| writer.end_segment());
        let writer = match &mut self.current {
            Some((_, writer)) => writer,
            None => {
                if self.tidying.as_ref().is_none_or(JoinHandle::is_finished) {
                    let (directory, retention, now) = (self.directory.clone(), self.retention, tick.at);
                    self.tidying = Some(thread::spawn(move || tidy(&directory, retention, now)));
                }
                let file = create_private(&path_in(&self.directory, tick.at, WHOLE))?;
                &mut self.current.insert((tick.at, Writer::new(file, true))).1
            }
        };
        writer.write(tick, before)?;
        Ok(closed.unwrap_or(Ok(()))?)
    }

    pub fn close(&mut self) -> Result<()> {
        self.current.take().into_iter().try_for_each(|(_, mut writer)| writer.end_segment())?;
        self.tidying
            .take()
            .into_iter()
            .try_for_each(|tidying| tidying.join().expect("tidying does not panic"))
    }
}
