//! What a recording says of kills that were in sight, and of what the guard did. Sizes are bytes.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Team;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Cancel,
    Terminate,
    /// Makes a statement's allocations fail.
    RefuseMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NearLimit,
    OverGuardLimit,
    KeptAfterCancel,
    GrewAfterCancel,
    /// It asked for one block that was larger than the room.
    WouldNotFit,
    /// Someone confirmed it on the screen.
    Asked,
}

/// Why a session is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restraint {
    NotTheCause,
    NothingToStop,
    Exempt,
    UnsafeKind,
    Wraparound,
    UnknownState,
    Committing,
    BeingStopped,
    MovedOn,
    NotPermitted,
}

impl Restraint {
    pub fn words(self) -> &'static str {
        match self {
            Self::NotTheCause => "PostgreSQL is not the cause",
            Self::NothingToStop => "no session holds enough for that to help",
            Self::Exempt => "its role or application is exempt",
            Self::UnsafeKind => "that kind of process cannot be signalled safely",
            Self::Wraparound => "its vacuum may be one that prevents wraparound",
            Self::UnknownState => "its state cannot be read",
            Self::Committing => "it is holding interrupts off, as during a commit",
            Self::BeingStopped => "it has been signalled already",
            Self::MovedOn => "it has moved on",
            Self::NotPermitted => "the kernel refused the signal, which takes CAP_KILL",
        }
    }
}

/// A kill is in sight.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    /// The limit at which the kernel kills, and the room under it.
    pub limit: u64,
    pub headroom: u64,
    pub culprit: Option<Team>,
    /// What the guard does once its line is reached, or would do if it were on.
    pub plan: Result<Action, Restraint>,
    pub is_guarded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intervention {
    pub action: Action,
    pub reason: Reason,
    /// The session, as it was just before.
    pub team: Team,
    /// The limit that `reason` is about: the kernel's, unless it is `--guard-limit`.
    pub limit: u64,
    /// The room under the kernel's.
    pub headroom: u64,
}
