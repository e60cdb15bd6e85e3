//! Turns what the probes have counted into a `Trace`.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Window, leaks::Kept};
use crate::observe::postgres::contexts::Constants;
use crate::{
    domain::{
        records::{Level, OTHER_STACKS, Trace, TracedContext, TracedStack},
        text::{Text, counted},
        units::{Gain, Total, totals_by_key},
    },
    observe::{
        kernel::{
            Clock,
            uprobes::types::{call_path as Path, thread as Thread},
        },
        process::{Fault, Remote, proc_path},
    },
};

/// What the probes had counted at one time.
pub(super) struct Counts {
    paths: Vec<(u64, Path)>,
    threads: Vec<Thread>,
}

/// The blocks that are still in use, where that can be known, and what is to be said of them.
#[derive(Default)]
pub(super) struct Outstanding {
    blocks: Option<Vec<Kept>>,
    notes: Vec<String>,
}

impl Window {
    /// The probes find a name by following pointers that may be a user's data, so only a constant counts.
    fn context_name(&mut self, address: u64) -> Option<Text> {
        if let Some(known) = self.context_names.get(&address) {
            return Some(known.clone());
        }
        let in_library = || self.trace.pids.iter().find_map(|pid| Remote::open(*pid).ok()?.constant(address));
        let name = Text::from_c(&self.inspector.server.constant(address).map(Vec::from).or_else(in_library)?);
        self.context_names.insert(address, name.clone());
        Some(name)
    }

    /// Of a leak hunt, they are the blocks in use. Otherwise they are all calls.
    fn contexts(&mut self, kept: &[Kept]) -> Result<Vec<TracedContext>> {
        let totals = match self.hunt {
            Some(_) => kept.iter().map(|kept| (kept.context, 1, kept.bytes)).collect_vec(),
            None => self
                .uprobes
                .contexts()?
                .iter()
                .map(|(name, total)| (*name, total.calls, total.bytes))
                .collect(),
        };
        let mut by_name: FxHashMap<Text, (u64, u64)> = FxHashMap::default();
        for (address, more_calls, more_bytes) in totals.into_iter().filter(|(_, calls, _)| *calls > 0) {
            let name = if address == 0 { None } else { self.context_name(address) };
            let nameless = if address == 0 && self.trace.level != Level::Palloc {
                "(in no AllocSet)"
            } else {
                "(other names)"
            };
            let (calls, bytes) = by_name.entry(name.unwrap_or_else(|| nameless.into())).or_default();
            calls.gain(more_calls);
            bytes.gain(more_bytes);
        }
        let contexts = by_name.into_iter().map(|(name, (calls, bytes))| TracedContext { name, calls, bytes });
        Ok(contexts.sorted_by_key(|context| (Reverse(context.bytes), context.name.clone())).collect())
    }

    /// What is still in use. A leak hunt counts only what was allocated before the time `before`.
    pub(super) fn kept(&mut self, before: u64) -> Result<Outstanding> {
        if !self.plan.sees_blocks() {
            return Ok(Outstanding::default());
        }
        let alive = self.trace.pids.iter().copied().filter(|pid| proc_path(*pid, "").exists()).collect_vec();
        let (blocks, faults) = match &mut self.hunt {
            Some(hunt) => hunt.kept(&mut self.uprobes, &self.inspector, &alive, before)?,
            None => {
                let blocks = self.uprobes.blocks(false)?;
                (
                    blocks.iter().filter(|block| alive.contains(&block.owner)).map(Kept::from).collect(),
                    FxHashMap::default(),
                )
            }
        };
        let untracked =
            self.uprobes.globals().untracked_blocks + self.hunt.as_ref().map_or(0, |hunt| hunt.untracked);
        let untracked = (untracked > 0).then(|| {
            format!(
                "Too many blocks were outstanding: {} are left out of that figure",
                counted(untracked, "allocation")
            )
        });
        let unread = faults.iter().filter(|(_, fault)| **fault != Fault::Gone);
        let unread = unread.map(|(pid, fault)| format!("What backend {pid} has kept is unknown: {fault}"));
        let has_ended = self.hunt.is_some() && alive.iter().all(|pid| faults.get(pid) == Some(&Fault::Gone));
        let ended = has_ended
            .then(|| "What was kept is unknown, since the session ended before the trace".to_owned());
        Ok(Outstanding {
            blocks: Some(blocks),
            notes: untracked.into_iter().chain(ended).chain(unread).collect(),
        })
    }

    pub(super) fn counts(&self) -> Result<Counts> {
        // Paths are read before sites, which are counted first: so no site has fewer calls than its paths.
        Ok(Counts { paths: self.uprobes.paths()?, threads: self.uprobes.threads()? })
    }

