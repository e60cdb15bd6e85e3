//! Pieces together why a process died, from signals, exits and the kernel's log.

mod stopping;

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use self::stopping::Stopping;
use super::{
    census::{Count, Surroundings},
    crash::{Crash, Fallen},
    processes::Processes,
};
use crate::{
    domain::{
        records::{Cause, Counters, Death, Event, EventKind, LastState, Pid, Sender},
        text::Text,
        units::Time,
    },
    observe::{
        kernel::{Clock, LoggedKill, OomLog, bpf},
        target::Postmaster,
    },
};

const MOST_LOGGED_KILLS: usize = 4096;
/// The postmaster and its logger live through a crash.
const SURVIVORS: usize = 2;
const MOST_EARLIER_KILLS: usize = 20;
/// A death waits at least this long, because the kernel logs its report after it has sent the signal.
pub const SHORTEST_WAIT: Duration = Duration::from_millis(200);
/// The longest that a death waits for the postmaster to end the other backends.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);
/// The postmaster gives its children five seconds to quit after a crash, and swap can slow their exits further.
const LONGEST_AFTERMATH: Duration = Duration::from_secs(15);
/// One of these starts when a primary or a standby is open again.
const SIGNS_OF_RECOVERY: [&str; 3] = ["walwriter", "autovacuum launcher", "walreceiver"];

struct Signal {
    number: i32,
    /// In nanoseconds since boot.
    at: u64,
    sender: Sender,
    from_kernel: bool,
    /// The OOM reaper may have emptied the victim before it runs again.
    counters: Counters,
}

pub struct Deaths {
    clock: Clock,
    log: Option<OomLog>,
    logged: Vec<LoggedKill>,
    signals: FxHashMap<Pid, Signal>,
    marked: FxHashSet<Pid>,
    last_states: FxHashMap<Pid, LastState>,
    /// Without hooks, exits are noticed in no order. These are the ones since the last tick.
    vanished: Vec<LastState>,
    /// The census that the hooks are sending; and the last one, with its victim and the time that it came.
    pub counting: Count,
    counted: Option<(Count, Pid, Instant)>,
    surroundings: Surroundings,
    /// That of the postmaster's present run.
    pub stopping: Stopping,
    /// The kernel's log has been accounted for up to this incident.
    last_incident: u64,
    crash: Option<Crash>,
    /// When the last crash that was no aftermath began, in nanoseconds since boot.
    last_crash: Option<u64>,
    /// The death that the cluster has yet to recover from: its time, and its nanoseconds since boot.
    down_since: Option<(Time, u64)>,
}

