//! The words, marks and column titles that a report does not take for granted.

use super::{Document, figures::COLUMNS};

const WORDS: [(&str, &str); 6] = [
    ("backend", "One of PostgreSQL's processes, usually that of one connection"),
    ("context", "One of the named pools in which a backend takes memory, and frees it all at once"),
    ("ledger", "An account of memory in which every byte counts once, unlike in a sum of RSS"),
    ("retained", "Freed by PostgreSQL, and kept by the allocator for the same backend to reuse"),
    ("~", "An estimate, or a figure from an inspection that is out of date"),
    ("?", "As a figure, unknown. In a statement, a value that was masked"),
];

/// The columns that are not a backend's.
const TITLES: [(&str, &str); 12] = [
    ("AT ONCE", "The most that all its sessions had together, or its largest statement if that is more"),
    ("PEAK", "The most at any instant. A statement's counts from where its backend was as it began"),
    ("MEAN", "The mean of the peaks of a statement's runs"),
    ("LEFT", "What the largest run left in its backend when it ended"),
    ("TEMP", "Temporary files"),
    ("RUNS", "The runs that grew a backend by a megabyte or so. Smaller ones are not seen"),
    ("HELD BY", "The context or library that took most of the largest run's peak"),
    ("OVER TIME", "The peaks of its runs, from the report's start to its end"),
    ("QUERY ID", "As queryid in pg_stat_statements"),
    ("ALLOWED", "What work_mem and hash_mem_multiplier let the node take"),
    ("SCORE", "What the OOM killer counts against the process"),
    ("ADJ", "Its oom_score_adj"),
];

/// What text has room to explain.
const LEAST_OBVIOUS: [&str; 6] = ["context", "ledger", "~", "?", "LEFT", "PGTBL"];

pub fn meaning(term: &str) -> Option<&'static str> {
    terms().find(|(known, _)| *known == term).map(|(_, meaning)| meaning)
}

fn terms() -> impl Iterator<Item = (&'static str, &'static str)> {
    let of_backends = COLUMNS
        .iter()
        .filter(|column| ["PRIVATE", "CONTEXTS", "OTHER", "PGTBL", "RSS"].contains(&column.title));
    WORDS.into_iter().chain(TITLES).chain(of_backends.map(|column| (column.title, column.help)))
}

pub fn document(is_whole: bool) -> Document {
    let mut document = Document::default();
    document.section("terms", "Terms");
    let listed = terms().filter(|(term, _)| is_whole || LEAST_OBVIOUS.contains(term));
    document.facts(listed.map(|(term, meaning)| (term, Some(meaning.to_owned()))));
    document
}
