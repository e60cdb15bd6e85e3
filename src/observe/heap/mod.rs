//! The allocator behind PostgreSQL's contexts, and what it keeps after they let go.

mod audit;
mod books;
mod extents;
mod glibc;
mod jemalloc;
mod tcmalloc;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Context, Result};

pub use self::{books::Books, glibc::Glibc};
use crate::{
    domain::records::{GLIBC, JEMALLOC, Pid, TCMALLOC},
    observe::process::{Image, Maps, Memory},
};

const UNKNOWN: &str = "an unknown allocator";
/// By the start of the name of the library that defines `malloc`.
const LIBRARIES: [(&str, &str); 6] = [
    ("libjemalloc", JEMALLOC),
    ("libtcmalloc", TCMALLOC),
    ("libmimalloc", "mimalloc"),
    ("ld-musl", MUSL),
    ("libc.so.", GLIBC),
    ("libc-2.", GLIBC),
];
const MUSL: &str = "musl";
/// By a symbol that gives them away where they are linked into the server.
const LINKED: [(&str, &str); 3] =
    [("mallctl", JEMALLOC), ("tc_malloc", TCMALLOC), ("malloc", "a built-in malloc")];

pub struct Allocator {
    pub name: &'static str,
    /// The binary that defines `malloc`.
    pub image: Option<Image>,
    pub books: Option<Books>,
}

impl Allocator {
    /// `known` is an allocation of the postmaster's, by which an allocator's books can be recognised.
    pub fn find(
        postmaster: Pid,
        memory: &mut impl Memory,
        maps: &Maps,
        server: &Image,
        known: &Range<u64>,
    ) -> Self {
        let (name, image) =
            behind_malloc(postmaster, memory, maps, server).unwrap_or_else(|error| (UNKNOWN, Err(error)));
        let log_failure = |error: &anyhow::Error| log::debug!("postmaster {postmaster}: {name}: {error:#}");
        let image = image.inspect_err(log_failure).ok();
        let books = image
            .as_ref()
            .and_then(|image| Books::find(name, image, memory, known).inspect_err(log_failure).ok());
        Self { name, image, books }
    }
}

/// The allocator's name and binary. Any preloaded library may take malloc over, so this looks where the
/// server's calls really go.
fn behind_malloc(
    postmaster: Pid,
    memory: &mut impl Memory,
    maps: &Maps,
    server: &Image,
) -> Result<(&'static str, Result<Image>)> {
    let exports = server.binary.exports()?;
    let functions = exports.functions();
    if let Some((_, name)) = LINKED.iter().find(|(symbol, _)| functions.contains_key(symbol)) {
        return Ok((name, Ok(server.clone())));
    }
    let slot = server.binary.import_slot(&exports, "malloc").context("the server does not import malloc")?;
    let code = maps.containing(memory.word(server.loaded(slot))?).context("malloc is not mapped")?;
    let name = match LIBRARIES.iter().find(|(prefix, _)| code.file_name().starts_with(prefix)) {
        Some((_, name)) => name,
        // Outside Alpine, musl's file has this name. glibc's always has a version after it.
        None if code.file_name() == "libc.so" => MUSL,
        None => UNKNOWN,
    };
    log::debug!("postmaster {postmaster}: malloc is in {}, which is {name}", code.path);
    Ok((name, Image::open(postmaster, code, server.binary.budget())))
}
