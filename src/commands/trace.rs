//! One window of call tracing on one backend.

use std::io::Write;

use anyhow::Result;
use procfs::process::Process;

use super::{Interrupts, block_on, print, to_stdout};
use crate::{
    commands::cli::{Trace, TraceFormat},
    domain::{
        records::Level,
        sql::{Disclosure, Literals},
        units::span,
    },
    observe::{calls::Window, inspect::Attachment, kernel::privileges, target::Target},
    view::{
        export::{self, Stacks, Weight},
        present,
    },
};

pub fn run(arguments: &Trace) -> Result<()> {
    privileges::require()?;
    let (pid, trace_options) = (arguments.backend, arguments.trace_options());
    let postmaster = Target::Pid(pid).find_running()?;
    let (backend, postmaster_pid) = (Process::new(pid as i32)?, postmaster.pid);
    let inspector =
        Attachment::new(postmaster, Disclosure { literals: Literals::Mask, tag_keys: Vec::new() })?.inspector;

    let trace = block_on(async {
        let mut interrupts = Interrupts::catch()?;
        let mut window = Window::open(trace_options, inspector, postmaster_pid, &[pid])?;
        log::info!("tracing backend {pid} for up to {}", span(trace_options.duration.unwrap_or_default()));
        let reason = loop {
            tokio::select! {
                biased;
                () = interrupts.next() => break "it was stopped",
                () = tokio::task::yield_now() => {}
            }
            match window.wait() {
                Some(reason) => break reason,
                None if !backend.is_alive() => break "the backend exited",
                None => {}
            }
        };
        window.close(reason)
    })?;

    match arguments.format {
        TraceFormat::Text => print(&present::trace::document(&trace)),
        TraceFormat::Json => {
            to_stdout(|out| Ok(serde_json::to_writer_pretty(&mut *out, &trace).map(|()| writeln!(out))??))
        }
        TraceFormat::Folded => {
            let mut stacks = Stacks::new();
            let weight = if trace.level == Level::Leaks { Weight::Outstanding } else { Weight::Allocated };
            export::add_trace(&mut stacks, &trace, weight);
            to_stdout(|out| export::write_folded(&stacks, out))
        }
    }
}
