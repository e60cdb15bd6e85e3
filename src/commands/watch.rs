//! The live screen, or plain text for each tick.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::{Interrupts, PAGE_WIDTH, block_on, unless_blocked_and_interrupted};
use crate::{
    commands::live::{Live, Output},
    domain::{records::Tick, text::counted},
    explain::findings,
    observe::{collect::Options, kernel::privileges},
    store::outlet::{Outlet, READER_PATIENCE},
    view::{
        present::{self, Document, Tone},
        report,
        tui::{self, LiveSource},
    },
};

/// Once this much waits for the reader, only ticks with events are printed; and then not even those.
const BACKLOG_FOR_ALL: usize = 1 << 20;
const BACKLOG_FOR_EVENTS: usize = 16 << 20;

fn print(document: &Document, outlet: &Outlet) -> io::Result<()> {
    let mut text = Vec::new();
    document.write(&mut text, PAGE_WIDTH)?;
    outlet.send(text);
    outlet.check()
}

async fn print_ticks(
    live: &mut Live,
    mut tick: Tick,
    outlet: &Outlet,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    print(&present::cluster::missing(&live.model), outlet)?;
    let (mut stop, mut left_out) = (std::pin::pin!(stop), 0u64);
    loop {
        let is_printed = match tick.events.is_empty() {
            true => outlet.backlog() <= BACKLOG_FOR_ALL && !live.is_behind(),
            false => outlet.backlog() <= BACKLOG_FOR_EVENTS,
        };
        if is_printed {
            let mut document = Document::default();
            if let count @ 1.. = std::mem::take(&mut left_out) {
                document.text(
                    Tone::Plain,
                    format!("{} left out: the reader fell behind.", counted(count, "tick")),
                );
            }
            document.append(report::text::tick(
                &live.model,
                Some(&tick),
                &findings::find(&live.model, findings::Tense::Present),
            ));
            print(&document, outlet)?;
        } else {
            left_out += 1;
            outlet.check()?;
        }
        tokio::select! {
            next = live.advance() => tick = next?,
            () = &mut stop => return Ok(()),
        }
    }
}

pub fn run(
    options: Options,
    on_alert: Option<String>,
    record: Option<&Path>,
    duration: Option<Duration>,
) -> Result<()> {
    privileges::require()?;
    privileges::require_for(&options.guard)?;
    privileges::protect_from_oom();
    block_on(async {
        let mut interrupts = Interrupts::catch()?;
        let attaching = Live::start(options, on_alert, record.map(Output::file).transpose()?, true);
        let (mut live, first) = unless_blocked_and_interrupted(attaching).await??;
        let until = duration.and_then(|duration| Instant::now().checked_add(duration));
        if io::stdout().is_terminal() {
            let shown = tui::watch(&mut live, until).await;
            return shown.and(live.finish(|_| ()).await);
        }
        let stop = interrupts.next_or_until(until);
        let outlet = Outlet::stream(io::stdout())?;
        let printed = print_ticks(&mut live, first, &outlet, stop).await;
        live.finish(|_| ()).await.and(printed)?;
        outlet.finish(READER_PATIENCE).context("cannot finish standard output")
    })
}
