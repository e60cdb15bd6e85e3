//! What each kind of plan node needs, by what it held and spilled, and what it takes under an allowance.
//!
//! Sizes are bytes in one process. A parallel hash join's table alone is over all of them.

use crate::{
    domain::{
        records::{Holding, PlanNode, Purpose},
        units::{KB, MB},
    },
    explain::causes::Allowance,
};

/// What rows take in memory, as a multiple of their size in a temporary file, where nothing says better.
const IN_MEMORY_PER_SPILLED: f64 = 3.0;
/// A sort merges six runs at a time, or as many as have this much memory each.
const MERGE_BUFFER: f64 = 272.0 * KB as f64;
/// What a row has beyond its columns: in memory, in a file, and in a hash join's table.
const ROW_HEADER: f64 = 16.0;
const FILE_HEADER: f64 = 10.0;
const JOIN_HEADER: f64 = 32.0;
/// A row's entry in the array of a sort; and in that of a store, or a hash join's buckets.
const SORT_ENTRY: f64 = 24.0;
const POINTER: f64 = 8.0;
/// Each batch of a hash join has two files, each with a buffer.
const BATCH_FILES: f64 = 17.0 * KB as f64;
/// malloc maps a larger block by itself. A smaller one that is outgrown stays in the heap.
const LARGEST_IN_HEAP: f64 = 32.0 * MB as f64;

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// It fills its allowance, and then spills or evicts.
    Filling,
    /// This share of it is an array that doubles, and leaves its smaller selves behind.
    Sort { array: f64 },
    /// A hash aggregate's need is so many groups. Its buckets double, and start out by the `expected` groups.
    Groups { each: f64, bucket: f64, expected: f64 },
    /// A hash join's table is halved until it fits. The planner does that beforehand, for so many rows of this size.
    Join { expected: f64, row: f64, is_shared: bool },
}

/// Memory that a setting limits.
#[derive(Clone, Debug)]
pub struct Limited {
    pub allowance: Allowance,
    pub shape: Shape,
    /// How many times the setting applies.
    pub allowances: f64,
    /// What it would hold with no limit.
    pub need: f64,
    pub has_spilled: bool,
    /// Its need rests on the planner's estimate, or on a usual ratio.
    pub is_estimate: bool,
}

/// One node of a statement's plan, with what else its need depends on.
pub struct Reading<'a> {
    pub node: &'a PlanNode,
    pub major: u32,
    /// The bytes that its setting allowed, and the processes that ran it.
    pub each: f64,
    pub processes: f64,
    /// What the statement wrote to temporary files, less what its other nodes are known to have written.
    pub spilled: f64,
}

fn power_of_two(least: f64) -> f64 {
    2f64.powf(least.log2().ceil().max(0.0))
}

/// The dynamic shared memory that holds `bytes`. Its segments have 1, 1, 2, 2, 4, 4 and so on megabytes.
fn in_segments(bytes: f64) -> f64 {
    let sizes = (0..128).map(|segment| MB as f64 * 2f64.powi((segment / 2).min(12)));
    let mut sums = sizes.scan(0.0, |sum, size| {
        *sum += size;
        Some(*sum)
    });
    sums.find(|sum| *sum >= bytes * 1.03).unwrap_or(bytes)
}

/// As `ExecChooseHashTableSize` has it.
fn planned_batches(rows: f64, row: f64, allowed: f64) -> f64 {
    if rows * row + POINTER * power_of_two(rows) <= allowed {
        return 1.0;
    }
    let buckets = POINTER * power_of_two(allowed / (row + POINTER));
    power_of_two(rows * row / (allowed - buckets).max(1.0)).max(2.0)
}

