//! The cluster's ledger: every byte once, reconciled with the nearest limit.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{State, outside_contexts};
use crate::domain::{
    records::{Backend, Pid, Session, Statement, Tick},
    units::{Gain, Total, sum, totals_by_key},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterLedger {
    pub shared: u64,
    pub dynamic_shared: u64,
    /// The postmaster's own memory, which is what the others inherit.
    pub inherited: u64,
    pub in_contexts: u64,
    pub retained: u64,
    pub other: u64,
    /// Outside contexts, under an allocator that does not show which of the two it is.
    pub retained_or_other: u64,
    /// What the processes have gained since each was last inspected.
    pub uninspected: u64,
    pub page_tables: u64,
    /// What cannot be reclaimed under the limit and is not the cluster's: other programs, and the kernel.
    pub not_ours: u64,
    pub cache: u64,
    pub limit: u64,
    /// The part of the private memory that is in swap.
    pub swapped: u64,
    pub processes: u64,
    pub active: u64,
    /// What a backend that has not been inspected is taken to share with the postmaster.
    #[serde(skip)]
    pub usually_inherited: u64,
}

/// A segment of dynamic shared memory.
pub struct Segment {
    pub bytes: u64,
    /// The backend whose parallel statement it serves. The rest serve the whole cluster.
    pub holder: Option<Pid>,
}

impl State {
    pub fn segments(&self) -> Vec<Segment> {
        let mut segments: FxHashMap<u32, Segment> = FxHashMap::default();
        for backend in self.backends.values() {
            let group = backend.session.leader.or(backend.activity.is_active().then_some(backend.pid));
            for (handle, bytes) in &backend.details.segments {
                let segment = segments.entry(*handle).or_insert(Segment { bytes: *bytes, holder: group });
                if segment.holder != group {
                    segment.holder = None;
                }
            }
        }
        segments.into_values().collect()
    }

    /// Bytes of dynamic shared memory by the leader that holds them, the most first.
    pub fn segment_holders(&self) -> Vec<(Pid, u64)> {
        let held = self.segments().into_iter().filter_map(|segment| Some((segment.holder?, segment.bytes)));
        totals_by_key(held)
    }
}

impl ClusterLedger {
    pub fn of(state: &State) -> Self {
        let is_child = |backend: &&Backend| !backend.session.is(Session::POSTMASTER);
        let inspected =
            state.backends.values().filter(is_child).filter_map(|backend| backend.ledger.as_ref());
        let (count, inherited) = inspected
            .fold((0, 0), |(count, inherited), ledger| (count + 1, sum([inherited, ledger.inherited])));

        let limit = &state.host.limit;
        let mut ledger = Self {
            shared: state.shared.allocated,
            dynamic_shared: state
                .dynamic_shared
                .unwrap_or_else(|| state.segments().iter().map(|segment| segment.bytes).total()),
            cache: limit.cache,
            limit: limit.bytes,
            usually_inherited: inherited / u64::max(count, 1),
            ..Self::default()
        };
        for backend in state.backends.values() {
            ledger.processes += 1;
            ledger.active += u64::from(backend.activity.is_active());
            ledger.page_tables.gain(backend.counters.page_tables);
            ledger.swapped.gain(backend.counters.swap);
            match is_child(&backend) {
                true => ledger
                    .add_private(backend, state.running.get(&backend.session.leader.unwrap_or(backend.pid))),
                false => ledger.inherited.gain(backend.counters.private()),
            }
        }
        let is_left_out = state.shared.huge_pages && limit.cgroup.is_some();
        let outside_limit =
            if is_left_out { ledger.shared.saturating_sub(limit.huge_pages.unwrap_or(0)) } else { 0 };
        ledger.not_ours = sum([limit.used, limit.swap_used, outside_limit]).saturating_sub(ledger.total());
        ledger
    }

    /// With at least what the processes of `other` had besides their own memory.
    pub(super) fn sharing_as(self, other: &Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            inherited: self.inherited.max(other.inherited),
            page_tables: self.page_tables.max(other.page_tables),
            ..self
        }
    }

    /// The ledger as it was at its highest since the tick before `tick`.
    pub(super) fn at_spike(mut self, tick: &Tick) -> Self {
        let ended = || tick.statements.iter().filter(|statement| statement.ended.is_some());
        let (spike, largest) =
            (tick.spike.unwrap_or(0), ended().max_by_key(|statement| statement.peak_bytes));
        if tick.dynamic_shared.is_some() {
            // The spike is of both kinds together, and is divided as the largest statement's peak is.
            let share = largest
                .map_or(0.0, |statement| statement.dsm_bytes as f64 / statement.peak_bytes.max(1) as f64);
            let shared = ((spike as f64 * share) as u64).min(spike);
            self.dynamic_shared.gain(shared);
            self.add_growth(spike - shared, largest);
        } else {
            self.add_growth(spike, largest);
            self.dynamic_shared =
                ended().map(|statement| statement.dsm_bytes).fold(self.dynamic_shared, u64::max);
        }
        self
    }

    /// The part of a process's private memory that no other shares: what ending it would free.
    pub fn own_bytes(&self, backend: &Backend) -> u64 {
        let inherited = backend.ledger.as_ref().map_or(self.usually_inherited, |ledger| ledger.inherited);
        backend.counters.private().saturating_sub(inherited)
    }

    /// Adds growth that no inspection has seen. The hooks may have captured the contexts of its `statement`.
    fn add_growth(&mut self, bytes: u64, statement: Option<&Statement>) {
        let (in_contexts, other) = statement.map_or((0, 0), |statement| {
            let walked = statement.context_growth.as_ref().map_or(0, |growth| growth.total);
            let (private, outside) =
                (statement.peak_bytes.saturating_sub(statement.dsm_bytes), outside_contexts(statement));
            let share = |part: u64| (bytes.min(private) as f64 * part as f64 / private.max(1) as f64) as u64;
            (share(walked.min(private.saturating_sub(outside))).min(bytes), share(outside))
        });
        let other = other.min(bytes - in_contexts);
        self.in_contexts.gain(in_contexts);
        self.other.gain(other);
        self.uninspected.gain(bytes - in_contexts - other);
    }

    fn add_private(&mut self, backend: &Backend, statement: Option<&Statement>) {
        let own = self.own_bytes(backend);
        let Some(ledger) = &backend.ledger else { return self.add_growth(own, statement) };
        // If it has shrunk since its inspection, the loss is taken from its contexts first, as the likeliest.
        let other = ledger.other.min(own);
        let retained = ledger.retained.min(own - other);
        let in_contexts = ledger.in_contexts.min(own - other - retained);
        self.other.gain(other);
        if ledger.is_estimate() { &mut self.retained_or_other } else { &mut self.retained }.gain(retained);
        self.in_contexts.gain(in_contexts);
        self.add_growth(own - other - retained - in_contexts, statement);
    }

    pub fn private(&self) -> u64 {
        sum([
            self.inherited,
            self.in_contexts,
            self.retained,
            self.other,
            self.retained_or_other,
            self.uninspected,
        ])
    }

    pub fn all_shared(&self) -> u64 {
        sum([self.shared, self.dynamic_shared])
    }

    pub fn total(&self) -> u64 {
        sum([self.all_shared(), self.private(), self.page_tables])
    }

    /// The parts that add up to the total, as every view names them.
    pub fn parts(&self) -> [(&'static str, u64); 8] {
        [
            ("shared", self.shared),
            ("dynamic shared", self.dynamic_shared),
            ("in contexts", self.in_contexts),
            ("retained", self.retained),
            ("other", sum([self.other, self.inherited])),
            ("retained or other", self.retained_or_other),
            ("not yet inspected", self.uninspected),
            ("page tables", self.page_tables),
        ]
    }
}
