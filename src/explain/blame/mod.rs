//! Who was to blame for an OOM kill, by the shares of the limit at that instant.

mod shares;
#[cfg(test)]
mod tests;

use itertools::Itertools;

pub use self::shares::{Holder, Share};
use crate::{
    domain::{
        records::{Pid, Team},
        units::Total,
    },
    explain::{
        causes::{Account, Evidence},
        model::PostMortem,
    },
};

/// Shared memory is meant to be large. It is blamed only if it has most of the limit, and this many times as
/// much as any other party.
const SHARED_ALLOWANCE: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party {
    /// One backend with its parallel workers.
    Backend,
    /// Several backends, for one cause.
    AlikeBackends,
    /// Backends for several causes, none of which had much of their memory.
    VariousBackends,
    SharedMemory,
    /// A parallel statement, or files in tmpfs.
    UnknownSharedMemory,
    PageTables,
    Outsiders,
}

pub struct Blame {
    pub party: Party,
    /// The whole account, and the party's shares of it. The largest first.
    pub shares: Vec<Share>,
    pub culprits: Vec<Share>,
}

impl Team {
    pub fn account(&self) -> Account<'_> {
        Account::of(Evidence { shared: self.dynamic_shared, ..Evidence::of_last_state(&self.state) })
    }
}

impl Share {
    /// The largest of its sessions.
    pub fn team(&self) -> Option<&Team> {
        if let Holder::Sessions(group) = &self.holder { Some(&group.largest) } else { None }
    }

    /// What most of its sessions' memory is for.
    pub fn holds(&self) -> Option<String> {
        Some(self.team()?.account().parts.first()?.kind().1)
    }
}

pub fn bytes_of(shares: &[Share]) -> u64 {
    shares.iter().map(|share| share.bytes).total()
}

impl Blame {
    pub fn of(post_mortem: &PostMortem) -> Self {
        Self::among(shares::shares(post_mortem))
    }

    fn among(shares: Vec<Share>) -> Self {
        let those = |is_among: fn(&Holder) -> bool| {
            shares.iter().filter(|share| is_among(&share.holder)).cloned().collect_vec()
        };
        let (processes, outsiders) = (those(Holder::is_process_of_cluster), those(Holder::is_outsider));
        let shared = those(|holder| matches!(holder, Holder::SharedMemory));
        let page_tables = those(|holder| matches!(holder, Holder::PageTables));
        let unknown = those(|holder| matches!(holder, Holder::FilesOrDynamicShared));
        let by_cause = processes.iter().cloned().into_group_map_by(Share::holds).into_iter();
        let (_, mut alike) =
            by_cause.max_by_key(|(holds, shares)| (bytes_of(shares), holds.clone())).unwrap_or_default();

        let [in_processes, in_outsiders, in_shared, in_page_tables, in_unknown, in_alike] =
            [&processes, &outsiders, &shared, &page_tables, &unknown, &alike].map(|shares| bytes_of(shares));
        let next_to_shared = in_alike.max(in_outsiders).max(in_page_tables).max(in_unknown);
        let largest = alike.iter().position_max_by_key(|share| share.team().map(|team| team.bytes));
        let in_largest = largest.and_then(|at| alike[at].team()).map_or(0, |team| team.bytes);
        let (party, culprits) =
            if in_shared > bytes_of(&shares) / 2 && in_shared / SHARED_ALLOWANCE > next_to_shared {
                (Party::SharedMemory, shared)
            } else if in_unknown > in_outsiders.max(in_processes).max(in_page_tables) {
                (Party::UnknownSharedMemory, unknown)
            } else if in_outsiders > in_processes.saturating_add(in_page_tables) {
                (Party::Outsiders, outsiders)
            } else if in_page_tables > in_processes {
                (Party::PageTables, page_tables)
            } else if in_alike < in_processes / 3 {
                (Party::VariousBackends, processes)
            } else if let Some(at) = largest.filter(|_| in_largest > in_alike / 5 * 3) {
                (Party::Backend, vec![Share { bytes: in_largest, ..alike.swap_remove(at) }])
            } else {
                (Party::AlikeBackends, alike)
            };
        Self { party, shares, culprits }
    }

    /// The largest of the sessions that are to blame.
    pub fn team(&self) -> Option<&Team> {
        self.culprits.first()?.team()
    }

    /// The one process that stands for the party, if there is one.
    pub fn pid(&self) -> Option<Pid> {
        match &self.culprits.first()?.holder {
            Holder::Sessions(group) if self.party == Party::Backend => Some(group.largest.state.pid),
            Holder::Program(program) => Some(program.largest_pid).filter(|pid| *pid != 0),
            _ => None,
        }
    }
}
