//! Reads files, lines and inlined functions from DWARF.
//!
//! The target controls that data, and it can be gigabytes. So a child process reads it, within limits of its own.

use std::{
    borrow::Cow,
    fs::{self, File},
    io::{Write, stdin, stdout},
    path::Path,
    process::{Command, Stdio},
};

use addr2line::gimli::{self, DwarfSections, EndianSlice, LittleEndian};
use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, setrlimit};
use object::{Object, ObjectSection, ReadCache, read::elf::ElfFile64};
use serde::{Deserialize, Serialize};

use crate::{
    domain::{
        text::{Text, clip},
        units::MB,
    },
    observe::process::Binary,
};

/// The hidden subcommand that runs `child`.
pub const COMMAND: &str = "source-lines";
const MOST_BYTES: u64 = 1024 * MB;
const MOST_SECONDS: u64 = 20;
const MOST_INLINED: usize = 16;
const LONGEST_NAME: usize = 200;

#[derive(Serialize, Deserialize)]
pub(super) struct Line {
    pub(super) function: Option<Text>,
    /// Such as `file.c:42`.
    pub(super) place: Option<Text>,
}

fn sections(path: &Path) -> Result<DwarfSections<Vec<u8>>> {
    let file = ReadCache::new(File::open(path)?);
    let elf = ElfFile64::<object::LittleEndian, _>::parse(&file)?;
    Ok(DwarfSections::load(|id| {
        elf.section_by_name(id.name())
            .map_or(Ok(Vec::new()), |section| section.uncompressed_data().map(Cow::into_owned))
    })?)
}

/// Takes addresses, and gives the lines of each, innermost first. Both are JSON.
pub fn child(file: &Path, common: Option<&Path>) -> Result<()> {
    for (resource, most) in
        [(Resource::RLIMIT_AS, MOST_BYTES), (Resource::RLIMIT_CPU, MOST_SECONDS), (Resource::RLIMIT_CORE, 0)]
    {
        setrlimit(resource, most, most)?;
    }
    // If memory runs out, this process is the one to lose.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    let addresses: Vec<u64> = serde_json::from_reader(stdin().lock())?;
    let (own, common) = (sections(file)?, common.map(sections).transpose()?);
    let dwarf = own.borrow_with_sup(common.as_ref(), |bytes| EndianSlice::new(bytes, LittleEndian));
    let context = addr2line::Context::from_dwarf(dwarf)?;
    let lines_at = |address: &u64| -> gimli::Result<Vec<Line>> {
        let (mut frames, mut lines) = (context.find_frames(*address).skip_all_loads()?, Vec::new());
        while let Some(frame) = frames.next()?.filter(|_| lines.len() < MOST_INLINED) {
            let function = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            let place = frame.location.and_then(|at| Some((at.file?.rsplit('/').next()?, at.line?)));
            lines.push(Line {
                function: function.map(|name| clip(&super::symbols::plain_name(&name), LONGEST_NAME).into()),
                place: place.map(|(file, line)| format!("{}:{line}", clip(file, LONGEST_NAME)).into()),
            });
        }
        Ok(lines)
    };
    let lines = Vec::from_iter(addresses.iter().map(|address| lines_at(address).unwrap_or_default()));
    Ok(stdout().write_all(&serde_json::to_vec(&lines)?)?)
}

/// The lines of each of `addresses`. `common` is the file that dwz made for `file`.
pub(super) fn look_up(file: &Binary, common: Option<&Binary>, addresses: &[u64]) -> Result<Vec<Vec<Line>>> {
    let mut command = Command::new("/proc/self/exe");
    command.arg(COMMAND).arg(file.path()).args(common.map(Binary::path));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let sent = child.stdin.take().expect("it is piped").write_all(&serde_json::to_vec(addresses)?);
    let output = child.wait_with_output()?;
    ensure!(sent.is_ok() && output.status.success(), "its reader ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
