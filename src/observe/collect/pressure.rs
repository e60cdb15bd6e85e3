//! Reads who holds the memory under the limit, for the guard.

use std::{cmp::Reverse, time::Duration};

use itertools::Itertools;

use super::{Collector, census::with_workers, crash::shorten, tracked::TrackedProcess};
use crate::{
    domain::{
        guard::{Holder, Pressure},
        records::{Host, Pid, Purpose, Restraint, Session, Team},
        units::{MB, Total, sum},
    },
    observe::{guard::restraint_for, kernel::Clock},
};

/// A session with less is merely a connection.
const LEAST_HOLDER: u64 = 6 * MB;
/// Once swap is full, the kernel stops looking at anonymous pages, and so never frees those that it was still writing.
/// The last of the swap is therefore not all room.
const UNRELIABLE_SWAP: u64 = 32 * MB;

impl Collector {
    /// Its private memory, less what it shares with the postmaster.
    fn own_bytes(&self, process: &TrackedProcess) -> u64 {
        let inherited = process.now.ledger.as_ref().map_or(0, |ledger| ledger.inherited);
        match self.cluster.hooked {
            true => process.counted.max(0) as u64,
            false => process.now.counters.private().saturating_sub(inherited),
        }
    }

    /// A session's backend, and then its workers.
    pub(super) fn members_of(&self, leader: Pid) -> Vec<&TrackedProcess> {
        let workers = self.processes.iter().filter(|process| process.now.session.leader == Some(leader));
        self.processes
            .get(leader)
            .map_or_else(Vec::new, |leader| [leader].into_iter().chain(workers).collect())
    }

    pub(super) fn holder(&self, leader: &TrackedProcess, workers: &[&TrackedProcess]) -> Holder {
        let (backend, private) = (&leader.now, leader.now.counters.private());
        let statement = backend.activity.running_since();
        let is_current =
            |process: &TrackedProcess| Some(process.statement.id) == statement.map(|at| at.to_postgres());
        let sharing = workers.iter().copied().chain([leader]).filter(|process| is_current(process));
        let dynamic_shared = sharing.map(|process| process.statement.dsm_peak).max().unwrap_or(0);
        let exempt = self.options.guard.exempts(&backend.session).then_some(Restraint::Exempt);
        let execution =
            statement.and_then(|at| self.statements.latest_execution(backend.pid, at.to_postgres()));
        let nodes = execution.iter().flat_map(|execution| &execution.plans).flat_map(|plan| &plan.nodes);
        let holdings = nodes.flat_map(|node| &node.holdings);
        let states = holdings.filter(|holding| holding.purpose == Purpose::AggregateState);
        Holder {
            pid: backend.pid,
            bytes: sum([
                private,
                workers.iter().map(|worker| self.own_bytes(worker)).total(),
                dynamic_shared,
            ]),
            // The hooks learn of a statement only once it grows.
            kept: match is_current(leader) {
                true => leader.statement.base.min(private),
                false if self.cluster.hooked => private,
                false => 0,
            },
            dynamic_shared,
            large_block: if is_current(leader) { leader.statement.large_block } else { 0 },
            aggregate_state: states.map(|state| state.bytes).max().unwrap_or(0),
            statement,
            restraint: restraint_for(backend.session.kind.as_deref(), &backend.activity)
                .or(exempt)
                .or(self.guard.refusal(backend.pid)),
            attempt: self.guard.attempt(backend.pid),
        }
    }

    /// The evidence about a session, as a post-mortem would have it.
    pub(super) fn team(&self, holder: &Holder) -> Team {
        let members = self.members_of(holder.pid);
        let states = members.iter().map(|member| {
            let id = member.now.activity.running_since();
            self.statements.add_evidence(member.last_state(), id.map_or(0, |id| id.to_postgres()))
        });
        let own = |pid| self.processes.get(pid).map_or(0, |worker| self.own_bytes(worker));
        let mut state = with_workers(&states.collect_vec().iter().collect_vec(), |worker| own(worker.pid));
        shorten(&mut state);
        Team {
            state,
            workers: members.len() as u64 - 1,
            dynamic_shared: holder.dynamic_shared,
            bytes: holder.bytes,
        }
    }

    pub(super) fn pressure(&self, host: &Host) -> Pressure {
        let workers =
            self.processes.iter().filter_map(|process| Some((process.now.session.leader?, process)));
        let workers = workers.into_group_map();
        let least = LEAST_HOLDER.min(self.options.guard.session_limit.unwrap_or(u64::MAX));
        let holders = self.processes.iter().filter_map(|process| {
            let (session, workers) = (&process.now.session, workers.get(&process.now.pid));
            let may_hold =
                workers.is_some() || process.now.counters.private() + process.statement.dsm_peak >= least;
            (may_hold && session.leader.is_none() && !session.is(Session::POSTMASTER))
                .then(|| self.holder(process, workers.map_or(&[], Vec::as_slice)))
        });
        let holders = holders.filter(|holder| holder.bytes >= least);
        let holders = holders.sorted_by_key(|holder| (Reverse(holder.bytes), holder.pid)).collect_vec();

        let limit = host.killing_limit();
        let in_processes = self
            .processes
            .iter()
            .map(|process| sum([self.own_bytes(process), process.now.counters.page_tables]))
            .total();
        let in_holders =
            holders.iter().map(|holder| holder.bytes.saturating_sub(holder.dynamic_shared)).total();
        let shared = self.shared.as_ref().filter(|shared| !shared.huge_pages || limit.counts_huge_pages());
        let ours = sum([
            in_processes,
            shared.map_or(0, |shared| shared.allocated),
            self.sampler.dynamic_shared().unwrap_or(0),
        ]);
        Pressure {
            at: Duration::from_nanos(Clock::nanoseconds()),
            limit: limit.bytes,
            headroom: limit.headroom().saturating_sub((limit.swap_room / 2).min(UNRELIABLE_SWAP)),
            outside: sum([limit.used, limit.swap_used]).saturating_sub(ours),
            scattered: in_processes.saturating_sub(in_holders),
            holders,
        }
    }
}
