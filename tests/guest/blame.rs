//! Who gets the blame for generated kills.

use super::{
    cases::{Bound, Case, Culprit},
    kernel_log::Report,
    *,
};

const CULPRITS: [Culprit; 11] = {
    use Culprit::*;
    [
        ParallelJoin,
        SmallPrograms,
        EqualSorts,
        PreparedStatements,
        Array,
        SharedBuffers,
        Files,
        Aggregate,
        RetainedMemory,
        OneProgram,
        PageTables,
    ]
};

impl Case {
    /// The kind of blame, the kind of its largest part, and the cause or words that name that.
    fn expected(&self) -> [&'static str; 3] {
        match self.culprit {
            Culprit::Array => ["backend", "statements", "function-variables"],
            Culprit::Aggregate => ["backend", "statements", "hash-aggregate"],
            Culprit::ParallelJoin => ["backend", "statements", "parallel-hash-join"],
            Culprit::EqualSorts => ["many_backends", "statements", "sort"],
            Culprit::PreparedStatements => ["many_backends", "idle_sessions", "prepared-statements"],
            Culprit::RetainedMemory => ["many_backends", "idle_sessions", "freed memory"],
            Culprit::SharedBuffers => ["shared_memory", "shared_memory", "shared memory"],
            Culprit::PageTables => ["page_tables", "page_tables", "page tables"],
            Culprit::SmallPrograms => ["other_program", "program", "processes called dd"],
            Culprit::OneProgram => ["other_program", "program", "dd (pid"],
            Culprit::Files => ["other_program", "tmpfs", "files in tmpfs"],
            Culprit::Cast | Culprit::LargeValue | Culprit::IdleHoarder => {
                unreachable!("only the guard's tests play these")
            }
        }
    }

    /// Returns the report, and the most that a backend can have inherited.
    fn play(&self) -> (Value, u64) {
        let mut stage = self.stage(Some(&[]));
        let inherited = proc_bytes(stage.cluster.pid, "status", "RssAnon");
        stage.start(self);
        wait_for("the kill", || kernel_messages().contains("(postgres) total-vm").then_some(()));
        stage.actors.programs.clear();
        let recorder = stage.recorder.take().unwrap();
        recorder.wait_for_events("death", 1);
        shell("rm -f /dev/shm/filler");
        (recorder.finish(), inherited)
    }

    /// Returns the largest difference from the kernel's figures, as a share of each.
    fn check(&self) -> f64 {
        let (report, inherited) = self.play();
        let (death, [kind, part_kind, words]) = (&report["deaths"][0], self.expected());
        let (blame, parts) = (&death["blame"], death["blame"].list("parts"));
        let context = format!("{self:?}: {:#}", serde_json::json!([blame["summary"], blame["cause"], parts]));
        println!("{self:?}\n    {}", report["findings"][0].text("summary"));
        assert_eq!((blame.text("kind"), parts[0].text("kind")), (kind, part_kind), "{context}");
        assert!(
            blame["cause"] == words || blame["cause"].is_null() && blame.text("summary").contains(words),
            "{context}"
        );
        assert_eq!(
            death["limit_cgroup"].as_str(),
            (self.bound != Bound::Host).then_some(&*format!("/{}", self.name()))
        );
        assert_eq!(report["findings"][0]["id"], "oom-kill");
        for later in report.list("deaths").iter().filter(|later| later["blame"].is_object()) {
            assert_eq!(later["blame"]["kind"], kind, "{:#} after {context}", later["blame"]);
        }
        assert!(self.bound != Bound::Group || report.list("deaths").len() == 1, "{context}");

        let kernel = Report::of(death.number("pid") as u32);
        let (tasks, [anon, shmem, swap]) = (kernel.tasks(), kernel.totals());
        let of = |kinds: &[&str], figure: &str| -> u64 {
            parts
                .iter()
                .filter(|part| kinds.contains(&part.text("kind")))
                .map(|part| part.number(figure))
                .sum()
        };
        let tables = |is_ours| {
            tasks
                .iter()
                .filter(|task| (task.name == "postgres") == is_ours)
                .map(|task| task.page_tables)
                .sum::<u64>()
        };
        let dynamic = of(&["statements"], "dynamic_shared_bytes");
        let private = of(&["statements", "idle_sessions", "small_processes", "program"], "bytes")
            - dynamic
            - tables(false);
        let shared = of(&["tmpfs", "shared_memory"], "bytes") + dynamic;
        let whole = parts.iter().map(|part| part.number("bytes")).sum();
        // Each figure, and the range that the kernel's give it.
        let mut figures = vec![
            ("the whole", whole, [blame.number("limit_bytes") + swap; 2]),
            ("private memory", private, [anon, anon + swap]),
            ("shared memory", shared, [shmem, shmem + swap]),
            ("page tables", of(&["page_tables"], "bytes"), [tables(true); 2]),
        ];
        let is_in_first = |task: &&kernel_log::Task| match part_kind {
            "program" => task.name == "dd",
            _ => parts[0].list("pids").contains(&task.pid.into()),
        };
        let listed: Option<Vec<u64>> = tasks.iter().filter(is_in_first).map(|task| task.private).collect();
        if let Some(listed) = listed.filter(|listed| !listed.is_empty() && dynamic == 0) {
            let (all, shares) =
                (listed.iter().sum::<u64>(), if part_kind == "program" { 0 } else { inherited });
            figures.push((
                "the culprit",
                parts[0].number("bytes"),
                [all.saturating_sub(shares * listed.len() as u64), all],
            ));
        }
        assert!(self.culprit != Culprit::ParallelJoin || of(&["tmpfs"], "bytes") < 16 * MB, "{context}");
        let differences = figures.into_iter().map(|(what, found, [least, most])| {
            let truth = found.clamp(least, most);
            assert_near(&format!("{what} in {context}"), found, truth, truth / 20);
            found.abs_diff(truth) as f64 / truth.max(1) as f64
        });
        differences.fold(0.0, f64::max)
    }
}

#[test]
fn generated_kills_are_blamed_rightly() {
    let (first, count) = (number_from("PGMEMTRACE_SEED", 0), number_from("PGMEMTRACE_BLAMES", 4));
    let outcomes = Vec::from_iter(
        (first..first + count).map(|seed| std::panic::catch_unwind(|| Case::among(&CULPRITS, seed).check())),
    );
    let right = Vec::from_iter(outcomes.into_iter().flatten());
    let worst = right.iter().copied().fold(0.0, f64::max);
    println!(
        "{} of {count} kills blamed rightly; the parts were within {:.1}% of the kernel's",
        right.len(),
        100.0 * worst
    );
    assert_eq!(right.len() as u64, count);
}
