//! Findings from what has already gone wrong: deaths and failed allocations.

use itertools::Itertools;

use super::{
    Finding, Severity, Subject,
    kubernetes::stop_remedy,
    verdict::{Diagnosis, Verdict},
};
use crate::{
    domain::{
        records::{Cause, LastState},
        text::or_blank,
        units::{Time, size, span},
    },
    explain::{
        blame::{Blame, Holder},
        causes::{Account, Evidence},
        model::PostMortem,
    },
};

pub(super) const OOM_KILL: &str = "oom-kill";
pub(super) const IDS: [&str; 4] = [OOM_KILL, "killed", "crash", "failed-allocation"];

impl PostMortem {
    /// What happened, in one sentence without its full stop.
    pub fn headline(&self) -> String {
        let (death, victim) = (&self.death, &self.death.victim);
        let name = format!("{} {}", victim.session.kind.as_deref().unwrap_or("process"), victim.pid);
        let signal = death
            .signal
            .and_then(|number| nix::sys::signal::Signal::try_from(number).ok())
            .map_or("a signal", |signal| signal.as_str());
        let sender = death
            .sender
            .as_ref()
            .map_or_else(String::new, |sender| format!(" from {} (pid {})", sender.name, sender.pid));
        let more = if self.further_deaths > 0 {
            format!(" and {} more", self.further_deaths)
        } else {
            String::new()
        };
        match death.cause {
            Cause::OomKill if death.is_by_oom_daemon() => {
                format!("Short of memory, {signal}{sender} killed {name}{more}")
            }
            Cause::OomKill => format!("The OOM killer took {name}{more}"),
            Cause::Killed if let Some(stop) = death.stop => {
                let waited = (stop.signal != libc::SIGKILL)
                    .then(|| format!(", {} after asking it to stop", span(self.at.since(stop.at))));
                format!("{} killed the container with {name}{more}{}", stop.stopper(), or_blank(waited))
            }
            Cause::Killed
                if let Some(first) = death.sender.as_ref().filter(|_| death.ended_with_container) =>
            {
                format!(
                    "The container's first process, {} (pid {}), ended and took {name}{more}",
                    first.name, first.pid
                )
            }
            Cause::Killed => format!("{signal}{sender} killed {name}{more}"),
            Cause::Crash => format!("{signal}{sender} crashed {name}{more}"),
        }
    }

    pub fn finding(&self) -> Finding {
        let victim = &self.death.victim;
        let plain = |id, remedy: &str| {
            Finding {
                id,
                severity: Severity::Warning,
                pids: vec![victim.pid],
                bytes: victim.counters.private(),
                summary: self.headline(),
                evidence: vec![format!("At {}; the post-mortem has the details", self.at)],
                statements: victim.query.iter().cloned().collect(),
                remedy: remedy.to_owned(),
                at: self.at,
                ..Finding::default()
            }
            .about(victim)
        };
        match self.death.cause {
            Cause::OomKill => self.with_blame(plain(OOM_KILL, "")),
            Cause::Killed if let Some(stop) = &self.death.stop => {
                plain("killed", &stop_remedy(stop, self.at.since(stop.at)))
            }
            Cause::Killed if self.death.ended_with_container => {
                plain("killed", "This was not the OOM killer. That program's own log says why it ended.")
            }
            Cause::Killed => plain(
                "killed",
                "This was not the kernel's OOM killer. SIGKILL restarts the whole cluster: use \
                 pg_terminate_backend instead, and have any OOM daemon spare PostgreSQL.",
            ),
            Cause::Crash => {
                plain("crash", "This was not the OOM killer. The server's log and a core dump say more.")
            }
        }
    }

    fn with_blame(&self, finding: Finding) -> Finding {
        let blame = Blame::of(self);
        let Verdict { summary, remedy, cause, setting } = Verdict::of(&blame, self);
        let culprits = blame.culprits.iter().flat_map(|share| match &share.holder {
            Holder::Sessions(group) if blame.pid().is_none() => &group.pids[..],
            _ => &[],
        });
        let one = blame.team().map(|team| team.state.pid);
        let queries = blame.culprits.iter().filter_map(|share| share.team()?.state.query.clone());
        // Kills that are no session's fault are repeats if the same party is to blame.
        let finding = match blame.team() {
            Some(team) => finding.about(&team.state),
            None => {
                let party = blame.culprits.first().map_or("", |share| share.holder.kind());
                Finding { subject: Subject::Party(party), who: None, query_id: None, ..finding }
            }
        };
        Finding {
            cause,
            severity: Severity::Critical,
            pids: one.into_iter().chain(culprits.copied()).chain(finding.pids).unique().collect(),
            bytes: finding.bytes.max(self.limit().unwrap_or(0)),
            summary: format!("{}. {summary}", finding.summary),
            statements: queries.unique().take(3).collect(),
            setting,
            remedy,
            ..finding
        }
    }
}

pub(super) fn failed_allocation(at: Time, bytes: u64, backend: &LastState) -> Finding {
    let Diagnosis { holder, remedy, setting, cause } =
        Diagnosis::of(&Account::of(Evidence::of_last_state(backend)));
    let held = backend.counters.private();
    let finding = Finding {
        id: "failed-allocation",
        cause,
        severity: Severity::Warning,
        pids: vec![backend.pid],
        bytes: held.saturating_add(bytes),
        summary: format!(
            "Backend {} was refused {} while it held {}{holder}",
            backend.pid,
            size(bytes),
            size(held)
        ),
        evidence: vec![format!(
            "At {at}; the statement fails with \"out of memory\", and the server stays up"
        )],
        statements: backend.query.iter().cloned().collect(),
        setting,
        remedy,
        ..Finding::default()
    };
    finding.about(backend)
}
