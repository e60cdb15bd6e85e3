//! Everything that touches the kernel or another process. What it learns leaves as ticks.

pub mod calls;
pub mod collect;
pub mod guard;
pub mod heap;
pub mod inspect;
pub mod kernel;
pub mod postgres;
pub mod process;
pub mod stacks;
pub mod target;
