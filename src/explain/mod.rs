//! Turns ticks into the state of the cluster, and that into findings. It does no I/O and draws nothing.

pub mod blame;
pub mod causes;
pub mod findings;
pub mod guard;
pub mod model;
pub mod sizing;
