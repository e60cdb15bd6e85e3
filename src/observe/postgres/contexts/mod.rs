//! Walks a backend's tree of memory contexts while the backend goes on changing it.

mod blocks;
mod calibrate;
mod census;
mod idents;
mod owners;
mod tally;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, ops::Range};

use rustc_hash::FxHashMap;

pub use self::{
    blocks::filled_blocks,
    calibrate::calibrate,
    census::{Census, Counted},
    owners::Owners,
};
use self::{
    blocks::{Header, measure},
    idents::IdentKind,
    tally::{Example, Tally},
};
use super::Offsets;
use crate::{
    domain::{
        records::{Contexts, Ident},
        sql::Literals,
        text::Text,
    },
    observe::process::{Fault, LONGEST_CONSTANT, Memory, retry},
};

/// The name of the root of every tree.
pub const ROOT_NAME: &str = "TopMemoryContext";
/// The name of every hash table's context. The table's own name is the context's ident.
const HASH_TABLE: &str = "dynahash";
/// A context's first chunk starts within this distance of it.
pub const FIRST_CHUNK_WITHIN: u64 = 512;
const DEEPEST: usize = 1 << 20;
const MOST_CACHED_NAMES: usize = 4096;
const MOST_IDENTS: usize = 12;
const LONGEST_IDENT: usize = 200;

/// The contexts that come and go with statements are first in the tree, so most torn walks end
/// early and cost little. These bound the attempts, and the contexts that failed ones may read.
const ATTEMPTS: u32 = 40;
const RETRIED_CONTEXTS: u64 = 100_000;

/// Finds a name in the server's binary, which saves reading the backend.
pub trait Constants {
    fn constant(&self, address: u64) -> Option<&[u8]>;
}

/// Reads the names of contexts.
pub struct Names<'a>(pub &'a dyn Constants);

impl Names<'_> {
    pub fn read(&self, memory: &mut impl Memory, address: u64) -> Result<Text, Fault> {
        let name = (self.0.constant(address))
            .map_or_else(|| memory.c_string(address, LONGEST_CONSTANT), |name| Ok(name.to_vec()))?;
        Fault::unless(
            (1..LONGEST_CONSTANT).contains(&name.len()) && !name.iter().any(u8::is_ascii_control),
            "a context's name is printable",
        )?;
        Ok(Text::from_c(&name))
    }
}

pub struct Walker<'a> {
    pub offsets: &'a Offsets,
    pub literals: Literals,
    pub names: Names<'a>,
    /// How much of a block the backend has really taken.
    pub weigh: &'a dyn Fn(Range<u64>) -> u64,
    /// The heap that grows by `brk`.
    pub heap: Range<u64>,
    /// A bound from the size of the address space. A walk whose contexts add up to more has read garbage.
    pub most_bytes: u64,
}

#[derive(Debug)]
pub struct Walk {
    pub contexts: Contexts,
    pub weight: u64,
    /// The address of the highest block in the heap, and its context's name.
    pub highest_block: Option<(u64, Text)>,
    /// The address of the name that every hash table's context has.
    pub dynahash: Option<u64>,
}

/// A context that is yet to be read, and what it must say of itself.
struct Expected {
    address: u64,
    parent: u64,
    previous: u64,
    first_sibling: u64,
    branch: Option<usize>,
}

#[derive(Default)]
struct Progress {
    tally: Tally,
    names_by_address: FxHashMap<u64, usize>,
    dynahash: Option<u64>,
    count: u64,
    bytes: u64,
    weight: u64,
    highest_block: Option<(u64, usize)>,
}

