//! Reads every plan that can be caught while PostgreSQL's own regression suite runs.

use std::{collections::BTreeSet, fs, process::Command};

use crate::support::*;

/// Most plans are over in microseconds. This holds the first few with each type of node for long enough to be read.
const LINGER: &str = r#"
    #include "postgres.h"
    #include <sys/mman.h>
    #include "executor/executor.h"
    #include "nodes/nodeFuncs.h"
    PG_MODULE_MAGIC;
    static int *held;

    static bool has_rare_node(PlanState *node, void *unused) {
        return held[nodeTag(node)]++ < 12 || planstate_tree_walker(node, has_rare_node, NULL);
    }

    static void finish(QueryDesc *query) {
        standard_ExecutorFinish(query);
        if (has_rare_node(query->planstate, NULL))
            pg_usleep(250000);
    }

    void _PG_init(void) {
        held = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        ExecutorFinish_hook = finish;
    }"#;

#[test]
#[ignore = "needs scripts/test --all"]
fn every_plan_of_the_regression_suite_is_understood() {
    let postgres = Postgres::fetched("regression");
    let settings = ["max_prepared_transactions = 2", "shared_buffers = 128MB"];
    let mut cluster = Cluster::create(&postgres, &settings);
    cluster.preload(LINGER);
    cluster.launch();
    let (suite, output) = (cluster.path("suite"), cluster.path("output"));
    shell(&format!(
        "cp -a {}/../regress {1} && chmod -R a+rwX {1} && mkdir -m 777 {2} {2}/results",
        postgres.bin.display(),
        suite.display(),
        output.display()
    ));
    let recorder = cluster.record(&["--interval", "100ms"]);
    let mut regress = cluster.client(suite.join("pg_regress").to_str().unwrap());
    regress.args(["--max-connections=4", "--schedule=parallel_schedule", "--bindir="]);
    regress.arg("--dlpath").arg(&suite).arg("--outputdir").arg(&output).current_dir(&suite);
    let mut regress = Guard::spawn(regress.stdout(fs::File::create(cluster.path("results")).unwrap()));

    let (mut types, mut plans) = (BTreeSet::new(), 0);
    while regress.0.try_wait().unwrap().is_none() {
        let snapshot = cluster.snapshot();
        assert!(!snapshot["events"].to_string().contains("bug"), "{:#}", snapshot["events"]);
        for plan in snapshot
            .list("backends")
            .iter()
            .map(|backend| backend.list("plan"))
            .filter(|plan| !plan.is_empty())
        {
            plans += 1;
            types.extend(plan.iter().map(|node| node.text("node").to_owned()));
        }
    }
    let path = recorder.stop();
    let (recording, report) = (run(Command::new("zstd").arg("-dc").arg(&path)), report(&path));
    plans += recording.matches("\"nodes\":").count();
    types.extend(
        recording.split("\"node\":\"").skip(1).map(|rest| rest.split('"').next().unwrap().to_owned()),
    );
    let passed = fs::read_to_string(cluster.path("results"))
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("ok"))
        .count();
    println!("{passed} tests passed; {plans} plans were read, with {types:?}");
    assert!(passed > 200 && types.len() >= 36 && !types.contains("(unknown node)"));
    assert!(
        report.list("deaths").is_empty() && !report["events"].to_string().contains("bug"),
        "{:#}",
        report["events"]
    );
}
