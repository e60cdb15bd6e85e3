//! Tests against real PostgreSQL and real BPF. The truth comes from /proc, SQL or gdb.

mod allocators;
mod archive;
mod calls;
mod causes;
mod experiments;
mod finding;
mod fleet;
mod growth;
mod guard;
mod incidents;
mod leaks;
mod ledger;
mod outputs;
mod page;
mod patroni;
mod plans;
mod platforms;
mod recordings;
mod regression;
mod reports;
mod screen;
mod secrets;
mod sessions;
mod sizing;
mod statements;
#[path = "../support/mod.rs"]
mod support;
mod trust;
