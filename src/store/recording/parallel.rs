//! Reads a recording straight through, with its ticks parsed on several threads.

use std::{
    sync::{
        Mutex,
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread,
};

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::{Cursor, Entry, cursor::Source, sequence::Line};
use crate::domain::{
    records::Tick,
    threads::{self, lock},
    units::Time,
};

const BATCH_BYTES: usize = 256 << 10;

/// Lines that follow each other, each with its tick if it is one.
struct Batch {
    lines: Vec<(Line, Option<Tick>)>,
    /// Whether more lines follow, or why the next could not be read.
    has_more: Result<bool>,
    progress: f64,
    /// The allocator is much faster where the thread that took the memory frees it.
    back_to_parser: Sender<Vec<(Line, Option<Tick>)>>,
}

/// Takes turns with the other parsers at `source`. Each turn reserves a place in `queue`, which keeps the order.
fn parse_batches(source: &Mutex<Source>, queue: &SyncSender<Receiver<Batch>>) {
    let (back_to_parser, used) = mpsc::channel();
    loop {
        let mut source = lock(source);
        let (place, reserved) = mpsc::channel();
        if queue.send(reserved).is_err() {
            return;
        }
        let (mut lines, mut bytes, mut has_more) = (Vec::new(), 0, Ok(true));
        while bytes < BATCH_BYTES {
            let mut line = Line::default();
            has_more = source.next(&mut line);
            let Ok(true) = has_more else { break };
            bytes += line.bytes.len();
            lines.push((line, None));
        }
        let progress = source.progress();
        drop(source);

        used.try_iter().for_each(drop);
        for (line, tick) in lines.iter_mut().filter(|(line, _)| line.may_be_tick()) {
            *tick = line.parse();
        }
        let _ = place.send(Batch { lines, has_more, progress, back_to_parser: back_to_parser.clone() });
    }
}

impl Cursor {
    /// Passes `take` each entry up to the time `end`, with the share of the recording that has been read. Returns
    /// the times after which damage made ticks unreadable.
    pub fn read_until<S: DeserializeOwned>(
        self,
        end: Time,
        mut take: impl FnMut(Entry<S, &Tick>, f64) -> Result<()>,
    ) -> Result<Vec<Time>> {
        let (source, mut sequence) = (&Mutex::new(self.source), self.sequence);
        let parsers = threads::for_long_task();
        thread::scope(|scope| {
            let (queue, places) = mpsc::sync_channel(2 * parsers);
            for queue in std::iter::repeat_n(queue, parsers) {
                scope.spawn(move || parse_batches(source, &queue));
            }
            for place in places {
                let batch = place.recv()?;
                for (line, tick) in &batch.lines {
                    match sequence.entry(line, || tick.as_ref()) {
                        Some(Entry::Tick(tick)) if tick.at > end => return Ok(sequence.gaps),
                        Some(entry) => take(entry, batch.progress)?,
                        None => {}
                    }
                }
                if !batch.has_more? {
                    break;
                }
                let _ = batch.back_to_parser.send(batch.lines);
            }
            Ok(sequence.gaps)
        })
    }
}
