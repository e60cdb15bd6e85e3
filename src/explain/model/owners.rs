//! The most memory that each user, role, database and application has had at once.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Model;
use crate::domain::{
    records::{Session, Statement, Tick},
    text::Text,
    units::Gain,
};

const GROUPINGS: [&str; 4] = ["user", "role", "database", "application"];
/// Some applications put a pid or a request's id into their name. Beyond this many, the smaller half is forgotten.
const MOST_NAMES: usize = 20_000;

#[derive(Clone, Default, Serialize)]
pub struct Owner {
    pub name: Text,
    /// Its sessions together at one tick, or its largest statement if that is more.
    pub peak_bytes: u64,
    /// The runs that grew memory.
    pub statements: u64,
}

/// In the order of `GROUPINGS`.
#[derive(Default)]
pub struct Owners([FxHashMap<Text, Owner>; 4]);

fn names(session: &Session) -> [Option<&Text>; 4] {
    [session.user.as_ref(), session.current_role(), session.database.as_ref(), session.application.as_ref()]
}

impl Owners {
    fn note(&mut self, grouping: usize, name: &Text, bytes: u64, runs: u64) {
        let owners = &mut self.0[grouping];
        let owner =
            owners.entry(name.clone()).or_insert_with(|| Owner { name: name.clone(), ..Owner::default() });
        owner.peak_bytes = owner.peak_bytes.max(bytes);
        owner.statements.gain(runs);
        if owners.len() > MOST_NAMES {
            *owners =
                owners.drain().k_largest_by_key(MOST_NAMES / 2, |(_, owner)| owner.peak_bytes).collect();
        }
    }

    pub fn add_runs(&mut self, largest: &Statement, runs: u64) {
        for (grouping, name) in names(&largest.session).into_iter().enumerate() {
            name.into_iter().for_each(|name| self.note(grouping, name, largest.peak_bytes, runs));
        }
    }

    /// The model has taken `tick` in.
    pub fn add_tick(&mut self, model: &Model, tick: &Tick) {
        let backends = &model.state.backends;
        let mut alike: FxHashMap<[Option<&Text>; 4], u64> = FxHashMap::default();
        for backend in backends.values() {
            let leader = backend.session.leader.and_then(|leader| backends.get(&leader)).unwrap_or(backend);
            let shared = model.state.running.get(&backend.pid).map_or(0, |running| running.dsm_bytes);
            alike
                .entry(names(&leader.session))
                .or_default()
                .gain(model.ledger.own_bytes(backend).saturating_add(shared));
        }
        for grouping in 0..GROUPINGS.len() {
            let mut held: FxHashMap<&Text, u64> = FxHashMap::default();
            for (name, bytes) in alike.iter().filter_map(|(names, bytes)| Some((names[grouping]?, *bytes))) {
                held.entry(name).or_default().gain(bytes);
            }
            held.into_iter().for_each(|(name, bytes)| self.note(grouping, name, bytes, 0));
        }
        tick.statements.iter().filter(|run| run.ended.is_some()).for_each(|run| self.add_runs(run, 1));
        let groups = tick.more_statements.iter().filter(|group| !group.is_mixed());
        groups.for_each(|group| self.add_runs(&group.worst, group.runs));
    }

    /// Each of `GROUPINGS` with its names, the largest first. A background process's blank name is left out.
    pub fn lists(&self) -> impl Iterator<Item = (&'static str, Vec<&Owner>)> {
        GROUPINGS.into_iter().zip(&self.0).map(|(grouping, owners)| {
            let named = owners.values().filter(|owner| !owner.name.is_empty() && owner.peak_bytes > 0);
            (grouping, named.sorted_by_key(|owner| (Reverse(owner.peak_bytes), &owner.name)).collect())
        })
    }
}
