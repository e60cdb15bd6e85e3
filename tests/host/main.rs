//! Tests against real PostgreSQL and real BPF. The truth comes from /proc, SQL or gdb.

mod calls;
mod experiments;
mod finding;
mod fleet;
mod growth;
mod incidents;
mod ledger;
mod recordings;
mod screen;
mod sessions;
#[path = "../support/mod.rs"]
mod support;
