//! Opens a recording, or a directory of them, and reads it from any time on.

use std::{
    fs::{self, File},
    io::{self, BufRead, Read},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::de::IgnoredAny;

use super::{
    Cursor, Entry, Header,
    lines::{Store, ZSTD_MAGIC},
    reformatted,
};
use crate::domain::{
    records::ClockSteps,
    units::{MB, Time},
};

/// How far into a file its first intact segment is looked for.
const HEAD_BYTES: u64 = 64 * MB;
/// Finding each period takes a search of the file. Beyond this many, the rest is read as if its times were in
/// order.
const MOST_PERIODS: usize = 1000;

/// One file, or the part of one between two steps of the clock.
#[derive(Clone)]
pub(super) struct Part {
    pub name: String,
    pub store: Store,
    pub compressed: bool,
    /// Where its first intact segment is.
    pub offset: u64,
    pub follows_damage: bool,
    header: Header,
}

fn why_not_a_recording(store: &Store) -> Result<&'static str> {
    let mut head = Vec::new();
    store.from(0).take(256).read_to_end(&mut head)?;
    Ok(match head[..] {
        [] => "is empty",
        [0x1f, 0x8b, ..] | [0xfd, b'7', ..] | [b'P', b'K', 3, 4, ..] | [b'B', b'Z', b'h', ..] => {
            "is compressed with something other than zstd: unpack it first"
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            "has been converted to UTF-16: convert it back with `iconv -f UTF-16 -t UTF-8`"
        }
        _ if head.starts_with(&ZSTD_MAGIC) => {
            "is not a pgmemtrace recording, or is cut off before its first tick"
        }
        _ => "is not a pgmemtrace recording: make one with `pgmemtrace record -o FILE`",
    })
}

impl Part {
    fn new(name: String, store: Store) -> Result<Self> {
        let search = |store: &Store, ends: [u64; 2]| -> Result<Option<Self>> {
            // zstd stores what it cannot shrink as it is, so a frame goes before any text within it.
            for (compressed, end) in [true, false].into_iter().zip(ends) {
                if let Some((offset, header)) = store.find_segment(compressed, 0..end)? {
                    let (name, store) = (name.clone(), store.clone());
                    return Ok(Some(Self {
                        name,
                        store,
                        compressed,
                        offset,
                        follows_damage: offset > 64,
                        header,
                    }));
                }
            }
            Ok(None)
        };
        if let Some(part) = search(&store, [1, 4])? {
            return Ok(part);
        }
        let is_compressed = store.from(0).fill_buf()?.starts_with(&ZSTD_MAGIC);
        let restored =
            reformatted::restore(&store, is_compressed).with_context(|| format!("cannot read {name}"))?;
        if let Some(part) = search(restored.as_ref().unwrap_or(&store), [HEAD_BYTES; 2])? {
            return Ok(part);
        }
        bail!("{name} {}", why_not_a_recording(&store)?)
    }

    fn open(path: &Path) -> Result<Self> {
        let stdin = path == Path::new("-");
        let name = if stdin { "standard input".to_owned() } else { path.display().to_string() };
        let seekable = || -> io::Result<File> {
            let mut stream: Box<dyn Read> = match stdin {
                true => Box::new(io::stdin()),
                false if fs::metadata(path)?.is_file() => return File::open(path),
                false => Box::new(File::open(path)?),
            };
            let mut copy = tempfile::tempfile()?;
            // An endless stream of something else is refused by its head.
            io::copy(&mut (&mut stream).take(HEAD_BYTES), &mut copy)?;
            if Self::new(String::new(), Store::File(Arc::new(copy.try_clone()?))).is_ok() {
                io::copy(&mut stream, &mut copy)?;
            }
            Ok(copy)
        };
        let file = seekable().with_context(|| format!("cannot read {name}"))?;
        Self::new(name, Store::File(Arc::new(file)))
    }

    /// The last segment that `is_early` holds for, or else the first. Once it fails, it has to keep failing.
    fn last_segment(&self, is_early: impl Fn(&Header) -> bool) -> io::Result<(u64, Header)> {
        let mut found = (self.offset, self.header);
        let mut unsearched = self.offset + 1..self.store.len();
        while !unsearched.is_empty() {
            let middle = unsearched.start.midpoint(unsearched.end);
            match self.store.find_segment(self.compressed, middle..unsearched.end)? {
                Some((offset, header)) if is_early(&header) => {
                    found = (offset, header);
                    unsearched.start = offset + 1;
                }
                _ => unsearched.end = middle,
            }
        }
        Ok(found)
    }

    fn split_at_clock_steps(mut self) -> io::Result<Vec<Self>> {
        let (whole, mut parts) = (Arc::new(self.store.clone()), Vec::new());
        while parts.len() < MOST_PERIODS {
            let (last, _) = self.last_segment(|header| header.clock_steps == self.header.clock_steps)?;
            let Some((offset, header)) = whole.find_segment(self.compressed, last + 1..u64::MAX)? else {
                break;
            };
            parts.push(Self { store: Store::Head(whole.clone(), offset), ..self.clone() });
            (self.offset, self.header, self.follows_damage) = (offset, header, false);
        }
        parts.push(self);
        Ok(parts)
    }

