//! What one statement would take under other settings: each node the lesser of its need and its allowance.

use super::nodes::{Limited, Reading};
use crate::{
    domain::records::{Plan, Session, Settings, Statement},
    explain::causes::{Account, Allowance, Evidence, Limit},
};

#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// What no setting limits.
    fixed: f64,
    limited: Vec<Limited>,
    is_autovacuum: bool,
    /// Its plan was not read, or does not show what spilled.
    is_guess: bool,
}

fn of_plan(plan: &Plan, statement: &Statement, settings: &Settings, major: u32) -> Vec<Limited> {
    let mut gather = None;
    let readings = Vec::from_iter(plan.nodes.iter().map(|node| {
        gather = gather
            .filter(|depth| node.depth > *depth)
            .or(node.node.starts_with("Gather").then_some(node.depth));
        let workers = if gather.is_some() { statement.workers.max(node.workers) } else { 0 };
        let each = Reading::allowance(node).bytes(settings, false).max(1) as f64;
        let spilled = statement.work.temp_bytes as f64;
        Reading { node, major, each, processes: 1.0 + f64::from(workers), spilled }
    }));
    let written: f64 = readings.iter().map(Reading::written).sum();
    let needs = readings.into_iter().filter_map(|reading| {
        // The others' figures rest on the planner's widths, so they never explain all of it.
        let by_others = (written - reading.written()).min(reading.spilled * 0.9);
        Reading { spilled: reading.spilled - by_others, ..reading }.need()
    });
    needs.collect()
}

/// What is limited and in no plan node that was read, such as an index build's sort.
fn of_causes(statement: &Statement, settings: &Settings, with_work_mem: bool) -> Vec<Limited> {
    let (Account { evidence, parts }, work) =
        (Account::of(Evidence::of_statement(statement)), &statement.work);
    let limited = parts.iter().filter_map(|part| {
        let Limit::Allowed(allowance, _) = part.cause?.limit else { return None };
        let (each, held) =
            (allowance.bytes(settings, evidence.is_autovacuum).max(1) as f64, part.touched as f64);
        let allowances = (held / each / 1.5).ceil().max(1.0);
        let is_wanted = with_work_mem || !matches!(allowance, Allowance::Work | Allowance::Hash);
        // A vacuum fills its allowance once for each pass over the indexes.
        let (held, spilled) = (held * work.index_passes.max(1) as f64, work.temp_bytes as f64);
        is_wanted
            .then(|| Limited::unread(allowance, allowances, each, held / allowances, spilled / allowances))
    });
    limited.collect()
}

impl Demand {
    pub fn of(statement: &Statement, major: u32, is_fresh: bool) -> Self {
        let mut demand = Self { is_autovacuum: statement.session.is(Session::AUTOVACUUM), ..Self::default() };
        if let Some(settings) = &statement.settings {
            let plans = statement.execution.iter().flat_map(|seen| &seen.plans);
            demand.limited = plans.flat_map(|plan| of_plan(plan, statement, settings, major)).collect();
            demand.is_guess = demand.limited.is_empty();
            demand.limited.extend(of_causes(statement, settings, demand.is_guess));

            let spilled = statement.work.temp_bytes as f64;
            if spilled > 0.0 && !demand.limited.iter().any(|limited| limited.has_spilled) {
                let processes = 1.0 + f64::from(statement.workers);
                let each = settings.work_mem.max(1) as f64;
                demand.limited.push(Limited::unread(
                    Allowance::Work,
                    processes,
                    each,
                    0.0,
                    spilled / processes,
                ));
                demand.is_guess = true;
            }
            // Readings of several processes are from different moments, and can add up to too much.
            let excess =
                (demand.takes(settings, 1.0, is_fresh) / statement.peak_bytes.max(1) as f64).clamp(1.0, 2.0);
            if spilled == 0.0 {
                let summed = demand.limited.iter_mut().filter(|limited| limited.allowances > 1.0);
                summed.for_each(|limited| limited.need /= excess);
            }
            demand.fixed = -demand.takes(settings, 1.0, is_fresh);
        }
        demand.fixed = (demand.fixed + statement.peak_bytes as f64).max(0.0);
        demand
    }