    fn calls(&self, counts: &Counts) -> BTreeMap<Text, u64> {
        let mut calls: BTreeMap<Text, u64> = BTreeMap::new();
        for (number, probe) in self.plan.probes.iter().enumerate() {
            *calls.entry(probe.function.name.into()).or_default() +=
                counts.threads.iter().map(|thread| thread.calls[number]).total();
        }
        for (_, path) in &counts.paths {
            if let Some(probe) =
                self.plan.probes.iter().find(|probe| probe.address == path.site && probe.by_caller)
            {
                calls
                    .entry(probe.function.name.into())
                    .and_modify(|count| *count = count.saturating_sub(path.calls));
                *calls.entry(self.plan.called_through(probe, path.caller).into()).or_default() += path.calls;
            }
        }
        calls
    }

    /// The `most` first, and then one for the rest. What lasts comes first, and then what is outstanding.
    fn stacks(&mut self, paths: &[(u64, Path)], kept: Option<&[Kept]>, most: usize) -> Vec<TracedStack> {
        let (now, mut by_path) =
            (Clock::nanoseconds(), kept.into_iter().flatten().into_group_map_by(|kept| kept.path));
        let mut stacks: FxHashMap<_, (TracedStack, Vec<&Kept>)> = FxHashMap::default();
        for (id, path) in paths {
            let unknown = || TracedStack { frames: vec!["[unknown]".into()], ..TracedStack::default() };
            let blank = self.paths.get(id).map_or_else(unknown, |stack| self.stacks.with_places(stack));
            let (stack, blocks) =
                stacks.entry((blank.frames.clone(), blank.places.clone())).or_insert((blank, Vec::new()));
            stack.calls += path.calls;
            stack.bytes.gain(path.bytes);
            blocks.extend(by_path.remove(id).into_iter().flatten());
        }
        let stacks = stacks.into_values().map(|(stack, blocks)| {
            let owners =
                totals_by_key(blocks.iter().map(|kept| ((kept.context, kept.is_passing), kept.bytes)));
            let (context, is_passing) = owners.first().map(|(owner, _)| *owner).unwrap_or_default();
            let oldest = blocks.iter().map(|kept| now.saturating_sub(kept.at)).max();
            TracedStack {
                outstanding_bytes: kept.map(|_| blocks.iter().map(|kept| kept.bytes).total()),
                oldest_seconds: oldest.map(|age| (age / 1_000_000) as f64 / 1e3),
                context: Some(context).filter(|name| *name != 0).and_then(|name| self.context_name(name)),
                ends_with_transaction: is_passing,
                ..stack
            }
        });
        let mut stacks = stacks.collect_vec();
        stacks.sort_by_cached_key(|stack| {
            Reverse((
                stack.lasting_bytes(),
                stack.outstanding_bytes,
                stack.bytes,
                stack.frames.clone(),
                stack.places.clone(),
            ))
        });
        let rest = stacks.split_off(most.min(stacks.len()));
        // The calls that found the table of paths full are counted with these.
        let globals = self.uprobes.globals();
        let without_path = kept.map(|_| by_path.values().flatten().map(|kept| kept.bytes).total());
        if !rest.is_empty() || globals.pathless_calls > 0 || without_path > Some(0) {
            stacks.push(TracedStack {
                frames: vec![OTHER_STACKS.into()],
                calls: rest.iter().map(|stack| stack.calls).chain([globals.pathless_calls]).total(),
                bytes: rest.iter().map(|stack| stack.bytes).chain([globals.pathless_bytes]).total(),
                outstanding_bytes: rest
                    .iter()
                    .map(|stack| stack.outstanding_bytes)
                    .chain([without_path])
                    .sum(),
                ..TracedStack::default()
            });
        }
        stacks
    }

    pub(super) fn summarise(
        &mut self,
        counts: Counts,
        outstanding: Outstanding,
        most_stacks: usize,
    ) -> Result<Trace> {
        let kept = outstanding.blocks.as_deref();
        let total = |count: &dyn Fn(&Thread) -> u64| counts.threads.iter().map(count).total();
        let classes = (0..Thread::default().sizes.len())
            .map(|class| (1 << class, total(&|thread| thread.sizes[class])));
        Ok(Trace {
            calls: self.calls(&counts),
            bytes: total(&|thread| thread.total_bytes),
            sizes: classes.filter(|(_, calls)| *calls > 0).collect(),
            contexts: self.contexts(kept.unwrap_or_default())?,
            stacks: self.stacks(&counts.paths, kept, most_stacks),
            notes: self
                .trace
                .notes
                .iter()
                .cloned()
                .chain(outstanding.notes.into_iter().map(Text::from))
                .collect(),
            ..self.trace.clone()
        })
    }
}
