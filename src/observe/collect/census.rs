//! Sums up who had what under a limit at the instant of a kill, like with like.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::parallel_plan::add_worker;
use crate::{
    domain::{
        records::{
            AlikeSessions, Census, ContextTotal, Host, LastState, OomTask, Pid, Program, Session, Shared,
            Team, UNNAMED_CGROUP,
        },
        sql::normalise,
        text::Text,
        units::{Gain, Total, sum},
    },
    observe::{
        kernel::{Cgroups, LoggedKill, bpf},
        postgres::DynamicSegment,
    },
};

/// So many groups are told apart by their statement, and so many more by their largest context alone.
const MOST_STATEMENTS: usize = 16;
const MOST_MIXED: usize = 8;
const MOST_PROGRAMS: usize = 12;
const MOST_PIDS: usize = 20;

/// What the last tick before a crash knew.
#[derive(Default)]
pub struct Surroundings {
    host: Host,
    shared: Shared,
    /// How far the nearest limit's cgroup is above the cluster's own.
    levels_up: Option<usize>,
    pub in_pod: bool,
    pub kills_as_group: bool,
}

/// A process that is not the cluster's.
struct Outsider {
    program: Program,
    levels_up: usize,
}

/// Every process and every segment, one by one.
#[derive(Default)]
pub struct Count {
    pub members: FxHashMap<Pid, LastState>,
    /// The id of each member's statement.
    statements: FxHashMap<Pid, u64>,
    outsiders: Vec<Outsider>,
    /// By inode number: the statement that made it, and its size.
    segments: FxHashMap<u64, (u64, u64)>,
    main_segment: Option<u64>,
    is_from_log: bool,
}

impl Surroundings {
    pub fn new(host: &Host, shared: &Shared, cgroups: &Cgroups) -> Self {
        let levels_up = host.limit.cgroup.as_ref().and_then(|name| cgroups.level_of(name));
        Self {
            host: host.clone(),
            shared: shared.clone(),
            levels_up,
            in_pod: cgroups.pod_uid.is_some(),
            kills_as_group: cgroups.kills_as_group,
        }
    }

    /// The limit that was hit, and how far up its cgroup is. Where the kernel does not say, it is the nearest.
    fn limit_hit(&self, kill: Option<&LoggedKill>) -> (Option<Text>, u64, usize) {
        let nearest = &self.host.limit;
        let report = kill.map(|kill| &kill.report);
        if !kill.map_or(nearest.cgroup.is_some(), |kill| kill.in_cgroup) {
            return (None, self.host.total, usize::MAX);
        }
        let name = report.and_then(|report| report.cgroup.clone()).or(nearest.cgroup.clone());
        (
            Some(name.unwrap_or_else(|| UNNAMED_CGROUP.into())),
            report.and_then(|report| report.limit).or(nearest.kill_at).unwrap_or(nearest.bytes),
            kill.and_then(|kill| kill.levels_up).or(self.levels_up).unwrap_or(0),
        )
    }

    /// What the main segment, of which `touched` is in use, counts for; and the huge pages that are others'.
    fn shared_and_huge(&self, touched: Option<u64>, is_host: bool) -> (u64, u64) {
        let (shared, touched) = (&self.shared, touched.unwrap_or(self.shared.allocated));
        let pool = if is_host { self.host.huge_total } else { self.host.limit.huge_pages.unwrap_or(0) };
        match (shared.huge_pages, is_host, self.host.limit.huge_pages) {
            (false, ..) => (touched, pool),
            (true, true, _) => (shared.size, pool.saturating_sub(shared.size)),
            (true, false, Some(_)) => (touched, pool.saturating_sub(touched)),
            (true, false, None) => (0, 0),
        }
    }
}

/// `programs` have the largest first.
fn together(name: Text, programs: &[Program]) -> Program {
    let all = |figure: fn(&Program) -> u64| programs.iter().map(figure).total();
    Program {
        name,
        count: all(|program| program.count),
        private: all(|program| program.private),
        page_tables: all(|program| program.page_tables),
        ..programs[0].clone()
    }
}

