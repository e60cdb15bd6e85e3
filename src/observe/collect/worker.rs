//! Runs jobs on threads of its own, and goes on if one of them panics or blocks.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use procfs::process::Process;

use crate::domain::threads::lock;

const BETWEEN_CHECKS: Duration = Duration::from_secs(1);
/// A job is blocked once its thread has used no CPU time at this many checks in a row.
const CHECKS_UNTIL_BLOCKED: u32 = 5;
/// A blocked thread cannot be ended, so only this many are left behind.
const MOST_BLOCKED: usize = 8;

pub enum Ending<Outcome> {
    Done(Outcome),
    Panicked,
    Blocked,
}

/// What a thread is doing.
struct ThreadStatus<Job> {
    thread_id: i32,
    /// Taking this away tells the thread that it has been replaced.
    job: Option<Job>,
    jobs_begun: u64,
}

struct Thread<Job> {
    status: Arc<Mutex<ThreadStatus<Job>>>,
    handle: JoinHandle<()>,
    /// Its count of jobs and its CPU time, at the last check.
    progress: (u64, u64),
    checks_without_progress: u32,
}

impl<Job> Thread<Job> {
    /// Takes its job away, if it has been stuck in that for several checks.
    fn take_job_if_blocked(&mut self) -> Option<Job> {
        let mut status = lock(&self.status);
        let stat = Process::myself().ok()?.task_from_tid(status.thread_id).ok()?.stat().ok()?;
        let now = (status.jobs_begun, stat.utime + stat.stime);
        let has_progressed = std::mem::replace(&mut self.progress, now) != now;
        self.checks_without_progress = if has_progressed { 0 } else { self.checks_without_progress + 1 };
        status.job.take_if(|_| self.checks_without_progress >= CHECKS_UNTIL_BLOCKED)
    }
}

pub struct Worker<Job, Outcome> {
    name: &'static str,
    work: fn(&Job) -> Outcome,
    jobs: mpsc::Sender<Job>,
    inbox: Arc<Mutex<mpsc::Receiver<Job>>>,
    outbox: mpsc::Sender<(Job, Ending<Outcome>)>,
    endings: mpsc::Receiver<(Job, Ending<Outcome>)>,
    threads: Vec<Thread<Job>>,
    wanted_threads: usize,
    blocked: Vec<(Job, JoinHandle<()>)>,
    outstanding: usize,
    checked: Instant,
}

impl<Job: Clone + Send + 'static, Outcome: Send + 'static> Worker<Job, Outcome> {
    pub fn new(name: &'static str, work: fn(&Job) -> Outcome) -> Self {
        let ((jobs, inbox), (outbox, endings)) = (mpsc::channel(), mpsc::channel());
        let mut worker = Self {
            name,
            work,
            jobs,
            inbox: Arc::new(Mutex::new(inbox)),
            outbox,
            endings,
            threads: Vec::new(),
            wanted_threads: 1,
            blocked: Vec::new(),
            outstanding: 0,
            checked: Instant::now(),
        };
        worker.start_thread();
        worker
    }

    fn start_thread(&mut self) {
        let status = Arc::new(Mutex::new(ThreadStatus { thread_id: 0, job: None, jobs_begun: 0 }));
        let (work, inbox, outbox, own_status) =
            (self.work, self.inbox.clone(), self.outbox.clone(), status.clone());
        let run = move || {
            lock(&own_status).thread_id = nix::unistd::gettid().as_raw();
            loop {
                let Ok(job) = lock(&inbox).recv() else { return };
                {
                    let mut status = lock(&own_status);
                    (status.job, status.jobs_begun) = (Some(job.clone()), status.jobs_begun + 1);
                }
                let ending =
                    catch_unwind(AssertUnwindSafe(|| work(&job))).map_or(Ending::Panicked, Ending::Done);
                if lock(&own_status).job.take().is_none() || outbox.send((job, ending)).is_err() {
                    return;
                }
            }
        };
        match thread::Builder::new().name(self.name.to_owned()).spawn(run) {
            Ok(handle) => {
                self.threads.push(Thread { status, handle, progress: (0, 0), checks_without_progress: 0 })
            }
            Err(error) => log::warn!("The {} waits for a thread: {error}.", self.name),
        }
    }

    /// From now on, so many jobs run at once.
    pub fn use_threads(&mut self, count: usize) {
        self.wanted_threads = count;
        (self.threads.len()..count).for_each(|_| self.start_thread());
    }

    pub fn send(&mut self, job: Job) {
        self.outstanding += usize::from(self.jobs.send(job).is_ok());
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// The jobs that were given up, and still have a thread waiting in them.
    pub fn blocked(&self) -> impl Iterator<Item = &Job> {
        self.blocked.iter().filter(|(_, thread)| !thread.is_finished()).map(|(job, _)| job)
    }

    /// Leaves a thread behind if it is blocked, and returns the job that it is blocked in.
    fn replace_if_blocked(&mut self) -> Option<Job> {
        self.blocked.retain(|(_, thread)| !thread.is_finished());
        self.use_threads(self.wanted_threads);
        if self.blocked.len() >= MOST_BLOCKED {
            return None;
        }
        let mut threads = self.threads.iter_mut().enumerate();
        let (at, job) = threads.find_map(|(at, thread)| Some((at, thread.take_job_if_blocked()?)))?;
        self.blocked.push((job.clone(), self.threads.remove(at).handle));
        self.start_thread();
        Some(job)
    }

    /// The next job to end, if one does before `deadline`.
    pub fn next(&mut self, deadline: Instant) -> Option<(Job, Ending<Outcome>)> {
        while self.outstanding > 0 {
            let wait = deadline.saturating_duration_since(Instant::now()).min(BETWEEN_CHECKS);
            let mut ended = self.endings.recv_timeout(wait).ok();
            if ended.is_none() && self.checked.elapsed() >= BETWEEN_CHECKS {
                self.checked = Instant::now();
                ended = self.replace_if_blocked().map(|job| (job, Ending::Blocked));
            }
            if ended.is_some() || Instant::now() >= deadline {
                self.outstanding -= usize::from(ended.is_some());
                return ended;
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jobs_after_a_panic_or_a_block_are_done() {
        let mut worker = Worker::new("test", |job: &&str| match *job {
            "panics" => panic!("on purpose"),
            "blocks" => loop {
                thread::park();
            },
            other => other.len(),
        });
        ["panics", "one", "blocks", "other"].into_iter().for_each(|job| worker.send(job));
        let endings = std::iter::from_fn(|| worker.next(Instant::now() + Duration::from_secs(180)));
        let endings = Vec::from_iter(endings.map(|(job, ending)| match ending {
            Ending::Done(length) => format!("{job}: {length}"),
            Ending::Panicked => format!("{job}: panicked"),
            Ending::Blocked => format!("{job}: blocked"),
        }));
        assert_eq!(endings, ["panics: panicked", "one: 3", "blocks: blocked", "other: 5"]);
        assert_eq!(Vec::from_iter(worker.blocked()), [&"blocks"]);
    }
}