impl Reading<'_> {
    pub fn allowance(node: &PlanNode) -> Allowance {
        let is_hash = matches!(&*node.node, "Hash" | "Memoize") || node.has(Purpose::Groups);
        if is_hash { Allowance::Hash } else { Allowance::Work }
    }

    /// The mean over the processes that were read.
    fn held(&self, is_meant: impl Fn(&Holding) -> bool) -> f64 {
        let holdings = self.node.holdings.iter().filter(|holding| is_meant(holding));
        holdings.map(|holding| holding.bytes as f64).sum::<f64>() / self.readings()
    }

    fn readings(&self) -> f64 {
        (self.node.allowed.unwrap_or(0) as f64 / self.each).round().clamp(1.0, self.processes)
    }

    /// A row of `width` as a chunk. Since the major `exact_since`, it is not rounded up to a power of two.
    fn chunk(&self, width: f64, exact_since: u32) -> f64 {
        let bytes = ((ROW_HEADER + width) / 8.0).ceil() * 8.0;
        let is_exact = self.major >= exact_since || bytes > 8.0 * KB as f64;
        let header = match self.major {
            16.. => 8.0,
            _ if is_exact => 24.0,
            _ => 16.0,
        };
        header + if is_exact { bytes } else { power_of_two(bytes) }
    }

    /// What a row of `width` takes in a sort.
    fn sorted_row(&self, width: f64) -> f64 {
        self.chunk(width, 15) + SORT_ENTRY
    }

    /// Each process's mean share. The planner's figure is a worker's, and it takes the leader to do less.
    fn expected_rows(&self) -> f64 {
        let workers = self.processes - 1.0;
        self.node.estimated_rows as f64 * (workers + (1.0 - 0.3 * workers).max(0.0)) / self.processes
    }

    fn width(&self) -> f64 {
        self.node.width.unwrap_or(32) as f64
    }

    /// What it has written to temporary files, if each row that it spilled went there once.
    pub fn written(&self) -> f64 {
        let (node, seen) = (self.node, self.node.seen_rows.unwrap_or(0) as f64 / self.readings());
        let rows = match (&*node.node, node.batches) {
            ("Hash", Some(batches @ 2..)) => seen - seen / batches as f64,
            ("Sort", Some(runs)) => {
                let in_runs = runs as f64 / self.readings() * self.each;
                self.expected_rows().min(in_runs / self.sorted_row(self.width()))
            }
            (_, None) if node.has_spilled => seen,
            _ => 0.0,
        };
        rows * (self.width() + FILE_HEADER) * self.processes
    }

    /// The width of its rows, if each went to a temporary file once.
    fn width_on_disk(&self, rows: f64) -> f64 {
        (self.spilled / self.processes / rows.max(1.0) - FILE_HEADER).max(0.0)
    }

    fn limited(&self, shape: Shape, need: f64) -> Limited {
        let allowance = Self::allowance(self.node);
        Limited { allowance, shape, allowances: self.processes, need, has_spilled: false, is_estimate: false }
    }

    fn sort(&self) -> Limited {
        let (node, held) = (self.node, self.held(|holding| holding.purpose == Purpose::Sort));
        // An aggregate may have several, which are taken to be alike.
        let sorts = (node.allowed.unwrap_or(0) as f64 / self.each / self.readings()).round().max(1.0);
        let [array, rows] =
            ["TupleSort main", "Caller tuples"].map(|name| self.held(|holding| &*holding.context == name));
        // The array is gone once it merges. Its runs then show how much a row takes, as far as the planner is right.
        let written = node.batches.map_or(0.0, |runs| (runs as f64 / self.readings() - 1.0) * self.each);
        let by_runs = if &*node.node == "Sort" { written / self.expected_rows().max(1.0) } else { 0.0 };
        let is_filling = array >= 64.0 * KB as f64 && rows > 0.0;
        let full = if node.batches.is_some() { self.each * sorts } else { array + rows };
        let array = if is_filling {
            (array / full).min(0.5)
        } else {
            SORT_ENTRY / self.sorted_row(self.width()).max(by_runs)
        };
        let whole = Limited {
            allowances: self.processes * sorts,
            ..self.limited(Shape::Sort { array }, held / sorts)
        };
        let Some(runs) = node.batches.map(|runs| runs as f64 / self.readings()) else { return whole };

        // Each run filled the allowance, but for the last. Its rows say how full that one was, if they agree.
        let (least, most, expected) = ((runs - 1.0) * self.each, runs * self.each, self.expected_rows());
        let by_rows =
            [self.width(), self.width_on_disk(expected)].map(|width| expected * self.sorted_row(width));
        let need = match node.is_sorted {
            true => by_rows.into_iter().filter(|need| (least..=most).contains(need)).reduce(f64::max),
            false => Some(by_rows[0].max(most)),
        };
        let need = need.unwrap_or(most - self.each / 4.0);
        Limited { need, has_spilled: true, is_estimate: !node.is_sorted, ..whole }
    }

    fn join(&self) -> Limited {
        let (node, batches) = (self.node, self.node.batches.unwrap_or(1).max(1) as f64);
        let seen = node.seen_rows.unwrap_or(0) as f64;
        let is_shared = node.strategy.as_deref() == Some("Parallel");
        let (table, seen, expected) = match is_shared {
            true => {
                let table =
                    self.held(|holding| holding.purpose == Purpose::SharedJoinTable) * self.readings();
                (table, seen, self.expected_rows() * self.processes)
            }
            false => (
                self.held(|holding| holding.purpose == Purpose::JoinTable),
                seen / self.readings(),
                node.estimated_rows as f64,
            ),
        };
        let row = JOIN_HEADER + (self.width() / 8.0).ceil() * 8.0;
        let (by_rows, by_batches) = (seen * (row + POINTER), table * batches);
        let need = match batches {
            1.0 if table >= by_rows / 2.0 => table,
            // Where the batches were doubled on the way, the first was as full as it could be.
            _ if batches > planned_batches(expected, row, self.each) => by_rows.max(by_batches / 2.0),
            // A batch is rounded up, and may have been read while it was filling. So the rows say more, unless
            // they are wider than the planner thought.
            _ if by_rows >= by_batches * 0.85 => by_rows,
            _ => by_batches,
        };
        let shape = Shape::Join { expected, row, is_shared };
        // A parallel one counts its rows only once it has them all.
        Limited { has_spilled: batches > 1.0, is_estimate: seen == 0.0, ..self.limited(shape, need) }
    }

    fn groups(&self) -> Limited {
        let (node, batches) = (self.node, self.node.batches.unwrap_or(1) as f64);
        let (seen, expected) =
            (node.seen_rows.unwrap_or(0).max(1) as f64 / self.readings(), node.estimated_rows as f64);
        let is_group = |holding: &Holding| holding.purpose == Purpose::Groups;
        let each =
            self.held(|holding| is_group(holding) && &*holding.context != "HashAgg meta context") / seen;
        let shape = Shape::Groups {
            each: each.max(8.0),
            bucket: if self.major >= 18 { 16.0 } else { 24.0 },
            expected,
        };
        // It has batches only once it has read all its input.
        let has_spilled = batches > 1.0 || self.spilled > 0.0 && self.held(is_group) >= self.each * 0.6;
        let groups = match batches {
            _ if !has_spilled => seen,
            // No batch had more groups than fit, and it splits what does not fit into four or more.
            2.0.. => expected.clamp(seen * (batches / 4.0).max(1.0), seen * batches),
            _ => expected.max(2.0 * seen),
        };
        Limited { has_spilled, is_estimate: has_spilled, ..self.limited(shape, groups * each.max(8.0)) }
    }

    fn store(&self) -> Limited {
        let (node, rows) = (self.node, self.node.seen_rows.unwrap_or(0) as f64 / self.readings());
        if !node.has_spilled {
            return self.limited(Shape::Filling, self.held(|holding| holding.purpose == Purpose::StoredRows));
        }
        let by_width = self.chunk(self.width_on_disk(rows), 18) + POINTER;
        let need = (rows * node.row_bytes.map_or(by_width, |bytes| bytes as f64)).max(self.each);
        Limited {
            has_spilled: true,
            is_estimate: node.row_bytes.is_none(),
            ..self.limited(Shape::Filling, need)
        }
    }

    /// Nothing, if it has gone so far past its allowance that this plainly does not limit it.
    pub fn need(&self) -> Option<Limited> {
        let node = self.node;
        let held = self.held(|holding| {
            ![Purpose::Values, Purpose::AggregateState, Purpose::BatchFiles].contains(&holding.purpose)
        });
        if held * self.readings() > 2.0 * node.allowed? as f64 + 4.0 * MB as f64 {
            return None;
        }
        Some(match &*node.node {
            "Hash" => self.join(),
            // How much a cache would have kept is not known once it has begun to evict.
            "Memoize" if held >= self.each * 0.9 => {
                Limited { is_estimate: true, ..self.limited(Shape::Filling, f64::INFINITY) }
            }
            "Memoize" => self.limited(Shape::Filling, held),
            _ if node.has(Purpose::Groups) => self.groups(),
            _ if node.has(Purpose::Sort) || node.batches.is_some() => self.sort(),
            _ => self.store(),
        })
    }
}

