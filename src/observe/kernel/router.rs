//! Attaches the busiest hooks once for all clusters, so that following more of them does not slow the host more.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Mutex,
};

use anyhow::{Context, Result};
use libbpf_rs::{
    Link, MapCore, MapFlags, MapMut, ProgramMut,
    skel::{OpenSkel, SkelBuilder},
};
use rustc_hash::FxHashSet;

use self::skeleton::{RouterSkel, RouterSkelBuilder};
use super::features::Features;
use crate::domain::threads::lock;

#[allow(unsafe_code, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/router.skel.rs"));
}

#[derive(Clone, Copy, PartialEq)]
pub enum RoutedHook {
    RssChange,
    MmapLock,
    Syscall,
}

struct Router {
    skeleton: RouterSkel<'static>,
    /// Each hook is attached once a cluster has a handler for it.
    links: Vec<(RoutedHook, Link)>,
    taken: FxHashSet<u8>,
}

/// It is there for as long as any route is.
static ROUTER: Mutex<Option<Router>> = Mutex::new(None);

impl Router {
    fn load(features: Features) -> libbpf_rs::Result<Self> {
        let mut open = RouterSkelBuilder::default().open(Box::leak(Box::new(MaybeUninit::uninit())))?;
        let constants = open.maps.rodata_data.as_deref_mut().expect("the object has constants");
        constants.possible_cpus = libbpf_rs::num_possible_cpus()? as u32;
        open.progs.route_mmap_lock.set_autoload(features.cheap_mmap_lock);
        Ok(Self { skeleton: open.load()?, links: Vec::new(), taken: FxHashSet::default() })
    }

    /// The program that is attached to a hook, and its table of handlers.
    fn parts(&self, hook: RoutedHook) -> (&ProgramMut<'static>, &MapMut<'static>) {
        let (programs, maps) = (&self.skeleton.progs, &self.skeleton.maps);
        match hook {
            RoutedHook::RssChange => (&programs.route_rss_change, &maps.rss_handlers),
            RoutedHook::MmapLock => (&programs.route_mmap_lock, &maps.mmap_lock_handlers),
            RoutedHook::Syscall => (&programs.route_syscall, &maps.syscall_handlers),
        }
    }
}

/// One cluster's place in the router.
pub struct Route {
    pub number: u8,
    /// The map in which the cluster's hooks mark its processes with that number.
    pub table: OwnedFd,
}

impl Route {
    pub fn take(features: Features) -> Result<Self> {
        let mut shared = lock(&ROUTER);
        let router = match shared.take() {
            Some(router) => router,
            None => Router::load(features).map_err(super::tracer::explain)?,
        };
        let router = shared.insert(router);
        let table = router.skeleton.maps.routes.as_fd().try_clone_to_owned()?;
        let number = (1..=u8::MAX).find(|number| router.taken.insert(*number));
        Ok(Self { number: number.context("only 255 clusters can have hooks")?, table })
    }

    fn key(&self) -> [u8; 4] {
        u32::from(self.number).to_ne_bytes()
    }

    /// From now on, `handler` runs wherever one of the cluster's processes meets `hook`.
    pub fn handle(&self, hook: RoutedHook, handler: BorrowedFd) -> libbpf_rs::Result<()> {
        let mut shared = lock(&ROUTER);
        let router = shared.as_mut().expect("a route keeps the router");
        let (program, handlers) = router.parts(hook);
        handlers.update(&self.key(), &handler.as_raw_fd().to_ne_bytes(), MapFlags::ANY)?;
        if router.links.iter().all(|(attached, _)| *attached != hook) {
            let link = program.attach()?;
            router.links.push((hook, link));
        }
        Ok(())
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        lock(&ROUTER).take_if(|router| {
            // It need not have a handler for each of them.
            router.links.iter().for_each(|(hook, _)| _ = router.parts(*hook).1.delete(&self.key()));
            router.taken.remove(&self.number);
            router.taken.is_empty()
        });
    }
}
