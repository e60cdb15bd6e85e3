//! Helpers for threads that lock and wait.

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::time::Instant;

/// Each thread that waits for several things has a small runtime of its own.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Sleeps until the deadline, or for ever if there is none.
pub async fn sleep_until_any(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Takes the lock even if a thread panicked while holding it, so that one panic does not cause more.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many threads share a long task. At most four, since the server may need the other CPUs.
pub fn for_long_task() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(4)
}
