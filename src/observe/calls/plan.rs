//! Which functions each level traces, and where their probes go.

use std::ops::Range;

use anyhow::Result;

use super::{
    methods::add_static_methods,
    placement::{Needs, Placement, place},
    results,
};
use crate::{
    domain::records::Level,
    observe::{
        kernel::uprobes::types::{action as Action, owner as Owner, site as Site},
        process::{Fields, Image},
    },
};

const NO_REGISTER: u8 = 0xff;
const LONGEST_FUNCTION: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Function {
    pub name: &'static str,
    action: Action,
    owner: Owner,
    /// Which arguments these are. The pointer is a block, a chunk, a context or a place for the result.
    size: Option<usize>,
    count: Option<usize>,
    pointer: Option<usize>,
}

const fn function(
    name: &'static str,
    action: Action,
    owner: Owner,
    size: Option<usize>,
    pointer: Option<usize>,
) -> Function {
    Function { name, action, owner, size, count: None, pointer }
}

pub const fn from_libc(name: &'static str, size: usize) -> Function {
    function(name, Action::ACTION_ALLOCATE, Owner::OWNER_NONE, Some(size), None)
}

const fn in_current(name: &'static str) -> Function {
    function(name, Action::ACTION_COUNT, Owner::OWNER_CURRENT, Some(0), None)
}

const fn in_context(name: &'static str) -> Function {
    function(name, Action::ACTION_COUNT, Owner::OWNER_ARGUMENT, Some(1), Some(0))
}

const fn resizes(name: &'static str) -> Function {
    function(name, Action::ACTION_COUNT, Owner::OWNER_OF_CHUNK, Some(1), Some(0))
}

const fn counted(name: &'static str) -> Function {
    function(name, Action::ACTION_COUNT, Owner::OWNER_NONE, None, None)
}

const MALLOC: [Function; 9] = [
    from_libc("malloc", 0),
    Function { count: Some(0), ..from_libc("calloc", 1) },
    Function { pointer: Some(0), ..from_libc("realloc", 1) },
    function("free", Action::ACTION_RELEASE, Owner::OWNER_NONE, None, Some(0)),
    function("posix_memalign", Action::ACTION_ALLOCATE_INTO, Owner::OWNER_NONE, Some(2), Some(0)),
    from_libc("aligned_alloc", 1),
    from_libc("memalign", 1),
    from_libc("valloc", 0),
    from_libc("pvalloc", 0),
];

const ALLOCATING: [Function; 7] = [
    in_current("palloc"),
    in_current("palloc0"),
    in_current("palloc_extended"),
    in_context("MemoryContextAlloc"),
    in_context("MemoryContextAllocZero"),
    in_context("MemoryContextAllocExtended"),
    in_context("MemoryContextAllocHuge"),
];
/// Only some majors have these functions, so their absence is not reported.
const OPTIONAL: [Function; 3] =
    [in_context("MemoryContextAllocZeroAligned"), resizes("repalloc_huge"), resizes("repalloc_extended")];
const OTHERS: [Function; 3] =
    [resizes("repalloc"), counted("MemoryContextReset"), counted("MemoryContextDelete")];

/// `pfree`, and since 17 the functions above, only jump to these, by way of no instruction that is emulated.
const ALLOCATING_METHODS: [&str; 4] = ["AllocSetAlloc", "GenerationAlloc", "SlabAlloc", "BumpAlloc"];
const FREEING_METHODS: [&str; 3] = ["AllocSetFree", "GenerationFree", "SlabFree"];

pub struct Probe {
    pub function: Function,
    pub address: u64,
    pub placement: Placement,
    pub returns: bool,
    /// Set if the probe is on a context's method. It then counts for whichever function called that method.
    pub by_caller: bool,
}

impl Probe {
    /// `extent` is the function's, in the binary's own addresses.
    pub fn new(
        function: Function,
        image: &Image,
        extent: Range<u64>,
        may_probe_returns: bool,
    ) -> Option<Self> {
        let Function { action, size, count, pointer, .. } = function;
        let returns =
            may_probe_returns && matches!(action, Action::ACTION_ALLOCATE | Action::ACTION_ALLOCATE_INTO);
        let needs = Needs {
            arguments: std::array::from_fn(|argument| [size, count, pointer].contains(&Some(argument))),
            return_probe: returns,
            ignores_null: action == Action::ACTION_RELEASE,
        };
        let placement =
            place(&image.binary.bytes_at(&extent).filter(|code| code.len() <= LONGEST_FUNCTION)?, &needs)?;
        Some(Self {
            function,
            address: image.loaded(extent.start + placement.offset),
            placement,
            returns,
            by_caller: false,
        })
    }

    /// The probes of glibc's `malloc` that see its result, if every way through it can have one.
    fn at_results(image: &Image, extent: &Range<u64>) -> Option<Vec<Self>> {
        let code = image.binary.bytes_at(extent).filter(|_| cfg!(target_arch = "x86_64"))?;
        let probe = |(offset, return_offset)| Self {
            function: function("malloc", Action::ACTION_RESULT, Owner::OWNER_NONE, None, Some(0)),
            address: image.loaded(extent.start + offset),
            placement: Placement {
                offset,
                emulated: true,
                arguments: [Some(results::REGISTER), None, None],
                return_offset,
            },
            returns: false,
            by_caller: false,
        };
        Some(results::find(&code)?.into_iter().map(probe).collect())
    }