    fn clock_steps(&self) -> ClockSteps {
        self.header.clock_steps
    }
}

#[derive(Clone)]
pub struct Recording {
    /// In the order that they were recorded, and never empty.
    parts: Vec<Part>,
}

/// A part of a recording in which the clock was not set, so that its times are in order.
#[derive(Clone)]
pub struct ClockPeriod {
    pub recording: Recording,
    /// The times from its first tick to its last.
    pub range: RangeInclusive<Time>,
}

impl ClockPeriod {
    /// The range from the earliest time in any of the periods to the latest.
    pub fn span(periods: &[Self]) -> RangeInclusive<Time> {
        let (starts, ends) = (
            periods.iter().map(|period| *period.range.start()),
            periods.iter().map(|period| *period.range.end()),
        );
        starts.min().unwrap_or(Time::MIN)..=ends.max().unwrap_or(Time::MAX)
    }
}

/// A directory's own directories, and those of its files that may be recordings.
fn list(directory: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
    let (directories, mut files): (Vec<PathBuf>, Vec<PathBuf>) =
        entries.flatten().map(|entry| entry.path()).sorted().partition(|path| path.is_dir());
    files.retain(|file| file.is_file() && !file.to_string_lossy().ends_with(".tmp"));
    Ok((directories, files))
}

impl Recording {
    /// The directory of each cluster under `path`. There are none if `path` is one recording itself.
    pub fn clusters_in(path: &Path) -> Result<Vec<PathBuf>> {
        let has_recording =
            |directory: &Path| anyhow::Ok(list(directory)?.1.iter().any(|file| Self::is_one(file)));
        if !path.is_dir() || has_recording(path)? {
            return Ok(Vec::new());
        }
        let (mut directories, _) = list(path)?;
        // One that cannot be read stays, so that opening it says why.
        directories.retain(|directory| has_recording(directory).unwrap_or(true));
        Ok(directories)
    }

    /// Opens a file or a directory. `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self { parts: Part::open(path)?.split_at_clock_steps()? });
        }
        let (directories, files) = list(path)?;
        // An archive starts a new file at each step of the clock, so none of these needs splitting.
        let mut parts = Vec::new();
        for file in &files {
            match Part::open(file) {
                Ok(part) => parts.push(part),
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(_) => {}
            }
        }
        parts.sort_by_key(|part| part.clock_steps().undo(part.header.at));
        parts.dedup_by_key(|part| (part.header.at, part.clock_steps()));
        match &directories[..] {
            _ if !parts.is_empty() => Ok(Self { parts }),
            [] => bail!("{} holds no recording: make one with `pgmemtrace record --dir DIR`", path.display()),
            [only] => Self::open(only),
            several => {
                let names = several.iter().map(|directory| directory.display()).join(", ");
                bail!(
                    "{} holds no recording of its own: choose one with --pod, or name one of {names}",
                    path.display()
                )
            }
        }
    }

    pub fn is_one(file: &Path) -> bool {
        Part::open(file).is_ok()
    }

    pub fn in_memory(bytes: Vec<u8>) -> Result<Self> {
        let part = Part::new("the recording".to_owned(), Store::Memory(Arc::new(bytes)))?;
        Ok(Self { parts: part.split_at_clock_steps()? })
    }

    /// The periods between steps of the clock, in the order that they were recorded. There is at least one.
    pub fn periods(&self) -> Result<Vec<ClockPeriod>> {
        let mut periods = Vec::new();
        for parts in self.parts.chunk_by(|one, next| one.clock_steps() == next.clock_steps()) {
            let recording = Self { parts: parts.to_vec() };
            periods.extend(recording.range()?.map(|range| ClockPeriod { recording, range }));
        }
        ensure!(
            !periods.is_empty(),
            "{} holds no intact tick: it is cut short or damaged",
            self.parts[0].name
        );
        Ok(periods)
    }

    /// The times from its first tick to its last.
    fn range(&self) -> Result<Option<RangeInclusive<Time>>> {
        let start = self.parts[0].header.at;
        let mut before = Time::MAX;
        loop {
            let mut cursor = self.at(before)?;
            let segment = cursor.start;
            let mut last = None;
            while let Some(entry) = cursor.next::<IgnoredAny>()? {
                if let Entry::Tick(tick) = entry {
                    last = Some(tick.at);
                }
            }
            match last {
                Some(end) => return Ok(Some(start..=end)),
                None if segment <= start || segment > before => return Ok(None),
                None => before = segment - std::time::Duration::from_nanos(1),
            }
        }
    }

    /// Reads from the start of the segment that holds `time`. Only within a period is that well defined.
    pub fn at(&self, time: Time) -> Result<Cursor> {
        let index = self.parts.partition_point(|part| part.header.at <= time).saturating_sub(1);
        let part = &self.parts[index];
        let segment = part.last_segment(|header| header.at <= time);
        let (offset, header) = segment.with_context(|| format!("cannot read {}", part.name))?;
        Ok(Cursor::new(&self.parts[index..], offset, header.at))
    }
}