/// The most that a hash aggregate has on its way to `groups`, as it doubles its buckets within `allowed`.
fn groups_peak(groups: f64, each: f64, bucket: f64, expected: f64, allowed: f64) -> f64 {
    // The buckets double when nine tenths are in use, or sooner where many collide.
    const FILL: f64 = 0.75;
    let (mut buckets, mut peak) = (power_of_two(expected.min(allowed / (each + bucket) / 2.0) / 0.9), 0.0);
    while FILL * buckets < groups && buckets * (FILL * each + bucket) < allowed {
        peak = buckets * (FILL * each + 3.0 * bucket);
        buckets *= 2.0;
    }
    (groups * each + buckets * bucket).min(allowed).max(peak)
}

impl Limited {
    /// For memory that is in no plan node that was read. Each of its allowances `held` and `spilled` so much
    /// with `each` bytes. What spills is taken for a sort, which writes its rows once more for each pass.
    pub fn unread(allowance: Allowance, allowances: f64, each: f64, held: f64, spilled: f64) -> Self {
        let (order, once) = ((each / MERGE_BUFFER).clamp(6.0, 500.0), spilled * IN_MEMORY_PER_SPILLED);
        let passes =
            (1..8).find(|passes| once / f64::from(*passes) / each <= order.powi(*passes)).unwrap_or(8);
        let (need, has_spilled) = (held.max(once / f64::from(passes)), spilled > 0.0);
        Self { allowance, shape: Shape::Filling, allowances, need, has_spilled, is_estimate: has_spilled }
    }

