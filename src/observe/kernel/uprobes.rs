//! Loads and attaches bpf/calls.bpf.c, and reads what it has counted.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::{
    Link, Map, MapCore, MapFlags, ProgramAttachType, RingBuffer, RingBufferBuilder, UprobeMultiOpts,
    libbpf_sys,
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
    domain::records::Pid,
    observe::process::{Image, Maps, PAGE_SIZE},
};

#[allow(unsafe_code, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/calls.skel.rs"));
}

plain!(u32, u64, types::call_path, types::context_calls, types::heap_block, types::thread);

/// The key of the entry that takes the contexts for which there is no room, as in calls.h.
const OTHER_NAMES: u64 = 1;

pub struct Uprobes {
    ring: RingBuffer<'static>,
    stacks: mpsc::Receiver<(bpf::stack, Vec<u8>)>,
    skeleton: CallsSkel<'static>,
    multi: bool,
}

/// Every entry of a hash map. It reads in batches, because a key that is deleted under a walk by keys
/// sends that walk back to the start.
///
/// A batch holds whole buckets, so it is often short. libbpf-rs takes a short one for the last.
#[allow(unsafe_code)]
fn entries<K: Plain, V: Plain>(map: &Map, remove: bool) -> Result<Vec<(K, V)>> {
    const BATCH: u32 = 1024;
    let read_batch =
        if remove { libbpf_sys::bpf_map_lookup_and_delete_batch } else { libbpf_sys::bpf_map_lookup_batch };
    let (key_size, value_size) = (map.key_size() as usize, map.value_size() as usize);
    let (mut keys, mut values) =
        (vec![0u8; BATCH as usize * key_size], vec![0u8; BATCH as usize * value_size]);
    let (mut entries, mut next_bucket) = (Vec::new(), 0u32);
    loop {
        let (mut bucket, mut count) = (next_bucket, BATCH);
        // SAFETY: a hash map's place is one u32, and both buffers have room for `count` entries.
        let status = unsafe {
            read_batch(
                map.as_fd().as_raw_fd(),
                (&raw mut bucket).cast(),
                (&raw mut next_bucket).cast(),
                keys.as_mut_ptr().cast(),
                values.as_mut_ptr().cast(),
                &mut count,
                std::ptr::null(),
            )
        };
        let is_last = status == -libc::ENOENT;
        ensure!(status == 0 || is_last, "cannot read a BPF map: {}", io::Error::from_raw_os_error(-status));
        let batch = keys.chunks_exact(key_size).zip(values.chunks_exact(value_size)).take(count as usize);
        entries.extend(batch.map(|(key, value)| (K::read(key), V::read(value))));
        if is_last {
            return Ok(entries);
        }
    }
}

/// Each BPF object gets a Rust type of its own for a structure that they share.
#[allow(unsafe_code)]
fn same_offsets(offsets: &bpf::offsets) -> types::offsets {
    // SAFETY: both types are generated from the one C structure, which holds only integers.
    unsafe { std::mem::transmute(*offsets) }
}

impl Uprobes {
    pub fn load(offsets: &bpf::offsets, configure: impl FnOnce(&mut types::rodata)) -> Result<Self> {
        let configure = |constants: &mut types::rodata| {
            constants.offsets = same_offsets(offsets);
            configure(constants);
        };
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
        skeleton.maps.contexts.update(
            &OTHER_NAMES.to_ne_bytes(),
            &[0; size_of::<types::context_calls>()],
            MapFlags::ANY,
        )?;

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
        ensure!(sites.len() <= types::thread::default().calls.len(), "there are too many probes");
        let slots = (1..=globals.sites.len() as u32).find(fits).context("there are too many probes")?;
        for (number, site) in (0..).zip(sites) {
            globals.sites[slot(site, slots)] = types::site { number, ..*site };
        }
        globals.site_slots = slots;
        Ok(())
    }

    /// Tells the probes where code is, so that they know a return address on the stack by it.
    pub fn mark_code(&mut self, maps: &Maps) {
        let slots = &mut self.globals().code_pages;
        let pages = maps.code().flat_map(|code| code.range.start >> 12..code.range.end >> 12);
        for page in pages.take(4 * slots.len()) {
            slots[page as usize % slots.len()] = (page >> 16) as u32 + 1;
        }
    }

    /// Probes `addresses` in the one process `pid`, until the links are dropped.
    pub fn attach(&self, pid: Pid, image: &Image, addresses: &[u64], at_return: bool) -> Result<Vec<Link>> {
        // Zero and negative numbers would mean this process, and every process.
        let pid = i32::try_from(pid).ok().filter(|pid| *pid > 0).expect("a process's id");
        let program = if at_return { &self.skeleton.progs.on_return } else { &self.skeleton.progs.on_call };
        let path = image.binary.path();
        let offsets: Vec<usize> = addresses
            .iter()
            .filter_map(|address| Some(image.binary.file_offset(image.in_file(*address))? as usize))
            .collect();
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

    pub fn paths(&self) -> Result<Vec<(u64, types::call_path)>> {
        entries(&self.skeleton.maps.paths, false)
    }

    pub fn contexts(&self) -> Result<Vec<(u64, types::context_calls)>> {
        entries(&self.skeleton.maps.contexts, false)
    }

    pub fn blocks(&self, remove: bool) -> Result<Vec<types::heap_block>> {
        Ok(entries::<u64, _>(&self.skeleton.maps.blocks, remove)?
            .into_iter()
            .map(|(_, block)| block)
            .collect())
    }

    pub fn threads(&self) -> Result<Vec<types::thread>> {
        Ok(entries::<u32, _>(&self.skeleton.maps.threads, false)?
            .into_iter()
            .map(|(_, thread)| thread)
            .collect())
    }
}
