//! The live screen, or plain text for each tick.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;

use super::{Interrupts, block_on, print, say};
use crate::{
    collect::Options,
    findings,
    kernel::privileges,
    live::{Live, Output},
    present,
    recording::Tick,
    report, sleep_until_any, tui,
};

async fn print_ticks(
    live: &mut Live,
    mut tick: Tick,
    interrupts: &mut Interrupts,
    until: Option<Instant>,
) -> Result<()> {
    print(&present::cluster::missing(&live.model))?;
    loop {
        print(&report::text::tick(&live.model, Some(&tick), &findings::find(&live.model)))?;
        live.take_notices().iter().for_each(|notice| say(notice));
        tokio::select! {
            next = live.advance() => tick = next?,
            () = interrupts.next() => return Ok(()),
            () = sleep_until_any(until) => return Ok(()),
        }
    }
}

pub fn run(options: Options, record: Option<&Path>, duration: Option<Duration>) -> Result<()> {
    privileges::require()?;
    privileges::shelter();
    block_on(async {
        let mut interrupts = Interrupts::catch()?;
        let (mut live, first) = Live::start(options, record.map(Output::file).transpose()?, true).await?;
        let until = duration.map(|duration| Instant::now() + duration);
        if !io::stdout().is_terminal() {
            let shown = print_ticks(&mut live, first, &mut interrupts, until).await;
            return shown.and(live.finish().await.map(drop));
        }
        let (live, shown) = tui::watch(live, until).await;
        let finished = live.finish().await.map(|saves| saves.iter().for_each(|saved| say(saved)));
        shown.and(finished)
    })
}
