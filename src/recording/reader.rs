//! Opens a recording, or a directory of them, and reads it from any time on.

use std::{
    fs::{self, File},
    io::{self, Read},
    ops::{Range, RangeInclusive},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{
    FORMAT_VERSION, Header, Tick,
    lines::{Lines, Store, ZSTD_MAGIC, parse_header},
};
use crate::units::{MB, Time};

/// How far into a file its first intact segment is looked for.
const HEAD_BYTES: u64 = 64 * MB;

/// One file.
#[derive(Clone)]
struct Part {
    name: String,
    store: Store,
    compressed: bool,
    /// Where its first intact segment is.
    offset: u64,
    start: Time,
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
        _ if memchr::memmem::find(&head, br#""pgmemtrace":"#).is_some() => {
            "has been reformatted by another program: use the file as it was recorded"
        }
        _ => "is not a pgmemtrace recording: make one with `pgmemtrace record -o FILE`",
    })
}

fn check_version(header: &Header) -> Result<()> {
    ensure!(
        header.version <= FORMAT_VERSION,
        "it has format version {}, and this pgmemtrace reads up to {FORMAT_VERSION}: upgrade pgmemtrace",
        header.version
    );
    Ok(())
}

impl Part {
    fn new(name: String, store: Store) -> Result<Self> {
        // zstd stores what it cannot shrink as it is, so a frame goes before any text within it.
        for (compressed, end) in [(true, 1), (false, 4), (true, HEAD_BYTES), (false, HEAD_BYTES)] {
            if let Some((offset, header)) = store.find_segment(compressed, 0..end)? {
                return Ok(Self { name, store, compressed, offset, start: header.at });
            }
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

    /// The offset and time of the last segment that starts at or before `time`, or else the first.
    fn segment_at(&self, time: Time) -> io::Result<(u64, Time)> {
        let mut found = (self.offset, self.start);
        let mut unsearched = self.offset + 1..self.store.len();
        while !unsearched.is_empty() {
            let middle = unsearched.start.midpoint(unsearched.end);
            match self.store.find_segment(self.compressed, middle..unsearched.end)? {
                Some((offset, header)) if header.at <= time => {
                    found = (offset, header.at);
                    unsearched.start = offset + 1;
                }
                _ => unsearched.end = middle,
            }
        }
        Ok(found)
    }
}

#[derive(Clone)]
pub struct Recording {
    /// In order of time, and never empty.
    parts: Vec<Part>,
}

impl Recording {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self { parts: vec![Part::open(path)?] });
        }
        let entries = fs::read_dir(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (directories, files): (Vec<PathBuf>, Vec<PathBuf>) =
            entries.flatten().map(|entry| entry.path()).sorted().partition(|path| path.is_dir());
        let mut parts = Vec::new();
        for file in files.iter().filter(|file| file.is_file() && !file.to_string_lossy().ends_with(".tmp")) {
            match Part::open(file) {
                Ok(part) => parts.push(part),
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(_) => {}
            }
        }
        parts.sort_by_key(|part| part.start);
        parts.dedup_by_key(|part| part.start);
        match &directories[..] {
            _ if !parts.is_empty() => Ok(Self { parts }),
            [] => bail!("{} holds no recording: make one with `pgmemtrace record --dir DIR`", path.display()),
            [only] => Self::open(only),
            several => {
                let names = several.iter().map(|directory| directory.display()).join(", ");
                bail!("{} holds no recording of its own: name one of {names}", path.display())
            }
        }
    }

    pub fn in_memory(bytes: Vec<u8>) -> Result<Self> {
        Ok(Self { parts: vec![Part::new("the recording".to_owned(), Store::Memory(Arc::new(bytes)))?] })
    }

