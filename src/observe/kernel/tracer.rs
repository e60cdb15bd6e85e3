//! Loads and drives the hooks that are always on.

use std::{
    cell::RefCell,
    io::{self, Read},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use libbpf_rs::{
    ErrorKind, Iter, Link, PrintLevel, RingBuffer, RingBufferBuilder,
    skel::{OpenSkel, Skel, SkelBuilder},
};
use tokio::io::{Interest, unix::AsyncFd};

use self::skeleton::{TracerSkel, TracerSkelBuilder};
use super::{
    KernelEvent, Sample, Sampler, bpf,
    events::Plain,
    features::Features,
    router::{Route, RoutedHook},
};
use crate::{
    domain::{records::Pid, units::MB},
    observe::process::{Handle, PAGE_SIZE},
};

#[allow(unsafe_code, clippy::undocumented_unsafe_blocks)]
pub(super) mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/tracer.skel.rs"));
}

/// More than the ring can hold, and yet an end to reading while backends keep writing.
const MOST_EVENTS: usize = 50_000;

/// libbpf's own messages, the verifier's among them, are details of the log.
pub(super) fn quieten_libbpf() {
    libbpf_rs::set_print(Some((PrintLevel::Info, |_, message| log::debug!("{}", message.trim_end()))));
}

pub(super) fn explain(error: libbpf_rs::Error) -> anyhow::Error {
    let needs = match error.kind() {
        ErrorKind::PermissionDenied => {
            "it takes CAP_BPF and CAP_PERFMON, outside any seccomp filter or confidentiality lockdown; "
        }
        _ => "",
    };
    anyhow!("the kernel refused to load BPF ({error}): {needs}--verbose shows its reason")
}

/// How mapping calls are seen, the cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum MappingHook {
    MmapLock,
    Fentry,
    Kprobes,
    SysEnter,
}

/// For measuring, this variable names the cheapest hook that may be used.
const FIRST_HOOK: &str = "PGMEMTRACE_MAPPING_HOOK";
const PROBED_CALLS: [&str; 5] = ["brk", "mmap", "munmap", "mremap", "exit_group"];

pub struct Tracer {
    pub mapping_hook: MappingHook,
    _kprobes: Vec<Link>,
    _route: Rc<Route>,
    ring: RingBuffer<'static>,
    received: Rc<RefCell<Vec<KernelEvent>>>,
    skeleton: TracerSkel<'static>,
    sampled: Vec<u8>,
}

impl Tracer {
    pub fn load() -> Result<Self> {
        let features = Features::detect()?;
        log::debug!("loading the hooks, for a kernel with {features:?}");
        let first =
            std::env::var(FIRST_HOOK).ok().map(|name| MappingHook::from_str(&name, false)).transpose();
        let first = first.map_err(|error| anyhow!("{FIRST_HOOK}: {error}"))?.unwrap_or(MappingHook::MmapLock);
        let route = Rc::new(Route::take(features)?);
        let load = |hook| Self::load_with(route.clone(), features, hook).map_err(explain);
        if first == MappingHook::MmapLock && features.cheap_mmap_lock {
            return load(MappingHook::MmapLock);
        }
        // The older way to set a kprobe, which libbpf would fall back on, leaves it behind after a kill.
        let hooks = [MappingHook::Fentry].into_iter().chain(features.kprobes.then_some(MappingHook::Kprobes));
        // Lockdown, or a lack of rights, shows only in trying.
        for hook in hooks.filter(|hook| *hook >= first) {
            match load(hook) {
                Ok(tracer) => return Ok(tracer),
                Err(error) => log::debug!("the kernel refused {hook:?}: {error:#}"),
            }
        }
        load(MappingHook::SysEnter)
    }

