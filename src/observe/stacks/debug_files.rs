//! Finds what stripping has taken out of a binary.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use itertools::Itertools;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::{
    domain::{records::Pid, units::MB},
    observe::process::{Binary, ByteBudget, Handle, proc_path},
};

const LARGEST_MINI_FILE: u64 = 32 * MB;
/// What `xz -9` takes, and a little.
const MOST_DICTIONARY_KB: u32 = 66 << 10;

fn path_by_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    Some(format!("/usr/lib/debug/.build-id/{first:02x}/{:02x}.debug", rest.iter().format("")).into())
}

/// Debug files are in the cluster's own file system, or in ours.
fn open(path: &Path, pid: Pid, budget: &ByteBudget) -> Option<Arc<Binary>> {
    [pid, std::process::id()]
        .into_iter()
        .find_map(|pid| Binary::open(&Handle::in_root_of(pid, path).ok()?, budget).ok())
}

/// The file that a debug package has for it.
pub(super) fn separate(binary: &Binary, pid: Pid) -> Option<Arc<Binary>> {
    open(&path_by_id(&binary.build_id()?)?, pid, binary.budget())
}

/// The binary itself or its debug file, whichever has lines.
pub(super) fn with_lines(binary: &Arc<Binary>, pid: Pid) -> Option<Arc<Binary>> {
    let has_lines = |file: &Arc<Binary>| file.section(".debug_line").is_some();
    Some(binary.clone()).filter(has_lines).or_else(|| separate(binary, pid).filter(has_lines))
}

/// The file into which dwz has moved what the debug files of one package have in common.
pub(super) fn common(debug_file: &Arc<Binary>, pid: Pid) -> Option<Arc<Binary>> {
    let link = debug_file.section(".gnu_debugaltlink")?;
    let (path, id) = link.split_at(memchr::memchr(0, &link)?);
    let id = &id[1..];
    let mut files = [path_by_id(id)?, OsStr::from_bytes(path).into()]
        .into_iter()
        .filter_map(|path| open(&path, pid, debug_file.budget()));
    files.find(|file| file.build_id().as_deref() == Some(id))
}

/// MiniDebugInfo, as Fedora and RHEL have it: the names of the static functions, in a compressed file within the binary.
pub(super) fn mini(binary: &Arc<Binary>) -> Option<Arc<Binary>> {
    let packed = binary.section(".gnu_debugdata")?;
    let mut file = File::from(memfd_create("symbols", MFdFlags::MFD_CLOEXEC).ok()?);
    io::copy(
        &mut lzma_rust2::XzReader::new_mem_limit(&packed[..], false, MOST_DICTIONARY_KB)
            .take(LARGEST_MINI_FILE),
        &mut file,
    )
    .ok()?;
    Binary::of_file(file, binary.budget()).ok()
}

/// What would have the debug file of the server at this path.
fn package_of(server: &Path) -> Option<String> {
    let is_major = |text: &&str| text.parse::<u32>().is_ok();
    match server.iter().filter_map(OsStr::to_str).collect_vec()[..] {
        ["/", "usr", "lib", "postgresql", major, "bin", _] if is_major(&major) => {
            Some(format!("postgresql-{major}-dbgsym"))
        }
        ["/", "usr", home, "bin", _] => {
            Some(format!("postgresql{}-server-debuginfo", home.strip_prefix("pgsql-").filter(is_major)?))
        }
        ["/", "usr", "bin", _] => Some("postgresql-server-debuginfo".to_owned()),
        _ => None,
    }
}

/// Says what the server's stacks will show, or how to get more.
pub fn check(postmaster: Pid) -> Result<&'static str> {
    let binary = Binary::open(&Handle::in_proc(postmaster, "exe")?, &ByteBudget::new(64 * MB))?;
    let has_lines = with_lines(&binary, postmaster).is_some();
    let has_names = binary.section(".symtab").or(binary.section(".gnu_debugdata")).is_some();
    let lacking = if has_names {
        "files and lines"
    } else {
        "the names behind frames such as postgres+0x47c300, and lines"
    };
    has_lines.then_some("stacks have names, files and lines").with_context(|| {
        let package = proc_path(postmaster, "exe").read_link().ok().and_then(|path| package_of(&path));
        let file = binary
            .build_id()
            .and_then(|id| path_by_id(&id))
            .map(|path| format!("its debug file as {}", path.display()));
        match package.or(file) {
            Some(source) => format!("install {source} for {lacking}"),
            None => format!("build the server with -g for {lacking}"),
        }
    })
}

#[test]
fn each_distributions_server_has_its_package() {
    let servers = [
        "/usr/lib/postgresql/17/bin/postgres",
        "/usr/pgsql-16/bin/postgres",
        "/usr/bin/postgres",
        "/usr/local/bin/postgres",
    ];
    assert_eq!(
        servers.map(|server| package_of(server.as_ref()).unwrap_or_default()),
        ["postgresql-17-dbgsym", "postgresql16-server-debuginfo", "postgresql-server-debuginfo", ""]
    );
}