    /// What its nodes would hold with no limit.
    pub fn need(&self) -> f64 {
        self.limited.iter().map(|limited| limited.need * limited.allowances).sum()
    }

    pub fn is_estimate(&self) -> bool {
        self.limited.iter().any(|limited| limited.is_estimate)
    }

    /// Of two readings of one statement, the one that has seen more has the higher rank.
    pub fn rank(&self) -> impl PartialOrd + use<> {
        let firm = self.limited.iter().filter(|limited| !limited.is_estimate);
        (!self.is_guess, self.limited.len(), firm.count(), self.need())
    }

    pub fn is_limited(&self) -> bool {
        !self.limited.is_empty()
    }

    /// Whether anything that it takes depends on how the two differ.
    pub fn tells_apart(&self, one: &Settings, other: &Settings) -> bool {
        let each = |limited: &Limited, settings| limited.allowance.bytes(settings, self.is_autovacuum);
        self.limited.iter().any(|limited| each(limited, one) != each(limited, other))
    }

    /// Its peak under `settings`, in a run that is `scale` times as large. `is_fresh` is for a process's first.
    pub fn takes(&self, settings: &Settings, scale: f64, is_fresh: bool) -> f64 {
        let each = |limited: &Limited| limited.allowance.bytes(settings, self.is_autovacuum).max(1) as f64;
        let in_nodes: f64 = self.limited.iter().map(|limited| limited.takes(each(limited), scale)).sum();
        // Each node fills the gaps that the one before has left, so they do not add up. A process's first large
        // statement leaves none, since malloc then maps each block. A parallel worker runs no other.
        let gaps = self.limited.iter().map(|limited| limited.outgrows(each(limited), scale));
        self.fixed * scale + in_nodes + if is_fresh { 0.0 } else { gaps.fold(0.0, f64::max) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::{
            records::{PlanNode, Work},
            units::MB,
        },
        testing::SETTINGS,
    };

    /// From 15, where these 25,000 rows take 13.45 MB in the store, and 7.95 MB in either node's file.
    #[test]
    fn a_store_is_not_sized_by_what_other_nodes_spilled() {
        let node = |name: &str| PlanNode {
            node: name.into(),
            estimated_rows: 25_000,
            width: Some(308),
            allowed: Some(2 * MB),
            ..PlanNode::default()
        };
        let store = PlanNode { seen_rows: Some(25_000), has_spilled: true, ..node("CTE Scan") };
        let sort = PlanNode { batches: Some(5), is_sorted: true, ..node("Sort") };
        let join = PlanNode { batches: Some(64), seen_rows: Some(25_000), ..node("Hash") };
        let settings = Settings { work_mem: 2 * MB, ..SETTINGS };
        for others in [vec![], vec![sort.clone()], vec![join.clone()], vec![sort, join, store.clone()]] {
            let plan = Plan { nodes: [vec![store.clone()], others].concat(), ..Plan::default() };
            let statement = Statement {
                work: Work { temp_bytes: 7_950_000 * plan.nodes.len() as u64, ..Work::default() },
                ..Statement::default()
            };
            let need = of_plan(&plan, &statement, &settings, 15)[0].need;
            assert!((13.0e6..14.0e6).contains(&need), "{need} for {plan:?}");
        }
    }

    /// On 15, a warm backend took the same 1.5 MB more than a new one with two, three or four such sorts.
    #[test]
    fn the_gaps_that_nodes_leave_in_the_heap_do_not_add_up() {
        let settings = Settings { work_mem: 64 * MB, ..SETTINGS };
        let gaps = |nodes| {
            let node = Limited::unread(Allowance::Work, 1.0, 64e6, 14e6, 0.0);
            let demand = Demand { limited: vec![node; nodes], ..Demand::default() };
            demand.takes(&settings, 1.0, false) - demand.takes(&settings, 1.0, true)
        };
        assert!(gaps(1) > 0.0 && gaps(4) == gaps(1));
    }
}