fn by_name(processes: impl Iterator<Item = Program>) -> Vec<Program> {
    let largest_first = |program: &Program| (Reverse(program.private), program.largest_pid);
    let named = processes.sorted_by_key(largest_first).into_group_map_by(|program| program.name.clone());
    let mut programs = named
        .into_iter()
        .map(|(name, alike)| together(name, &alike))
        .sorted_by_key(largest_first)
        .collect_vec();
    if programs.len() > MOST_PROGRAMS + 1 {
        let rest = programs.split_off(MOST_PROGRAMS);
        programs.push(together("(smaller programs)".into(), &rest));
    }
    programs
}

/// The name of the context that has most of a process's memory, unless more is outside contexts.
fn largest_context(team: &Team) -> Option<Text> {
    let state = &team.state;
    let outside = team.bytes.saturating_sub(ContextTotal::sum(&state.contexts));
    state.contexts.first().filter(|largest| largest.total_bytes > outside).map(|largest| largest.name.clone())
}

/// Groups teams by their largest context, and by their statement too unless `is_mixed`. The largest first.
fn group(teams: Vec<Team>, is_mixed: bool) -> Vec<Vec<Team>> {
    let key = |team: &Team| {
        let statement = team.state.query.as_ref().filter(|_| team.state.is_active() && !is_mixed);
        (team.state.is_active(), statement.map(|query| normalise(query)), largest_context(team))
    };
    let largest_first = teams.into_iter().sorted_by_key(|team| (Reverse(team.bytes), team.state.pid));
    let groups = largest_first.into_group_map_by(key).into_values();
    groups
        .sorted_by_key(|teams| (Reverse(teams.iter().map(|team| team.bytes).total()), teams[0].state.pid))
        .collect()
}

fn sum_up(mut teams: Vec<Team>, is_mixed: bool) -> AlikeSessions {
    AlikeSessions {
        count: teams.len() as u64,
        pids: teams.iter().take(MOST_PIDS).map(|team| team.state.pid).collect(),
        bytes: teams.iter().map(|team| team.bytes).total(),
        dynamic_shared: teams.iter().map(|team| team.dynamic_shared).total(),
        is_mixed: is_mixed && teams.len() > 1,
        largest: teams.swap_remove(0),
    }
}

/// The state of the first of `members`, with the others' `own` memory, contexts and plans added.
pub(super) fn with_workers(members: &[&LastState], own: impl Fn(&LastState) -> u64) -> LastState {
    let mut state = members[0].clone();
    for worker in &members[1..] {
        state.counters.anon.gain(own(worker));
        state.contexts = ContextTotal::by_name(state.contexts.iter().chain(&worker.contexts).cloned());
        state.contexts_from = state.contexts_from.or(worker.contexts_from);
        if let Some((ours, theirs)) = state.execution.as_mut().zip(worker.execution.as_ref()) {
            add_worker(Arc::make_mut(ours), theirs);
        }
    }
    state
}

