//! What a recording says of things that happened once.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Alarm, Census, ContainerStop, ContextTotal, Counters, Execution, Intervention, Ledger, Pid, Profile,
    Program, QueryId, Session, Settings, Tags, Team, is_default,
};
use crate::domain::{text::Text, units::Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub what: EventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Attached {
        postmaster: Pid,
    },
    PostmasterExited {
        postmaster: Pid,
    },
    /// The cluster takes connections again after the death at `since`.
    Recovered {
        since: Time,
    },
    Death(Box<Death>),
    /// An OOM kill from before tracing began, out of the kernel's log.
    EarlierKill(Box<OomReport>),
    FailedAllocation {
        bytes: u64,
        backend: Box<LastState>,
    },
    Alarm(Box<Alarm>),
    Intervention(Box<Intervention>),
    /// The statement or session that the guard last signalled in this backend has ended.
    Freed {
        pid: Pid,
        bytes: u64,
    },
    ContainerStop(ContainerStop),
    Notice(Text),
}

impl EventKind {
    /// The session that an alarm or an intervention is about.
    pub fn team(&self) -> Option<&Team> {
        match self {
            Self::Alarm(alarm) => alarm.culprit.as_ref(),
            Self::Intervention(intervention) => Some(&intervention.team),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// By the kernel, or by a daemon such as systemd-oomd.
    OomKill,
    #[default]
    Killed,
    Crash,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub cause: Cause,
    pub signal: Option<i32>,
    /// Who sent the signal; for an OOM kill, whose allocation set it off.
    pub sender: Option<Sender>,
    pub victim: LastState,
    /// The largest of the other processes, as the postmaster ended them. Only the first death of
    /// a crash has them.
    pub others: Option<Vec<LastState>>,
    pub kernel: Option<OomReport>,
    /// How many more processes the same kill took.
    pub also_killed: Option<u64>,
    /// Only an OOM kill has this.
    pub census: Option<Box<Census>>,
    /// Set where the SIGKILL was a container runtime's.
    pub stop: Option<ContainerStop>,
    /// The `sender` was the container's first process, with whose end the kernel ends all the others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended_with_container: bool,
    /// `memory.oom.group` made the kill take the postmaster too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_group_kill: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_pod: bool,
}

impl Death {
    pub fn is_by_oom_daemon(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| sender.is_oom_daemon)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub pid: Pid,
    pub name: Text,
    /// It kills processes when memory is short, before the kernel would.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_oom_daemon: bool,
}

/// The state of a process at the instant that it died, or that an allocation failed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastState {
    pub pid: Pid,
    pub session: Session,
    pub state: Option<Text>,
    pub query: Option<Text>,
    #[serde(rename = "queryid")]
    pub query_id: Option<QueryId>,
    pub counters: Counters,
    pub oom_score_adj: i32,
    pub contexts: Vec<ContextTotal>,
    /// Set where the walk at that instant was cut short or failed: the contexts are from this time.
    pub contexts_from: Option<Time>,
    /// From its last inspection.
    pub ledger: Option<Arc<Ledger>>,
    #[serde(default, skip_serializing_if = "Tags::is_empty")]
    pub tags: Tags,
    /// The last reading of its statement, and the code that grew that.
    pub execution: Option<Arc<Execution>>,
    pub profile: Option<Profile>,
    pub settings: Option<Settings>,
}

impl LastState {
    pub fn is_active(&self) -> bool {
        self.state.as_deref() == Some("active")
    }

    /// Whether its contexts are from that very instant.
    pub fn has_all_contexts(&self) -> bool {
        self.contexts_from.is_none() && !self.contexts.is_empty()
    }
}

/// The kernel's own account of an OOM kill.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OomReport {
    pub victim: OomTask,
    pub invoked_by: Option<Text>,
    /// The cgroup whose limit was hit. Without one, the host ran out.
    pub cgroup: Option<Text>,
    pub limit: Option<u64>,
    /// The largest candidates by private memory, where the kernel listed them.
    pub tasks: Vec<OomTask>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OomTask {
    pub pid: Pid,
    pub name: Text,
    /// Resident memory, swap and page tables together, which is what the kernel scores.
    pub weight: u64,
    /// Anonymous memory and swap together, if the kernel's report has them.
    pub private: Option<u64>,
    pub oom_score_adj: i32,
    /// Whether it is known to be one of the cluster's processes.
    pub ours: bool,
}

impl OomTask {
    pub fn as_program(&self) -> Program {
        Program::of_one(self.name.clone(), self.pid, self.private.unwrap_or(self.weight), 0)
    }
}
