//! Turns registers and a copy of the stack into function names, without frame pointers or debug files.

pub mod debug_files;
pub mod lines;
mod places;
mod symbols;
mod unwind;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    time::{Duration, Instant},
};

use framehop::{CacheNative, Module, UnwinderNative};
use rustc_hash::FxHashMap;

use self::unwind::{Code, Library, Space, Unwound};
use crate::{
    domain::{records::Pid, text::Text, units::MB},
    observe::{
        kernel::bpf,
        process::{ByteBudget, Image, Mapping, Maps},
    },
};

/// The most memory for the unwinding tables and symbols of all of a cluster's binaries. LLVM's take about 14
/// MB.
const TABLE_BYTES: u64 = 64 * MB;
/// A bound on the libraries, each of which keeps a file open.
const MOST_LIBRARIES: usize = 512;
/// A limit on rereading the mappings. JIT-compiled code is in no file, so rereading would never find it.
const BETWEEN_RELOADS: Duration = Duration::from_millis(20);
/// Libraries that allocate on behalf of their callers, and so are never blamed.
const RUNTIME: [&str; 8] =
    ["libc.", "libc-", "ld-", "libstdc++", "libc++", "libgcc", "libjemalloc", "libtcmalloc"];

fn is_runtime(library: &str) -> bool {
    RUNTIME.iter().any(|runtime| library.starts_with(runtime))
}

#[derive(Default)]
pub struct Stack {
    /// Outermost first.
    pub frames: Vec<Text>,
    /// The shared library that asked for the memory, unless it was the server itself.
    pub library: Option<Text>,
    /// The functions that have names, outermost first, and the shared libraries. Both lack the runtime's.
    pub functions: Vec<Text>,
    pub libraries: Vec<Text>,
    /// The library of each frame, and the address in it, innermost first. The runtime's have none.
    sites: Vec<Option<(Rc<Library>, u64)>>,
}

pub struct Stacks {
    postmaster: Pid,
    server_name: Text,
    budget: ByteBudget,
    /// By inode and path.
    libraries: FxHashMap<(u64, String), Rc<Library>>,
    /// A backend uses the postmaster's until it shows code that the postmaster lacks.
    spaces: FxHashMap<Pid, Space>,
    cache: CacheNative,
    loads: u64,
}

impl Stacks {
    pub fn new(postmaster: Pid, server_name: Text) -> Self {
        Self {
            postmaster,
            server_name,
            budget: ByteBudget::new(TABLE_BYTES),
            libraries: Default::default(),
            spaces: Default::default(),
            cache: CacheNative::new(),
            loads: 0,
        }
    }

    /// How often a process's mappings have been read.
    pub fn loads(&self) -> u64 {
        self.loads
    }

    pub fn forget(&mut self, pid: Pid) {
        self.spaces.remove(&pid);
    }

    fn library(&mut self, pid: Pid, code: &Mapping) -> Option<Rc<Library>> {
        let key = (code.inode, code.path.clone());
        if let Some(known) = self.libraries.get(&key).filter(|known| !known.binary.was_overwritten()) {
            return Some(known.clone());
        }
        if self.libraries.len() >= MOST_LIBRARIES {
            self.libraries.retain(|_, library| Rc::strong_count(library) > 1);
        }
        if self.libraries.len() >= MOST_LIBRARIES {
            log::debug!("stacks go without {}: {MOST_LIBRARIES} binaries are open", code.path);
            return None;
        }
        let image = Image::open(pid, code, &self.budget);
        let image = image.inspect_err(|error| log::debug!("stacks go without a binary: {error:#}")).ok()?;
        let library = Rc::new(Library::new(code.file_name(), image.binary));
        self.libraries.insert(key, library.clone());
        Some(library)
    }

