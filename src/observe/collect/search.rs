//! Attaches to the cluster whenever it is up, and says why if that keeps failing.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Collector, PostmasterRun, Tracing};
use crate::{
    domain::{
        records::EventKind,
        text::{Text, counted},
    },
    observe::{
        inspect::Attachment,
        kernel::{Cgroups, cpu_time},
        stacks::Stacks,
        target::Postmaster,
    },
};

/// How often a cluster that is down or starting is looked at. A crash loop may leave it up for only a moment.
const BETWEEN_SEARCHES: Duration = Duration::from_millis(100);
/// A search reads every process's entry in /proc. The next waits this many times as long as that took.
const REST: u32 = 50;
/// A postmaster that is starting or dying may be unreadable for a moment, which is not worth a word.
const GRACE: Duration = Duration::from_secs(2);
const BETWEEN_FAILURES: Duration = Duration::from_secs(2);
/// Status entries that are missing for longer than this have probably failed their checks for good.
const LONGEST_START: Duration = Duration::from_secs(10);

impl Collector {
    pub(super) fn attach(&mut self, postmaster: Postmaster) -> Result<()> {
        let pid = postmaster.pid;
        let attachment = Attachment::new(postmaster, self.options.disclosure.clone())?;
        self.sampler.configure(attachment.for_hooks());
        self.sampler.follow(pid)?;
        log::debug!("postmaster {pid}: attached");
        self.options.target = self.options.target.following(&attachment.postmaster);
        let cgroups = Cgroups::of(pid);
        self.deaths.stopping = Default::default();
        let (earlier, in_log, victims) = self.deaths.earlier_kills(&attachment.postmaster);
        if in_log > earlier.len() {
            self.notify(format!(
                "The kernel's log has {}, older than those listed",
                counted(in_log - earlier.len(), "more OOM kill")
            ));
        }
        self.tick.events.extend(earlier);
        if let Some((cgroup, kills)) = cgroups.oom_kills()
            && self.run.is_none()
            && kills > victims as u64
        {
            self.notify(format!("The cgroup {cgroup} counts {} so far", counted(kills, "OOM kill")));
        }
        self.announce(EventKind::Attached { postmaster: pid });
        let mut stacks = Stacks::new(pid, attachment.server().file_name.clone());
        if self.options.guard.acts() {
            stacks.prepare();
        }
        self.run = Some(PostmasterRun { stacks, cgroups, attachment });
        (self.cluster.pid, self.cluster.up, self.surveyed) = (Some(pid), true, None);
        self.starting_since = None;
        self.tracing.iter_mut().for_each(Tracing::stop);
        Ok(())
    }

    /// How long until the next search, if the postmaster or its status entries are wanted.
    pub(super) fn until_search(&self) -> Option<Duration> {
        if self.cluster.up {
            self.starting_since.filter(|since| since.elapsed() < LONGEST_START).map(|_| BETWEEN_SEARCHES)
        } else if self.cluster.unreadable.is_some() {
            Some(BETWEEN_FAILURES)
        } else {
            Some((self.search_cost * REST).clamp(BETWEEN_SEARCHES, BETWEEN_FAILURES))
        }
    }

    /// Looks for whatever is wanted. Returns whether there is news that should not wait.
    pub(super) fn search(&mut self) -> bool {
        self.until_search().is_some()
            && if self.cluster.up { self.look_for_statuses() } else { self.look_for_postmaster() }
    }

    /// A postmaster makes its status entries soon after it starts, and anew after a crash. The hooks see no
    /// statement until they are told where those are. Returns whether they have come, gone or moved.
    pub(super) fn look_for_statuses(&mut self) -> bool {
        let Some(PostmasterRun { attachment, .. }) = &mut self.run else { return false };
        let before = attachment.status_address();
        attachment.renew_statuses();
        let address = attachment.status_address();
        self.starting_since = (address == 0).then(|| self.starting_since.unwrap_or_else(Instant::now));
        if address != before {
            self.sampler.configure(attachment.for_hooks());
            // What the last survey says of the shared memory no longer holds.
            self.surveyed = None;
        }
        address != before
    }

    /// Attaches to the cluster if it has come up. Returns whether there is news that should not wait.
    fn look_for_postmaster(&mut self) -> bool {
        let before = cpu_time(false);
        let found = self.options.target.find();
        self.search_cost = cpu_time(false) - before;
        let Err(error) = found.and_then(|found| found.map_or(Ok(()), |postmaster| self.attach(postmaster)))
        else {
            (self.failing_since, self.cluster.unreadable) = (None, None);
            return self.cluster.up;
        };
        let reason = Text::from(format!("{error:#}"));
        log::debug!("cannot attach: {reason}");
        let has_lasted = self.failing_since.get_or_insert_with(Instant::now).elapsed() >= GRACE;
        let is_news = has_lasted && self.cluster.unreadable.as_ref() != Some(&reason);
        if is_news {
            self.notify(format!("Cannot attach, and will keep trying: {reason}"));
            self.cluster.unreadable = Some(reason);
        }
        is_news
    }
}
