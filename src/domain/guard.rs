//! What passes between the collector, which measures and signals, and the policy that chooses. Sizes are bytes.

use std::time::Duration;

use super::{
    records::{Action, Pid, Reason, Restraint, Session},
    text::Text,
    units::Time,
};

/// What the user has asked for. By default the guard only warns.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub acts_near_limit: bool,
    pub session_limit: Option<u64>,
    pub exempt_roles: Vec<String>,
    pub exempt_applications: Vec<String>,
}

impl Rules {
    pub fn acts(&self) -> bool {
        self.acts_near_limit || self.session_limit.is_some()
    }

    pub fn exempts(&self, session: &Session) -> bool {
        let is_among = |names: &[String], name: &Option<Text>| {
            name.as_deref().is_some_and(|name| names.iter().any(|listed| listed == name))
        };
        is_among(&self.exempt_roles, &session.user)
            || is_among(&self.exempt_roles, &session.role)
            || is_among(&self.exempt_applications, &session.application)
    }
}

/// One reading of the limit at which the kernel kills, and of who holds the memory under it.
#[derive(Clone, Debug, Default)]
pub struct Pressure {
    /// Since boot.
    pub at: Duration,
    pub limit: u64,
    pub headroom: u64,
    /// What other programs and the kernel have under the limit.
    pub outside: u64,
    /// What the cluster's processes have between them, apart from `holders`, with all of their page tables.
    pub scattered: u64,
    /// The sessions that hold more than a connection does, the largest first.
    pub holders: Vec<Holder>,
}

impl Pressure {
    pub fn holder(&self, pid: Pid) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.pid == pid)
    }
}

/// A session, with its parallel workers.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub pid: Pid,
    pub bytes: u64,
    /// The parts of that which it had before its statement, and which are dynamic shared memory.
    pub kept: u64,
    pub dynamic_shared: u64,
    /// The largest block that its statement has taken at one stroke, other than a buffer that has grown since.
    pub large_block: u64,
    /// The most that one of its aggregates has gathered. The result will be a copy of that.
    pub aggregate_state: u64,
    /// The start of the statement that it runs.
    pub statement: Option<Time>,
    pub restraint: Option<Restraint>,
    pub attempt: Option<Attempt>,
}

/// The last thing that the guard did to a session, and how things stood then.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub action: Action,
    pub at: Duration,
    pub statement: Option<Time>,
    pub bytes: u64,
    pub headroom: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub pid: Pid,
    pub action: Action,
    pub reason: Reason,
}

/// Who is bringing a kill about, and what can be done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outlook {
    pub culprit: Option<Pid>,
    pub plan: Result<Action, Restraint>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    pub is_kill_in_sight: bool,
    /// Set when that is news.
    pub alarm: Option<Outlook>,
    pub order: Option<Order>,
    /// The backends that are to be refused any block that would not fit, and how much each may still take.
    pub caps: Vec<(Pid, u64)>,
}

pub trait Policy {
    /// It is given every reading, in order.
    fn decide(&mut self, pressure: &Pressure) -> Decision;
}