impl Count {
    /// `older` are the segments that it has had mapped since before the hooks began.
    pub fn add_member<'a>(
        &mut self,
        state: LastState,
        statement: u64,
        older: impl Iterator<Item = &'a DynamicSegment>,
    ) {
        for segment in older {
            // One that several statements map serves the whole cluster.
            let (id, _) = self.segments.entry(segment.inode).or_insert((statement, segment.bytes));
            *id = if *id == statement { statement } else { 0 };
        }
        self.statements.insert(state.pid, statement);
        self.members.insert(state.pid, state);
    }

    pub fn add_outsider(&mut self, resident: &bpf::resident) {
        let figures = &resident.process;
        let program = Program::of_one(
            Text::from_c(&resident.name),
            figures.pid,
            figures.private(),
            figures.page_tables,
        );
        self.outsiders.push(Outsider { program, levels_up: resident.levels_up as usize });
    }

    pub fn add_segment(&mut self, segment: &bpf::segment) {
        match segment.is_main {
            0 => drop(self.segments.insert(segment.inode_number, (segment.statement, segment.header.detail))),
            _ => self.main_segment = Some(segment.header.detail),
        }
    }

    /// Where the hooks took no census, the kernel's list of candidates stands in for it.
    pub fn from_log(members: FxHashMap<Pid, LastState>, kill: Option<&LoggedKill>) -> Self {
        let mut count = Self { members, is_from_log: true, ..Self::default() };
        let (candidates, newest) =
            (kill.map_or(&[][..], |kill| &kill.candidates), count.members.keys().max().copied());
        let name =
            candidates.iter().find(|task| count.members.contains_key(&task.pid)).map(|task| &task.name);
        for task @ OomTask { pid, name: own_name, weight, private, .. } in candidates {
            // A backend that was younger than a tick has not been seen.
            if count.members.contains_key(pid) || Some(own_name) == name && Some(*pid) > newest {
                let counters = &mut count
                    .members
                    .entry(*pid)
                    .or_insert(LastState { pid: *pid, ..LastState::default() })
                    .counters;
                let rest = sum([counters.file, counters.shmem, counters.page_tables]);
                (counters.anon, counters.swap) = (private.unwrap_or(weight.saturating_sub(rest)), 0);
            } else {
                count.outsiders.push(Outsider { program: task.as_program(), levels_up: 0 });
            }
        }
        count
    }

    /// Takes a member's state from a moment later, as it ended, unless it had let go of much by then.
    pub fn refine(&mut self, later: &LastState) {
        if let Some(state) = self.members.get_mut(&later.pid)
            && later.counters.private() >= state.counters.private() / 4 * 3
        {
            *state = LastState { counters: state.counters, ..later.clone() };
        }
    }

    fn teams(&mut self) -> Vec<Team> {
        let children = || self.members.values().filter(|state| !state.session.is(Session::POSTMASTER));
        let inherited = children().filter_map(|state| Some(state.ledger.as_ref()?.inherited)).collect_vec();
        let usual = inherited.iter().copied().total() / inherited.len().max(1) as u64;
        let own = |state: &LastState| match &state.ledger {
            _ if state.session.is(Session::POSTMASTER) => state.counters.private(),
            ledger => state
                .counters
                .private()
                .saturating_sub(ledger.as_ref().map_or(usual, |ledger| ledger.inherited)),
        };
        let leaders_first =
            self.members.values().sorted_by_key(|state| (state.session.leader.is_some(), state.pid));
        let teams = leaders_first.into_group_map_by(|state| state.session.leader.unwrap_or(state.pid));
        let teams = teams.into_values().map(|members| {
            let state = with_workers(&members, own);
            let is_its = |id: u64| {
                id != 0 && members.iter().any(|member| self.statements.get(&member.pid) == Some(&id))
            };
            let segments = self.segments.extract_if(|_, (id, _)| is_its(*id));
            let dynamic_shared = segments.map(|(_, (_, bytes))| bytes).total();
            let bytes = sum([own(&state), dynamic_shared]);
            Team { state, workers: members.len() as u64 - 1, dynamic_shared, bytes }
        });
        teams.collect()
    }

    pub fn into_census(mut self, surroundings: &Surroundings, kill: Option<&LoggedKill>) -> Census {
        let (cgroup, limit, levels_up) = surroundings.limit_hit(kill);
        let is_large =
            |team: &Team| team.bytes >= AlikeSessions::LEAST && !team.state.session.is(Session::POSTMASTER);
        let (large, mut small): (Vec<Team>, Vec<Team>) = self.teams().into_iter().partition(is_large);
        let mut by_statement = group(large, false);
        let mut by_context =
            group(by_statement.split_off(MOST_STATEMENTS.min(by_statement.len())).concat(), true);
        small.extend(by_context.drain(MOST_MIXED.min(by_context.len())..).flatten());
        let groups = by_statement.into_iter().map(|teams| sum_up(teams, false));
        let groups = groups.chain(by_context.into_iter().map(|teams| sum_up(teams, true)));

        let (main_segment, other_huge_pages) =
            surroundings.shared_and_huge(self.main_segment, cgroup.is_none());
        let under_limit = self.outsiders.into_iter().filter(|outsider| outsider.levels_up <= levels_up);
        Census {
            cgroup,
            limit,
            groups: groups.sorted_by_key(|group| Reverse(group.bytes)).collect(),
            small_processes: small.iter().map(|team| 1 + team.workers).total(),
            in_small_processes: small.iter().map(|team| team.bytes).total(),
            shared: sum([main_segment, self.segments.values().map(|(_, bytes)| *bytes).total()]),
            in_huge_pages: if surroundings.shared.huge_pages { main_segment } else { 0 },
            page_tables: self.members.values().map(|state| state.counters.page_tables).total(),
            programs: by_name(under_limit.map(|outsider| outsider.program)),
            other_huge_pages,
            kernel: kill.and_then(|kill| kill.figures(surroundings.host.total)),
            is_from_log: self.is_from_log,
        }
    }
}
