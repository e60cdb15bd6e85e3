//! Looks at another process without disturbing it: its mappings, pages, memory and binaries.

mod binary;
mod files;
mod maps;
mod memory;
mod pages;
mod remote;
mod running;
mod symbols;

use std::path::PathBuf;

use procfs::process::{Process, Stat, Status};

#[cfg(test)]
pub use self::memory::fake;
pub use self::{
    binary::{Binary, ByteBudget, Image, Section},
    files::{FileId, Handle, read_proc},
    maps::{Mapping, Maps},
    memory::{Fault, Fields, Memory, retry},
    pages::{PAGE_SIZE, PrivatePages, Weight},
    remote::{LONGEST_CONSTANT, Remote},
    running::CpuProgress,
    symbols::{Symbol, SymbolTable},
};
use crate::domain::records::Pid;

pub fn read_stat(pid: Pid) -> Option<Stat> {
    Process::new(pid as i32).and_then(|process| process.stat()).ok()
}

pub fn read_status(pid: Pid) -> Option<Status> {
    Process::new(pid as i32).and_then(|process| process.status()).ok()
}

pub fn proc_path(pid: Pid, entry: &str) -> PathBuf {
    format!("/proc/{pid}/{entry}").into()
}