    pub fn site(&self, cost_ns: u32) -> Site {
        let Function { action, owner, size, count, pointer, .. } = self.function;
        let register = |argument: Option<usize>| {
            argument.and_then(|at| self.placement.arguments[at]).unwrap_or(NO_REGISTER)
        };
        Site {
            address: self.address,
            cost_ns,
            action: action.0 as u8,
            owner: owner.0 as u8,
            size: register(size),
            count: register(count),
            pointer: register(pointer),
            return_offset: self.placement.return_offset,
            returns: self.returns.into(),
            by_caller: self.by_caller.into(),
            ..Default::default()
        }
    }
}

pub struct Plan {
    pub image: Image,
    pub probes: Vec<Probe>,
    pub missing: Vec<&'static str>,
    /// The functions that call the methods, where they are loaded.
    callers: Vec<(Range<u64>, &'static str)>,
    /// The methods that resize a chunk, and call the others to do so.
    pub resizers: [Range<u64>; 2],
}

impl Plan {
    /// With `reads_books`, the heap is glibc's and says by itself what has been freed.
    pub fn new(level: Level, image: Image, may_probe_returns: bool, reads_books: bool) -> Result<Self> {
        let binary = image.binary.clone();
        let symbols = binary.exports()?;
        let mut exports = symbols.functions();
        add_static_methods(&binary, &mut exports);
        let probe_as = |symbol: &str, function: Function| {
            Probe::new(function, &image, exports.get(symbol)?.clone(), may_probe_returns)
        };
        let (mut probes, mut missing) = (Vec::new(), Vec::new());
        // Probes either the functions, or where that is cheaper, the methods behind them.
        let mut add = |functions: &[Function], methods: &[&str], method: Function| {
            let direct: Vec<Option<Probe>> =
                functions.iter().map(|function| probe_as(function.name, *function)).collect();
            let behind: Option<Vec<Probe>> = methods.iter().map(|name| probe_as(name, method)).collect();
            let is_emulated = |probe: Option<&Probe>| probe.is_some_and(|probe| probe.placement.emulated);
            match behind.filter(|behind| is_emulated(behind.first()) && !is_emulated(direct[0].as_ref())) {
                Some(behind) => {
                    probes.extend(behind.into_iter().map(|probe| Probe { by_caller: true, ..probe }))
                }
                None => {
                    missing.extend(
                        functions
                            .iter()
                            .zip(&direct)
                            .filter(|(_, probe)| probe.is_none())
                            .map(|(function, _)| function.name),
                    );
                    probes.extend(direct.into_iter().flatten());
                }
            }
        };
        match level {
            Level::Malloc | Level::Leaks => add(&MALLOC, &[], MALLOC[0]),
            Level::Palloc => {
                add(&[&ALLOCATING[..], &OPTIONAL[..1]].concat(), &ALLOCATING_METHODS, in_context("palloc"));
                add(&[counted("pfree")], &FREEING_METHODS, counted("pfree"));
                add(&[&OTHERS[..], &OPTIONAL[1..]].concat(), &[], OTHERS[0]);
            }
        }
        if reads_books {
            probes.retain(|probe| probe.function.action != Action::ACTION_RELEASE);
            if let Some(at_results) =
                exports.get("malloc").and_then(|extent| Probe::at_results(&image, extent))
            {
                probes.retain(|probe| probe.function.name != "malloc");
                probes.extend(at_results);
            }
        }
        missing.retain(|name| OPTIONAL.iter().all(|optional| optional.name != *name));
        // Two names may be one function.
        probes.sort_by_key(|probe: &Probe| probe.address);
        probes.dedup_by_key(|probe| probe.address);

        let loaded = |symbol: &str| {
            exports.get(symbol).map(|extent| image.loaded(extent.start)..image.loaded(extent.end))
        };
        let callers = ALLOCATING
            .iter()
            .chain(&OPTIONAL[..1])
            .filter_map(|function| Some((loaded(function.name)?, function.name)))
            .collect();
        let resizers =
            ["AllocSetRealloc", "GenerationRealloc"].map(|symbol| loaded(symbol).unwrap_or_default());
        Ok(Self { callers, resizers, image, probes, missing })
    }

    /// Whether the blocks that `malloc` returns are seen.
    pub fn sees_blocks(&self) -> bool {
        self.probes.iter().any(|probe| probe.returns || probe.function.action == Action::ACTION_RESULT)
    }

    /// The function that a call to a method was made through, given where it returns to. That is
    /// either within the function, or just after a call to it, if it ended by jumping to the method.
    pub fn called_through(&self, probe: &Probe, returns_to: u64) -> &'static str {
        let after_call = self.image.in_file(returns_to);
        let called = self
            .image
            .binary
            .bytes_at(&(after_call.wrapping_sub(5)..after_call))
            .filter(|call| call[0] == 0xe8);
        let called = called.map(|call| returns_to.wrapping_add_signed((call.int(1) as i32).into()));
        let caller = self
            .callers
            .iter()
            .find(|(extent, _)| extent.contains(&returns_to) || called == Some(extent.start));
        caller.map_or(probe.function.name, |(_, name)| name)
    }
}