    /// What it leaves unused in the heap on its way to its size, with `each` bytes.
    pub fn outgrows(&self, each: f64, scale: f64) -> f64 {
        let array = match self.shape {
            Shape::Filling => 0.0,
            Shape::Sort { array } => array,
            Shape::Groups { .. } | Shape::Join { .. } => return 0.0,
        };
        let filled = (self.need * scale).min(each);
        (filled / 4.0).min(2.0 * MB as f64) + (filled * array).min(LARGEST_IN_HEAP)
    }

    /// What all its allowances take with `each` bytes, in a run that is `scale` times as large.
    pub fn takes(&self, each: f64, scale: f64) -> f64 {
        let need = self.need * scale;
        let one = match self.shape {
            Shape::Filling | Shape::Sort { .. } => need.min(each),
            Shape::Groups { each: group, bucket, expected } => {
                groups_peak(need / group, group, bucket, expected, each)
            }
            Shape::Join { expected, row, is_shared } => {
                // A parallel one tries one batch with all the allowances. Failing that, each process takes its own.
                let (expected, together) = (expected * scale, each * self.allowances);
                if is_shared && planned_batches(expected, row, together) == 1.0 {
                    return in_segments(need.min(together));
                }
                let planned = planned_batches(expected, row, each);
                let (batch, files) = (
                    (need / planned).min(each),
                    BATCH_FILES * (planned.max(power_of_two(need / each)) - 1.0),
                );
                if is_shared {
                    return in_segments(batch * planned.min(self.allowances)) + files * self.allowances;
                }
                batch + files
            }
        };
        one * self.allowances
    }
}
