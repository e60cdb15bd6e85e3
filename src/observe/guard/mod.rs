//! The only code that acts on a backend: signals, and as a last resort a limit on its allocations.

pub mod ration;
mod signal;

pub use self::{
    ration::Ration,
    signal::{Child, Expected, is_cancel_pending, private_bytes, restraint_for},
};
