//! Looks at another process without disturbing it: its mappings, pages, memory and binaries.

mod binary;
mod maps;
mod memory;
mod pages;
mod remote;
mod running;

use std::path::PathBuf;

use procfs::process::{Process, Stat};

#[cfg(test)]
pub use self::memory::fake;
pub use self::{
    binary::{Binary, Image, Section},
    maps::{Mapping, Maps},
    memory::{Fault, Fields, Memory, retry},
    pages::{Census, PAGE_SIZE, Weight},
    remote::Remote,
    running::Progress,
};
use crate::recording::Pid;

pub fn read_stat(pid: Pid) -> Option<Stat> {
    Process::new(pid as i32).and_then(|process| process.stat()).ok()
}

pub fn proc_path(pid: Pid, entry: &str) -> PathBuf {
    format!("/proc/{pid}/{entry}").into()
}
