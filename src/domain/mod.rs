//! The words that every layer shares. Nothing here touches a file, a process or a terminal.

pub mod guard;
pub mod records;
pub mod sql;
pub mod text;
pub mod threads;
pub mod units;
