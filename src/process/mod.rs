//! Looks at another process without disturbing it: its mappings, pages, memory and binaries.

mod binary;
mod maps;
mod memory;
mod pages;
mod remote;
mod running;

use std::path::PathBuf;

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

pub fn proc_path(pid: Pid, entry: &str) -> PathBuf {
    format!("/proc/{pid}/{entry}").into()
}
