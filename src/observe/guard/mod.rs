//! The only code that acts on a backend: signals, and limits on its allocations.

pub mod keeper;
mod ration;
mod signal;

pub use self::{
    ration::{Keeper, Ration},
    signal::{Child, Expected, is_cancel_pending, private_bytes, restraint_for},
};
