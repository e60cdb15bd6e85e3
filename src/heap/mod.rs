//! The allocator behind PostgreSQL's contexts, and what it keeps after they let go.

mod glibc;

pub use glibc::Glibc;

use crate::{
    process::{Image, Mapping, Maps},
    recording::Pid,
};

/// By the start of their file names. Any of these takes malloc over from the C library.
const REPLACEMENTS: [(&str, &str); 3] =
    [("libjemalloc", "jemalloc"), ("libtcmalloc", "tcmalloc"), ("libmimalloc", "mimalloc")];

/// By a symbol that gives them away where they are linked into the server.
const LINKED: [(&str, &str); 3] =
    [("mallctl", "jemalloc"), ("tc_malloc", "tcmalloc"), ("malloc", "a built-in malloc")];

pub struct Allocator {
    pub name: &'static str,
    /// The binary that defines `malloc`.
    pub image: Option<Image>,
    /// Only glibc's can be read.
    pub books: Option<Glibc>,
}

impl Allocator {
    pub fn find(postmaster: Pid, maps: &Maps, server: &Image) -> Self {
        let library = |prefix: &str| maps.code().find(|code| code.file_name().starts_with(prefix));
        let open = |code: &Mapping| Image::open(postmaster, code).ok();
        let exports = server.binary.exports();

        if let Some((_, name)) = LINKED.iter().find(|(symbol, _)| exports.contains_key(symbol)) {
            return Self { name, image: Some(server.clone()), books: None };
        }
        for (prefix, name) in REPLACEMENTS.into_iter().chain([("ld-musl", "musl")]) {
            if let Some(code) = library(prefix) {
                return Self { name, image: open(code), books: None };
            }
        }
        match library("libc.so").or_else(|| library("libc-2.")).and_then(open) {
            Some(image) => Self { name: "glibc", books: Glibc::find(&image), image: Some(image) },
            None => Self { name: "an unknown allocator", image: None, books: None },
        }
    }
}
