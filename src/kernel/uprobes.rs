//! Loads and attaches bpf/calls.bpf.c, and reads what it has counted.

use std::{mem::MaybeUninit, os::fd::AsRawFd, sync::mpsc, time::Duration};

use anyhow::{Context, Result};
use itertools::Itertools;
use libbpf_rs::{
    Link, Map, MapCore, MapFlags, ProgramAttachType, RingBuffer, RingBufferBuilder, UprobeMultiOpts,
    skel::{OpenSkel, SkelBuilder},
};

pub use self::skeleton::types;
use self::skeleton::{CallsSkel, CallsSkelBuilder};
use super::{
    bpf,
    events::{Plain, plain},
    features::Features,
    tracer::explain,
};
use crate::{
    process::{Image, PAGE_SIZE, proc_path},
    recording::Pid,
};

#[allow(unsafe_code, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/calls.skel.rs"));
}

plain!(u32, u64, types::call_path, types::context_calls, types::block, types::thread);

pub struct Uprobes {
    ring: RingBuffer<'static>,
    stacks: mpsc::Receiver<(bpf::stack, Vec<u8>)>,
    skeleton: CallsSkel<'static>,
    multi: bool,
}

fn entries<K: Plain, V: Plain>(map: &Map) -> Vec<(K, V)> {
    // In batches, because a key that is deleted under a walk sends it back to the start.
    let batches = map.lookup_batch(256, MapFlags::ANY, MapFlags::ANY).into_iter().flatten();
    batches.map(|(key, value)| (K::read(&key), V::read(&value))).collect()
}

impl Uprobes {
    pub fn load(configure: impl FnOnce(&mut types::rodata)) -> Result<Self> {
        Self::load_with(Features::detect()?, configure).map_err(explain)
    }

    fn load_with(features: Features, configure: impl FnOnce(&mut types::rodata)) -> libbpf_rs::Result<Self> {
        let mut open = CallsSkelBuilder::default().open(Box::leak(Box::new(MaybeUninit::uninit())))?;
        let constants = open.maps.rodata_data.as_deref_mut().expect("the object has constants");
        constants.page_shift = PAGE_SIZE.trailing_zeros();
        configure(constants);
        if features.uprobe_multi {
            open.progs.on_call.set_attach_type(ProgramAttachType::TraceUprobeMulti);
            open.progs.on_return.set_attach_type(ProgramAttachType::TraceUprobeMulti);
        }
        let skeleton = open.load()?;

        let (sink, stacks) = mpsc::channel();
        let mut ring = RingBufferBuilder::new();
        ring.add(&skeleton.maps.stacks, move |bytes| {
            let _ = sink.send((Plain::read(bytes), bytes[size_of::<bpf::stack>()..].to_vec()));
            0
        })?;
        Ok(Self { ring: ring.build()?, stacks, skeleton, multi: features.uprobe_multi })
    }

    /// Numbers the sites in order, and gives each a slot that its address alone leads to.
    pub fn define_sites(&mut self, sites: &[types::site]) -> Result<()> {
        let globals = self.globals();
        let slot = |site: &types::site, slots: u32| (site.address as u32 % slots) as usize;
        let fits = |slots: &u32| sites.iter().map(|site| slot(site, *slots)).all_unique();
        let slots = (1..=globals.sites.len() as u32).find(fits);
        let slots = slots
            .filter(|_| sites.len() <= types::thread::default().calls.len())
            .context("there are too many probes")?;
        for (number, site) in (0..).zip(sites) {
            globals.sites[slot(site, slots)] = types::site { number, ..*site };
        }
        globals.site_slots = slots;
        Ok(())
    }

    /// Probes `addresses` in the one process `pid`, until the links are dropped.
    pub fn attach(&self, pid: Pid, image: &Image, addresses: &[u64], at_return: bool) -> Result<Vec<Link>> {
        // Zero and negative numbers would mean this process, and every process.
        let pid = i32::try_from(pid).ok().filter(|pid| *pid > 0).expect("a process's id");
        let program = if at_return { &self.skeleton.progs.on_return } else { &self.skeleton.progs.on_call };
        let path = proc_path(std::process::id(), &format!("fd/{}", image.binary.file().as_raw_fd()));
        let offsets: Vec<usize> =
            addresses.iter().filter_map(|address| image.binary.file_offset(address - image.bias)).collect();
        Ok(if self.multi && !offsets.is_empty() {
            let options = UprobeMultiOpts { offsets, retprobe: at_return, ..Default::default() };
            vec![program.attach_uprobe_multi_with_opts(pid, path, "", options)?]
        } else {
            let links =
                offsets.into_iter().map(|offset| program.attach_uprobe(at_return, pid, &path, offset));
            links.collect::<Result<_, _>>()?
        })
    }

    pub fn globals(&mut self) -> &mut types::bss {
        self.skeleton.maps.bss_data.as_deref_mut().expect("the object has globals")
    }

    /// Waits for the stacks of new paths.
    pub fn take_stacks(&self, patience: Duration) -> impl Iterator<Item = (bpf::stack, Vec<u8>)> {
        // A signal ends the wait early, which does no harm.
        self.ring.poll_raw(patience);
        self.stacks.try_iter()
    }

    pub fn paths(&self) -> Vec<(u64, types::call_path)> {
        entries(&self.skeleton.maps.paths)
    }

    pub fn contexts(&self) -> Vec<(u64, types::context_calls)> {
        entries(&self.skeleton.maps.contexts)
    }

    pub fn blocks(&self) -> Vec<(u64, types::block)> {
        entries(&self.skeleton.maps.blocks)
    }

    pub fn threads(&self) -> Vec<types::thread> {
        entries::<u32, _>(&self.skeleton.maps.threads).into_iter().map(|(_, thread)| thread).collect()
    }
}