    /// Reads a process's mappings, unless that was only just done. Returns whether there are new ones.
    pub fn load(&mut self, pid: Pid) -> bool {
        if self.spaces.get(&pid).is_some_and(|space| space.loaded.elapsed() < BETWEEN_RELOADS) {
            return false;
        }
        let mut space = Space { unwinder: UnwinderNative::new(), code: Vec::new(), loaded: Instant::now() };
        for mapping in Maps::read(pid).unwrap_or_default().code().take(MOST_LIBRARIES) {
            let Some(library) = self.library(pid, mapping) else { continue };
            let Some(image) = Image::at(library.binary.clone(), mapping) else { continue };
            let range = mapping.range.clone();
            space.unwinder.add_module(Module::new(
                String::new(),
                range.clone(),
                image.loaded(0),
                library.sections.clone(),
            ));
            space.code.push(Code { range, image, library });
        }
        let found = !space.code.is_empty();
        if found {
            self.spaces.insert(pid, space);
            self.loads += 1;
        }
        found
    }

    /// Reads now what the first stack would have to. From a cold disk, that can outlast a runaway.
    pub fn prepare(&mut self) {
        self.load(self.postmaster);
        for Code { library, .. } in self.spaces.get(&self.postmaster).iter().flat_map(|space| &space.code) {
            if library.name == self.server_name || is_runtime(&library.name) {
                library.symbols(self.postmaster);
            }
        }
    }

    /// `stack` starts at the page that the stack pointer is in.
    pub fn resolve(&mut self, pid: Pid, registers: &bpf::registers, stack: &[u8]) -> Stack {
        if !self.spaces.contains_key(&self.postmaster) {
            self.load(self.postmaster);
        }
        let mut may_reload = true;
        loop {
            let Some(space) = self.spaces.get(&pid).or(self.spaces.get(&self.postmaster)) else {
                return Stack { frames: vec!["[unknown]".into()], ..Stack::default() };
            };
            // The unwinder trusts tables that the target wrote.
            let unwound = catch_unwind(AssertUnwindSafe(|| space.unwind(registers, stack, &mut self.cache)));
            let Unwound { addresses, is_whole, was_scanned } = unwound.unwrap_or_default();
            let all_known = addresses.iter().all(|address| space.code_at(*address).is_some());
            if all_known && !was_scanned || !std::mem::take(&mut may_reload) {
                return self.name(pid, space, &addresses, is_whole);
            }
            self.load(pid);
        }
    }

    fn name(&self, pid: Pid, space: &Space, addresses: &[u64], is_whole: bool) -> Stack {
        let name = |address: &u64| match space.code_at(*address) {
            Some(Code { library, image, .. }) => library.symbols(pid).name(image.in_file(*address)),
            None => "[unknown]".into(),
        };
        let mut frames: Vec<Text> = addresses.iter().rev().map(name).collect();
        let (mut functions, mut libraries) = (Vec::new(), Vec::new());
        for (address, frame) in addresses.iter().rev().zip(&frames) {
            let library = space.code_at(*address).map(|code| &code.library.name);
            let Some(library) = library.filter(|library| !is_runtime(library)) else { continue };
            // A function without a name is called by its library and its address.
            functions.extend((!frame.contains("+0x")).then(|| frame.clone()));
            libraries.extend((*library != self.server_name).then(|| library.clone()));
        }
        // Every statement's stack is the same down to here.
        functions.drain(..functions.iter().position(|name| &**name == "PostgresMain").map_or(0, |at| at + 1));
        // Below `main` there is only the C library starting the program.
        match frames.iter().position(|frame| ["main", "PostmasterMain"].contains(&&**frame)) {
            Some(main) => drop(frames.drain(..main)),
            None if !is_whole => frames.insert(0, "[truncated]".into()),
            None => {}
        }
        let callers = addresses.iter().map_while(|address| space.code_at(*address));
        let caller = callers.map(|code| &code.library.name).find(|name| !is_runtime(name));
        let site = |address: &u64| {
            let code = space.code_at(*address).filter(|code| !is_runtime(&code.library.name))?;
            Some((code.library.clone(), code.image.in_file(*address)))
        };
        Stack {
            sites: addresses.iter().map(site).collect(),
            frames,
            functions,
            libraries,
            library: caller.filter(|name| **name != self.server_name).cloned(),
        }
    }
}