    fn load_with(route: Rc<Route>, features: Features, mapping_hook: MappingHook) -> libbpf_rs::Result<Self> {
        let mut open = TracerSkelBuilder::default().open(Box::leak(Box::new(MaybeUninit::uninit())))?;
        let constants = open.maps.rodata_data.as_deref_mut().expect("the object has constants");
        constants.page_shift = PAGE_SIZE.trailing_zeros();
        constants.possible_cpus = libbpf_rs::num_possible_cpus()? as u32;
        constants.has_task_pt_regs = features.task_pt_regs;
        constants.victim_is_task = features.victim_is_task;
        constants.own_route = route.number;
        open.maps.routes.reuse_fd(route.table.as_fd())?;
        open.progs.on_mmap_lock.set_autoload(mapping_hook == MappingHook::MmapLock);
        open.progs.on_syscall_entry.set_autoload(mapping_hook == MappingHook::Kprobes);
        open.progs.on_syscall.set_autoload(mapping_hook == MappingHook::SysEnter);
        for routed in
            [&mut open.progs.on_rss_change, &mut open.progs.on_mmap_lock, &mut open.progs.on_syscall]
        {
            routed.set_autoattach(false);
        }
        let entries = open
            .open_object_mut()
            .progs_mut()
            .filter(|program| program.section().as_encoded_bytes().starts_with(b"fentry/"));
        entries.for_each(|mut program| program.set_autoload(mapping_hook == MappingHook::Fentry));
        let mut skeleton = open.load()?;
        let calls = PROBED_CALLS.iter().filter(|_| mapping_hook == MappingHook::Kprobes);
        let kprobes = calls.map(|call| skeleton.progs.on_syscall_entry.attach_ksyscall(false, call));
        let _kprobes = kprobes.collect::<Result<_, _>>()?;
        let programs = &skeleton.progs;
        for (hook, handler) in [
            (RoutedHook::RssChange, &programs.on_rss_change),
            (RoutedHook::MmapLock, &programs.on_mmap_lock),
            (RoutedHook::Syscall, &programs.on_syscall),
        ] {
            if handler.autoload() {
                route.handle(hook, handler.as_fd())?;
            }
        }
        skeleton.attach()?;

        let received = Rc::new(RefCell::new(Vec::new()));
        let sink = received.clone();
        let mut ring = RingBufferBuilder::new();
        ring.add(&skeleton.maps.events, move |bytes| {
            sink.borrow_mut().extend(KernelEvent::parse(bytes));
            0
        })?;
        Ok(Self {
            mapping_hook,
            _kprobes,
            _route: route,
            ring: ring.build()?,
            received,
            skeleton,
            sampled: Vec::new(),
        })
    }

    fn globals(&mut self) -> &mut bpf::bss {
        self.skeleton.maps.bss_data.as_deref_mut().expect("the object has globals")
    }
}

impl Sampler for Tracer {
    fn follow(&mut self, postmaster: Pid) -> Result<()> {
        self.globals().wanted_postmaster = postmaster;
        // This pass finds the postmaster. Children that came before it are adopted by the next.
        self.sample(true, None)?;
        self.globals().wanted_postmaster = 0;
        Ok(())
    }

    fn sample(&mut self, all: bool, main_segment: Option<Handle>) -> Result<Sample> {
        self.globals().main_segment_fd = main_segment.as_ref().map_or(0, Handle::number);
        self.globals().report_all = all.into();
        let link = self.skeleton.links.read_counters.as_ref().expect("the iterator is attached");
        self.sampled.clear();
        Iter::new(link)?.read_to_end(&mut self.sampled).context("cannot read the BPF task iterator")?;
        let (records, _) = self.sampled.as_chunks::<{ size_of::<bpf::process>() }>();
        let processes = records.iter().map(|record| Plain::read(record)).collect();
        Ok(Sample { processes, complete: all })
    }

    fn configure(&mut self, cluster: bpf::cluster) {
        self.globals().cluster = cluster;
    }

    fn events(&mut self) -> Vec<KernelEvent> {
        self.ring.consume_raw_n(MOST_EVENTS);
        self.received.take()
    }

    #[allow(unsafe_code)]
    fn urgent_events(&self) -> io::Result<Option<AsyncFd<OwnedFd>>> {
        let ring = self.skeleton.maps.events.as_fd().try_clone_to_owned()?;
        // SAFETY: it is given a descriptor of its own, which stays open for as long as it lives.
        Ok(Some(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?))
    }

    fn dynamic_shared(&self) -> Option<u64> {
        self.skeleton.maps.bss_data.as_deref().map(|globals| globals.all_dynamic as u64)
    }

    fn knows_segment(&self, inode: u64) -> bool {
        self.skeleton.maps.bss_data.as_deref().is_some_and(|globals| {
            let mut slots = globals.dynamic_segments.iter().take(globals.slots_in_use as usize);
            slots.any(|segment| segment.inode_number == inode)
        })
    }

    fn take_most_held(&mut self) -> i64 {
        let globals = self.globals();
        std::mem::replace(&mut globals.most_held, globals.all_private + globals.all_dynamic)
    }

    fn wake_after(&mut self, growth: u64, session_limit: Option<u64>) {
        let globals = self.globals();
        globals.wake_above = (globals.all_private + globals.all_dynamic).saturating_add_unsigned(growth);
        globals.session_limit = session_limit.unwrap_or(0);
        // The hooks' counts are rough, so the last step ends a little beyond the limit.
        globals.session_step = session_limit.map_or(0, |limit| limit.saturating_add(MB / 2) / 8);
    }

    fn lost_events(&self) -> u64 {
        self.skeleton.maps.bss_data.as_deref().map_or(0, |globals| globals.lost_events)
    }
}