impl Walker<'_> {
    pub fn walk(&self, memory: &mut impl Memory, root: u64) -> Result<Walk, Fault> {
        let (mut attempts, mut wasted) = (0, 0);
        let progress = retry(memory, ATTEMPTS, |memory| {
            attempts += 1;
            Fault::unless(
                attempts <= 2 || wasted < RETRIED_CONTEXTS,
                "the tree holds still for long enough",
            )?;
            let mut progress = Progress::default();
            let outcome = self.visit_all(memory, root, &mut progress);
            wasted += progress.count;
            outcome.map(|()| progress)
        })?;
        let idents = self.idents(memory, &progress.tally);
        Ok(Walk {
            weight: progress.weight,
            highest_block: progress.highest_block.map(|(at, name)| (at, progress.tally.name(name).clone())),
            dynahash: progress.dynahash,
            contexts: Contexts::new(progress.tally.into_tree(), idents),
        })
    }

    fn visit_all(&self, memory: &mut impl Memory, root: u64, progress: &mut Progress) -> Result<(), Fault> {
        let mut stack =
            vec![Expected { address: root, parent: 0, previous: 0, first_sibling: root, branch: None }];
        while let Some(expected) = stack.pop() {
            let address = expected.address;
            let (header, branch) = self.visit(memory, &expected, progress)?;
            let (next, child) =
                (header.word(self.offsets.context_next), header.word(self.offsets.context_first_child));
            Fault::unless(next != expected.first_sibling && stack.len() < DEEPEST, "the tree has no cycle")?;
            Fault::unless(
                progress.bytes <= self.most_bytes && (address != root || next == 0),
                "the contexts fit the address space, under one root",
            )?;
            if next != 0 {
                stack.push(Expected { address: next, previous: address, ..expected });
            }
            if child != 0 {
                let branch = Some(branch);
                stack.push(Expected {
                    address: child,
                    parent: address,
                    previous: 0,
                    first_sibling: child,
                    branch,
                });
            }
        }
        Fault::unless(&**progress.tally.name(0) == ROOT_NAME, "the root is TopMemoryContext")
    }

    fn visit(
        &self,
        memory: &mut impl Memory,
        expected: &Expected,
        progress: &mut Progress,
    ) -> Result<(Header, usize), Fault> {
        let context = expected.address;
        progress.count += 1;
        let (header, usage, weight, highest) = retry(memory, 3, |memory| {
            let header = Header::read(memory, self.offsets, context)?;
            // New contexts go in at the front, so the first may have gained a neighbour.
            let in_place =
                expected.previous == 0 || header.word(self.offsets.context_previous) == expected.previous;
            Fault::unless(
                in_place && header.word(self.offsets.context_parent) == expected.parent,
                "a context links to its parent and its sibling",
            )?;
            let (mut weight, mut highest) = (0, None);
            let usage = measure(memory, self.offsets, &header, |block| {
                highest = highest.max(self.heap.contains(&block.start).then_some(block.start));
                weight += (self.weigh)(block);
            })?;
            Ok((header, usage, weight, highest))
        })?;

        let (name, ident) = self.name_and_ident(memory, &header, progress)?;
        progress.bytes += usage.total;
        progress.weight += weight;
        progress.highest_block = progress.highest_block.max(highest.map(|at| (at, name)));
        let example = ident.map(|ident| Example { bytes: usage.total, context, ident });
        Ok((header, progress.tally.add(expected.branch, name, &usage, example)))
    }

    /// Like PostgreSQL, this calls a hash table by its ident.
    fn name_and_ident(
        &self,
        memory: &mut impl Memory,
        header: &Header,
        progress: &mut Progress,
    ) -> Result<(usize, Option<u64>), Fault> {
        let (address, ident) = (
            header.word(self.offsets.context_name),
            Some(header.word(self.offsets.context_ident)).filter(|ident| *ident != 0),
        );
        let name = match progress.names_by_address.get(&address) {
            Some(name) => *name,
            None => {
                let name = progress.tally.name_number(self.names.read(memory, address)?);
                if progress.names_by_address.len() < MOST_CACHED_NAMES {
                    progress.names_by_address.insert(address, name);
                }
                name
            }
        };
        match ident {
            Some(table) if &**progress.tally.name(name) == HASH_TABLE => {
                progress.dynahash = Some(address);
                Ok((progress.tally.name_number(self.names.read(memory, table)?), None))
            }
            _ => Ok((name, ident)),
        }
    }

    /// An ident can be SQL, which is masked rightly only from its start. So one counts only if its
    /// context points to it both before and after it is read: freed memory could hold any text.
    fn idents(&self, memory: &mut impl Memory, tally: &Tally) -> Vec<Ident> {
        let mut examples = Vec::from_iter(tally.examples().filter(|(name, _)| IdentKind::of(name).is_some()));
        examples.sort_by_key(|(_, example)| Reverse(example.bytes));
        examples.truncate(MOST_IDENTS);
        let mut read_all = || -> Vec<Option<Vec<u8>>> {
            memory.refresh();
            let mut read = |example: &Example| {
                let header = Header::read(memory, self.offsets, example.context).ok()?;
                (header.word(self.offsets.context_ident) == example.ident
                    && header.word(self.offsets.context_parent) != 0)
                    .then_some(())?;
                memory.c_string(example.ident, LONGEST_IDENT).ok()
            };
            examples.iter().map(|(_, example)| read(example)).collect()
        };
        let (first, second) = (read_all(), read_all());
        itertools::izip!(&examples, first, second)
            .filter_map(|((name, example), first, second)| {
                let text = first.filter(|first| Some(first) == second.as_ref())?;
                let ident = match IdentKind::of(name)? {
                    IdentKind::Name => Text::from_c(&text),
                    IdentKind::Sql => self.literals.admit(&text),
                };
                Some(Ident { name: (*name).clone(), ident, bytes: example.bytes })
            })
            .collect()
    }
}