    /// From its first tick to its last.
    pub fn range(&self) -> Result<RangeInclusive<Time>> {
        let start = self.parts[0].start;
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
                Some(end) => return Ok(start..=end),
                None if segment <= start || segment > before => {
                    bail!("{} holds no intact tick: it is cut short or damaged", self.parts[0].name)
                }
                None => before = segment - std::time::Duration::from_nanos(1),
            }
        }
    }

    /// Reads from the start of the segment that holds `time`.
    pub fn at(&self, time: Time) -> Result<Cursor> {
        let index = self.parts.partition_point(|part| part.start <= time).saturating_sub(1);
        let part = &self.parts[index];
        let (offset, start) = part.segment_at(time).with_context(|| format!("cannot read {}", part.name))?;
        Ok(Cursor {
            lines: Lines::new(&part.store, part.compressed, offset),
            parts: self.parts[index..].iter().rev().cloned().collect(),
            total_bytes: self.parts[index..].iter().map(|part| part.store.len()).sum(),
            line: Vec::new(),
            start,
            expects: Expects::Header,
            last_tick: start,
            gaps: Vec::from_iter((offset == part.offset && offset > 64).then_some(start)),
        })
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly every entry is a tick")]
pub enum Entry<S> {
    /// The whole state. It comes first, and again wherever the ticks do not follow on.
    State(Header, S),
    Tick(Tick),
}

#[derive(Clone, Copy)]
enum Expects {
    /// Nothing can be used until the next header.
    Header,
    State(Header),
    /// A state that the ticks so far already add up to.
    KnownState,
    Tick,
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    // Checking the whole line is faster than letting each of its strings be checked.
    serde_json::from_str(str::from_utf8(line).ok()?).ok()
}

pub struct Cursor {
    /// Those left to read, the current one last.
    parts: Vec<Part>,
    total_bytes: u64,
    lines: Lines,
    line: Vec<u8>,
    start: Time,
    expects: Expects,
    last_tick: Time,
    /// The times after which damage made ticks unreadable.
    pub gaps: Vec<Time>,
}

impl Cursor {
    /// The share that has been read, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let left =
            self.parts.iter().map(|part| part.store.len()).sum::<u64>().saturating_sub(self.lines.offset());
        1.0 - left as f64 / self.total_bytes.max(left).max(1) as f64
    }

    pub fn next<S: DeserializeOwned>(&mut self) -> Result<Option<Entry<S>>> {
        self.next_entry(b"").map_err(|error| self.blame(&error))
    }

    /// The first tick strictly within `times` that has events. Most others are not even parsed.
    pub fn next_event(mut self, times: Range<Time>) -> Result<Option<Time>> {
        loop {
            match self.next_entry::<IgnoredAny>(br#""events""#).map_err(|error| self.blame(&error))? {
                Some(Entry::Tick(tick)) if tick.at >= times.end => return Ok(None),
                Some(Entry::Tick(tick)) if tick.at > times.start && !tick.events.is_empty() => {
                    return Ok(Some(tick.at));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    fn blame(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("cannot read {}: {error}", self.parts.last().map_or("the recording", |part| &part.name))
    }

    fn next_line(&mut self) -> Result<bool> {
        while !self.lines.next(&mut self.line)? {
            let [.., next, _] = &self.parts[..] else { return Ok(false) };
            self.lines = Lines::new(&next.store, next.compressed, next.offset);
            self.parts.pop();
            self.expects = Expects::Header;
        }
        Ok(true)
    }

    fn next_entry<S: DeserializeOwned>(&mut self, containing: &[u8]) -> Result<Option<Entry<S>>> {
        while self.next_line()? {
            if self.line.trim_ascii().is_empty() {
                continue;
            }
            if let Some(header) = parse_header(&self.line) {
                check_version(&header)?;
                let follows_on = matches!(self.expects, Expects::Tick) && !header.first;
                self.expects = if follows_on { Expects::KnownState } else { Expects::State(header) };
                continue;
            }
            let parsed = match self.expects {
                Expects::Header => {
                    self.gaps.push(self.last_tick);
                    self.gaps.dedup();
                    continue;
                }
                Expects::KnownState if self.line.starts_with(b"{") => Some(None),
                Expects::State(header) => parse(&self.line).map(|state| Some(Entry::State(header, state))),
                Expects::Tick if memchr::memmem::find(&self.line, containing).is_none() => Some(None),
                Expects::Tick | Expects::KnownState => parse(&self.line).map(|tick: Tick| {
                    self.last_tick = tick.at;
                    Some(Entry::Tick(tick))
                }),
            };
            self.expects = if parsed.is_some() { Expects::Tick } else { Expects::Header };
            match parsed {
                Some(None) => {}
                Some(entry) => return Ok(entry),
                // A last line without its end is being written, or was when the recorder died.
                None if !self.line.ends_with(b"\n") => {}
                None => self.gaps.push(self.last_tick),
            }
        }
        Ok(None)
    }
}