impl Deaths {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            log: None,
            logged: Vec::new(),
            signals: FxHashMap::default(),
            marked: FxHashSet::default(),
            last_states: FxHashMap::default(),
            vanished: Vec::new(),
            counting: Count::default(),
            counted: None,
            surroundings: Surroundings::default(),
            stopping: Stopping::default(),
            last_incident: 0,
            crash: None,
            last_crash: None,
            down_since: None,
        }
    }

    pub fn open_log(&mut self) -> Result<()> {
        self.log = Some(OomLog::open()?);
        Ok(())
    }

    fn read_log(&mut self) {
        self.logged.extend(self.log.iter_mut().flat_map(OomLog::read));
        self.logged.drain(..self.logged.len().saturating_sub(MOST_LOGGED_KILLS));
    }

    /// The latest incidents in the log whose victims had this postmaster's name, user and pod; how many such
    /// incidents there are; and how many victims.
    pub fn earlier_kills(&mut self, postmaster: &Postmaster) -> (Vec<Event>, usize, usize) {
        self.read_log();
        let alike = |kill: &LoggedKill| {
            kill.report.victim.name == postmaster.name
                && kill.uid.is_none_or(|uid| uid == postmaster.uid)
                && kill.pod_uid == postmaster.pod_uid
        };
        let kills = self.logged.extract_if(.., |kill| alike(kill) && self.crash.is_none()).collect_vec();
        let victims = kills.len();
        let unknown = kills.into_iter().filter(|kill| kill.incident > self.last_incident);
        let incidents = unknown.unique_by(|kill| kill.incident).collect_vec();
        let count = incidents.len();
        let events = incidents.into_iter().tail(MOST_EARLIER_KILLS).map(|kill| Event {
            at: self.clock.at(kill.nanoseconds_since_boot),
            what: EventKind::EarlierKill(Box::new(kill.into_report())),
        });
        (events.collect(), count, victims)
    }

    pub fn note_surroundings(&mut self, surroundings: Surroundings) {
        if self.crash.is_none() && self.counted.is_none() {
            self.surroundings = surroundings;
        }
    }

    pub fn note_census(&mut self, victim: Pid) {
        let count = std::mem::take(&mut self.counting);
        self.counted.get_or_insert((count, victim, Instant::now()));
    }

    pub fn note_kill(&mut self, kill: &bpf::kill) {
        let signal = Signal {
            number: kill.header.detail as i32,
            at: kill.header.at,
            sender: Sender {
                pid: kill.sender,
                name: Text::from_c(&kill.sender_name),
                is_oom_daemon: kill.from_oom_daemon != 0,
            },
            from_kernel: kill.from_kernel != 0,
            counters: kill.process.update(&Counters::default()),
        };
        // The first SIGKILL is the one that counts.
        if self.signals.get(&kill.header.pid).is_none_or(|earlier| earlier.number != libc::SIGKILL) {
            self.signals.insert(kill.header.pid, signal);
        }
    }

    pub fn note_victim(&mut self, pid: Pid) {
        self.marked.insert(pid);
    }

    pub fn note_last_state(&mut self, state: LastState) {
        self.last_states.insert(state.pid, state);
    }

    /// `wait_status` is unknown where the exit itself was not seen.
    pub fn note_exit(
        &mut self,
        pid: Pid,
        wait_status: Option<i32>,
        nanoseconds: u64,
        processes: &Processes,
        postmaster: Option<Pid>,
    ) {
        let at = self.clock.at(nanoseconds);
        let (sent, captured) = (self.signals.remove(&pid), self.last_states.remove(&pid));
        let signal = match wait_status {
            Some(status) => libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)),
            None => {
                self.read_log();
                self.logged.iter().any(|kill| kill.report.victim.pid == pid).then_some(libc::SIGKILL)
            }
        };
        // After a crash, the postmaster kills the backends that are slow to quit.
        let is_straggler = self.down_since.is_some()
            && sent.as_ref().is_some_and(|sent| Some(sent.sender.pid) == postmaster);
        let (Some(signal), false) = (signal, is_straggler) else {
            match (&mut self.crash, captured) {
                (Some(crash), Some(state)) => drop(crash.members.insert(pid, state)),
                (None, None) if wait_status.is_none() => {
                    self.vanished.extend(processes.get(pid).map(|process| process.last_state()))
                }
                _ => {}
            }
            return;
        };

        let Some(mut victim) = captured.or_else(|| processes.get(pid).map(|process| process.last_state()))
        else {
            return;
        };
        let sent = sent.filter(|sent| sent.number == signal);
        if let Some(sent) = sent.as_ref().filter(|sent| sent.counters.private() > victim.counters.private()) {
            victim.counters = sent.counters;
        }
        let cause = match signal {
            // This is provisional. It becomes `Killed` unless the kernel's mark or its log confirms it.
            libc::SIGKILL if sent.as_ref().is_none_or(|sent| sent.from_kernel) => Cause::OomKill,
            libc::SIGKILL if sent.as_ref().is_some_and(|sent| sent.sender.is_oom_daemon) => Cause::OomKill,
            libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP => Cause::Killed,
            _ => Cause::Crash,
        };
        let crash = self.crash.get_or_insert_with(|| {
            let states = processes.iter().map(|process| process.last_state()).chain(self.vanished.drain(..));
            let members = states.map(|state| (state.pid, state)).collect();
            Crash {
                noticed: Instant::now(),
                last_noticed: Instant::now(),
                fallen: Vec::new(),
                members,
                took_postmaster: false,
                stop: None,
                is_aftermath: true,
            }
        });
        let was_doomed = self.last_crash.is_some_and(|crashed| {
            Duration::from_nanos(nanoseconds.saturating_sub(crashed)) < LONGEST_AFTERMATH
                && processes.get(pid).is_some_and(|process| process.started < crashed)
        });
        if crash.is_aftermath && (!was_doomed || Some(pid) == postmaster) {
            (crash.is_aftermath, self.last_crash) = (false, Some(nanoseconds));
        }
        crash.last_noticed = Instant::now();
        crash.members.insert(pid, victim.clone());
        if Some(pid) == postmaster {
            (crash.took_postmaster, crash.stop) = (true, self.stopping.behind_kill_at(at));
        }
        let signalled = sent.as_ref().map_or(nanoseconds, |sent| sent.at);
        let death = Death {
            cause,
            signal: Some(signal),
            sender: sent.map(|sent| sent.sender),
            victim,
            ..Death::default()
        };
        crash.fallen.push(Fallen { signalled, exited: at, death });
        self.down_since.get_or_insert((at, nanoseconds));
    }

    pub fn is_pending(&self) -> bool {
        self.crash.is_some()
    }

    /// Takes a crash's kills out of the log. Returns the first of its first incident, whose victim may be another
    /// program, and the processes of the cluster that are named.
    fn take_logged(&mut self, crash: &Crash) -> (Option<LoggedKill>, Vec<Pid>) {
        self.read_log();
        let has_fallen = |pid: Pid| crash.fallen.iter().any(|fallen| fallen.killed_pids().contains(&pid));
        // A pid is used again, so only each one's latest kill counts.
        let ours = self.logged.iter().rev().filter(|kill| has_fallen(kill.report.victim.pid));
        let ours =
            ours.unique_by(|kill| kill.report.victim.pid).map(|kill| (kill.incident, kill.report.victim.pid));
        let (incidents, pids): (Vec<u64>, Vec<Pid>) = ours.unzip();
        self.last_incident = incidents.iter().copied().fold(self.last_incident, u64::max);
        let kills = self.logged.extract_if(.., |kill| incidents.contains(&kill.incident)).collect_vec();
        (kills.into_iter().next(), pids)
    }

    /// The events of the deaths about which nothing more is awaited, and of the recovery from them. With
    /// `closing`, nothing is awaited.
    pub fn take_events(&mut self, processes: &Processes, closing: bool) -> Vec<Event> {
        let is_dying = self
            .signals
            .iter()
            .any(|(pid, sent)| sent.number == libc::SIGKILL && processes.get(*pid).is_some());
        let is_complete = |crash: &mut Crash| {
            let lingering = crash.members.keys().filter(|pid| processes.get(**pid).is_some()).count();
            let wait = match lingering {
                // A victim that is slow to exit belongs with the others, as its census does.
                _ if is_dying || crash.last_noticed.elapsed() < SHORTEST_WAIT => LONGEST_AFTERMATH,
                0..=SURVIVORS => SHORTEST_WAIT,
                _ => LONGEST_WAIT,
            };
            closing || crash.noticed.elapsed() >= wait
        };
        self.vanished.clear();
        let mut events = Vec::new();
        if let Some(crash) = self.crash.take_if(is_complete) {
            let (kill, logged) = self.take_logged(&crash);
            let is_confirmed = |pid| self.marked.contains(&pid) || logged.contains(&pid);
            let counted = self.counted.take().map(|(count, victim, _)| (count, victim));
            events = crash.conclude(is_confirmed, kill, counted, &self.surroundings);
            self.marked.retain(|pid| processes.get(*pid).is_some());
        }
        // The victim of a census may have been another program, whose death took none of the cluster's.
        self.counted.take_if(|(.., at)| self.crash.is_none() && !is_dying && at.elapsed() >= LONGEST_WAIT);

        if let (Some((since, nanoseconds)), None) = (self.down_since, &self.crash) {
            let newcomers = processes.iter().filter(|process| process.started > nanoseconds);
            let signs = newcomers
                .map(|process| &process.now)
                .filter(|backend| SIGNS_OF_RECOVERY.iter().any(|kind| backend.session.is(kind)));
            if let Some(at) = signs.map(|backend| backend.born.at).min() {
                events.push(Event { at, what: EventKind::Recovered { since } });
                self.down_since = None;
            }
        }
        events
    }
}

#[cfg(test)]
mod tests;
