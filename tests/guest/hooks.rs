//! The hooks that older kernels get for mapping calls. A build machine may refuse them.

use super::*;

#[test]
fn every_mapping_hook_counts_the_same_calls() {
    let cluster = Cluster::start(&[]);
    assert!(run(&mut cluster.tool(&["doctor"])).contains("seen through fentry"));
    assert!(
        run(cluster.tool(&["doctor"]).env("PGMEMTRACE_MAPPING_HOOK", "kprobes"))
            .contains("seen through kprobes")
    );
    for hook in ["kprobes", "fentry", "sys_enter"] {
        let path = cluster.path(hook);
        let mut record = cluster.tool(&["record", "-o"]);
        let recorder = Recorder::start(record.arg(&path).env("PGMEMTRACE_MAPPING_HOOK", hook), &path);
        // malloc maps each value of over 32 MB by itself.
        let pid = cluster.sql("SELECT max(pg_backend_pid() + 0 * length(repeat(md5(g::text), 1100000))) FROM generate_series(1, 3) g");
        let pid: u32 = pid.parse().unwrap();
        recorder.wait_for("its exit", |report| {
            report
                .list("backends")
                .iter()
                .find(|backend| backend["pid"] == pid && backend["ended"].is_string())
                .map(drop)
        });
        assert!(recorder.finish().backend(pid).text("query").contains("md5"), "{hook}");
        for count in ["mapped", "unmapped"] {
            let script = format!(
                "jq -s '[.[].backends | arrays[] | select(.pid == {pid}) | .counters.{count}] | max' {}",
                path.display()
            );
            assert_near(hook, shell(&script).trim().parse().unwrap(), 3 * 35_200_000, 3 * MB);
        }
    }
}
