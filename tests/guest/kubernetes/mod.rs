//! The packaged chart and image on a real node, which scripts/test-kubernetes starts. The truth is the API's.

mod pods;

use serde_json::json;

use self::pods::*;
use crate::*;

/// It takes about 250 MB.
const SORT: &str = "SET work_mem = '1GB';
    SELECT count(body) FROM (SELECT repeat('x', 3000) || g body FROM generate_series(1, 60000) g ORDER BY -g OFFSET 0) sorted";

fn kinds(report: &Value) -> Vec<&str> {
    report.list("events").iter().map(|event| event.text("kind")).collect()
}

#[test]
fn a_pods_exit_137_is_explained() {
    let small = Pod::new("small-0", 160, &[]).under_a_manager().started();
    let chart = Chart::install("guard.enabled=false");
    let large = Pod::new("large.db-0", 600, &[]).started();
    [&small, &large].into_iter().for_each(|pod| chart.wait_for_log(pod, "PostgreSQL", 1));

    let mut session = small.cluster.session();
    session.attempt(SORT).unwrap_err();
    let ended = wait_long("the restart", || {
        Some(small.container_status()).filter(|status| status["restartCount"] == 1)
    });
    assert_eq!(ended["lastState"]["terminated"]["exitCode"], 137);
    chart.wait_for_log(&small, "open again", 1);
    let report = chart.report(&small.flag());
    assert_eq!(
        report["cluster"]["pod"],
        json!({ "namespace": "default", "name": "small-0", "container": "postgres" })
    );
    assert_eq!(report["cluster"]["missing"], json!([]));
    let [death] = report.list("deaths") else { panic!("{:#}", report["deaths"]) };
    let (blame, victim) = (&death["blame"], report.backend(death.number("pid") as u32));
    assert!(kernel_messages().contains(&format!("Killed process {} (postgres)", death["pid"])));
    assert_eq!((&victim["container_pid"], &blame["pid"]), (&session.pid.into(), &death["pid"]));
    assert_eq!(
        (death.text("cause"), blame.text("cause"), blame.text("setting")),
        ("oom_kill", "sort", "work_mem")
    );
    assert!(
        death.list("plan").iter().any(|node| node["node"] == "Sort" && node.number("bytes") > 50 * MB),
        "{death:#}"
    );
    assert_eq!((blame.number("limit_bytes"), &death["group_kill"]), (160 * MB, &true.into()));
    assert_near("the peak", report["summary"].number("peak_bytes"), 160 * MB, 6 * MB);
    assert!(blame.list("parts").iter().all(|part| part["kind"] != "unknown"), "{blame:#}");
    assert!(
        blame.text("remedy").contains("container's resources.limits.memory, which is 160Mi"),
        "{blame:#}"
    );
    assert_eq!(large.cluster.sql(SORT), "60000");

    let label = r#"namespace="default",pod="small-0",container="postgres",cause="oom_kill"} 1"#;
    assert!(chart.metrics().contains(label));
    for command in ["report", "replay"] {
        let list = chart.run(command);
        println!("{list}");
        let deaths =
            |pod: &str| list.lines().find_map(|line| line.strip_prefix(pod)?.split_whitespace().next());
        assert_eq!(
            ["default/small-0/postgres", "default/large.db-0/postgres"].map(deaths),
            [Some("1"), Some("0")]
        );
    }
    println!("{}", chart.run(&format!("report {}", small.flag())));

    // A new pod of the same name, as a StatefulSet makes, goes on with the same recording.
    large.delete();
    let large = large.started();
    chart.wait_for_log(&large, "Attached", 1);
    let report = chart.report(&large.flag());
    assert_eq!(kinds(&report), ["attached", "container_stop", "postmaster_exited", "attached"]);
}

#[test]
fn with_the_guard_the_statement_is_cancelled_and_the_pod_stays_up() {
    let chart = Chart::install("guard.enabled=true");
    let pod = Pod::new("guarded-0", 160, &[]).under_a_manager().started();
    chart.wait_for_log(&pod, "PostgreSQL", 1);
    let mut session = pod.cluster.session();
    assert!(session.attempt(SORT).unwrap_err().contains("canceling statement"));
    assert_eq!(session.sql("SELECT 1"), "1");
    // This one ignores its cancel, so stopping it takes each of the guard's capabilities.
    let cast = "SELECT pg_column_size(('[' || repeat('1,', 5000000) || '1]')::jsonb)";
    assert!(session.attempt(cast).unwrap_err().contains("out of memory"));
    let report = chart.report(&pod.flag());
    assert!(report.list("deaths").is_empty() && report["interventions"][0]["action"] == "cancel");
    assert_eq!(pod.container_status()["restartCount"], 0);
}

#[test]
fn a_kill_after_the_grace_period_is_no_oom_kill() {
    let chart = Chart::install("guard.enabled=false");
    let plain = Pod::new("waiting-0", 200, &[]).started();
    let managed = Pod::new("managed-0", 200, &[]).under_a_manager().started();
    for (pod, remedy) in [(&plain, "STOPSIGNAL SIGINT"), (&managed, "raise terminationGracePeriodSeconds")] {
        chart.wait_for_log(pod, "PostgreSQL", 1);
        let _client = pod.cluster.session();
        pod.delete();
        chart.wait_for_log(pod, "Kubernetes killed the container", 1);
        let report = chart.report(&pod.flag());
        let ([death], finding) = (report.list("deaths"), &report["findings"][0]) else {
            panic!("{report:#}")
        };
        assert!(
            death["cause"] == "killed" && death["container_stop"]["may_be_eviction"] == false,
            "{death:#}"
        );
        assert!(finding.text("remedy").contains(remedy), "{finding:#}");
    }

    // With each remedy, the same stop kills nothing. The second manager needs longer than the first period.
    for (name, script, grace) in
        [("prompt-0", "kill -INT $!", 8), ("patient-0", "/busybox sleep 12; kill -INT $!", 60)]
    {
        let mut pod = Pod::new(name, 200, &[]).under_a_manager();
        pod.container()["command"][3] = format!(r#"trap '{script}; wait' TERM; "$@" & wait"#).into();
        pod.object["spec"]["containers"].as_array_mut().unwrap().pop();
        pod.object["spec"]["terminationGracePeriodSeconds"] = grace.into();
        let pod = pod.started();
        chart.wait_for_log(&pod, "PostgreSQL", 1);
        let _client = pod.cluster.session();
        pod.delete();
        chart.wait_for_log(&pod, "exited", 1);
        assert_eq!(kinds(&chart.report(&pod.flag())), ["attached", "container_stop", "postmaster_exited"]);
    }
}

#[test]
fn an_eviction_is_no_oom_kill_and_spares_a_pod_that_requests_its_limit() {
    let chart = Chart::install("guard.enabled=false,priorityClassName=system-node-critical");
    let mut spared = Pod::new("spared-0", 400, &[]);
    spared.container()["resources"]["requests"]["memory"] = "400Mi".into();
    let pods = [Pod::new("evicted-0", 400, &[]).under_a_manager().started(), spared.started()];
    let [evicted, spared] = &pods;
    let mut sessions = pods.each_ref().map(|pod| pod.cluster.session());
    for (pod, session) in pods.iter().zip(&mut sessions) {
        chart.wait_for_log(pod, "PostgreSQL", 1);
        pod.cluster.hold(session, 200);
    }
    // The kubelet evicts below 1,000 MB. It takes the kernel's own memory, some 300 MB, to be available.
    let ballast = Ballast::leaving(350);
    let is_stopping = || !evicted.cluster.client("pg_isready").arg("-q").status().unwrap().success();
    wait_long("the eviction", || is_stopping().then_some(()));
    drop(ballast);
    wait_long("its reason", || (evicted.status()["reason"] == "Evicted").then_some(()));
    chart.wait_for_log(evicted, "Kubernetes killed the container", 1);
    let report = chart.report(&evicted.flag());
    let [death] = report.list("deaths") else { panic!("{:#}", report["deaths"]) };
    assert!(death["cause"] == "killed" && death["container_stop"]["may_be_eviction"] == true, "{death:#}");
    assert!(report.finding("killed").unwrap().text("remedy").contains("resources.requests.memory"));
    assert_eq!(spared.status()["phase"], "Running");
    kubectl("wait --for condition=MemoryPressure=false node/node --timeout 5m");
}

#[test]
fn remedies_for_shared_memory_and_page_cache_hold() {
    const JOIN: &str = "SET work_mem = '1GB'; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
        SET min_parallel_table_scan_size = 0; SET enable_mergejoin = off;
        SELECT count(a.pad || b.pad) FROM wide a JOIN wide b USING (g)";
    const WIDE: &str = "CREATE UNLOGGED TABLE wide AS SELECT g, repeat('x', 1800) pad FROM generate_series(1, 45000) g; ANALYZE wide";
    let chart = Chart::install("guard.enabled=false");
    let cramped = Pod::new("cramped-0", 600, &["huge_pages = off"]).started();
    chart.wait_for_log(&cramped, "PostgreSQL", 1);
    let mut session = cramped.cluster.session();
    session.sql(WIDE);
    assert!(session.attempt(JOIN).unwrap_err().contains("could not resize shared memory"));
    shell(&format!("for pass in 1 2 3; do cat {}/base/*/* >/dev/null; done", cramped.cluster.data.display()));
    let report = wait_long("the page cache", || {
        Some(chart.report(&cramped.flag())).filter(|report| report.finding("working-set-cache").is_some())
    });
    assert!(
        report["findings"].to_string().contains("emptyDir with medium: Memory"),
        "{:#}",
        report["findings"]
    );
    wait_long("the kubelet's working set", || {
        let summary: Value =
            serde_json::from_str(&kubectl("get --raw /api/v1/nodes/node/proxy/stats/summary")).unwrap();
        let pod = summary.list("pods").iter().find(|pod| pod["podRef"]["name"] == cramped.name)?;
        let ours = chart.report(&cramped.flag())["cluster"].number("working_set_bytes");
        (pod["containers"][0]["memory"]["workingSetBytes"].as_u64()?.abs_diff(ours) < 2 * MB).then_some(())
    });

    let mut roomy = Pod::new("roomy-0", 600, &["huge_pages = on"]).with_memory_volume();
    let wanted = report["cluster"]["shared_memory"].number("size").next_multiple_of(2 * MB) / MB;
    roomy.container()["resources"]["limits"]["hugepages-2Mi"] = format!("{wanted}Mi").into();
    let roomy = roomy.started();
    chart.wait_for_log(&roomy, "PostgreSQL", 1);
    roomy.cluster.sql(WIDE);
    assert_eq!(roomy.cluster.sql(JOIN), "45000");
    assert_eq!(chart.report(&roomy.flag())["cluster"]["shared_memory"]["huge_pages"], true);
}

#[test]
fn without_the_group_kill_the_postmaster_recovers() {
    let restart_kubelet = |edit: &str| {
        shell(&format!("sed -i '{edit}' /node/kubelet.yaml; kill $(cat /node/kubelet.pid)"));
    };
    let chart = Chart::install("guard.enabled=false");
    restart_kubelet("$a singleProcessOOMKill: true");
    let pod = Pod::new("single-0", 160, &[]).started();
    chart.wait_for_log(&pod, "PostgreSQL", 1);
    pod.cluster.session().attempt(SORT).unwrap_err();
    chart.wait_for_log(&pod, "open again", 1);
    let (report, restarts) = (chart.report(&pod.flag()), pod.container_status().number("restartCount"));
    drop(pod);
    restart_kubelet("/singleProcessOOMKill/d");
    let [death] = report.list("deaths") else { panic!("{:#}", report["deaths"]) };
    assert_eq!((death.text("cause"), &death["group_kill"], restarts), ("oom_kill", &false.into(), 0));
    // The kills of other pods, which had the same name and user, are not this one's.
    assert!(!kinds(&report).contains(&"earlier_oom_kill"));
}

#[test]
fn doctor_names_what_a_pod_lacks() {
    let complete = Chart::install("guard.enabled=false").run("doctor");
    assert!(!complete.contains("missing") && complete.contains("/dev/kmsg"), "{complete}");
    kubectl(&format!("run doctor --image {IMAGE} --restart Never -- doctor"));
    kubectl("wait --for jsonpath={.status.phase}=Failed pod/doctor --timeout 5m");
    let bare = kubectl("logs doctor; kubectl delete pod doctor");
    println!("{bare}");
    for words in [
        "add SYS_PTRACE",
        "add BPF",
        "add SYSLOG",
        "hostPID",
        "/dev/kmsg",
        "node's /var/log/pods",
        "node's /sys/fs/cgroup",
    ] {
        assert!(
            bare.lines().any(|line| line.starts_with("missing") && line.contains(words)),
            "{words}: {bare}"
        );
    }
}

#[test]
fn kubectl_debug_gives_the_live_screen() {
    let pods = ["watched-0", "watched-1"].map(|name| Pod::new(name, 300, &[]).started());
    let mut session = pods[1].cluster.session();
    pods[1].cluster.hold(&mut session, 60);
    let mut debug = Command::new("kubectl");
    debug.args(["debug", "node/node", "-it", "--profile=sysadmin", "--image", IMAGE]);
    let mut live = Terminal::open(debug.args(["--", "pgmemtrace", "--pod", "default/watched-1"]), 130, 30);
    live.wait_for("default/watched-1/postgres").wait_for("/ 300 MB").wait_for("DO $$").wait_for("q quit");
    println!("{}", live.contents());
    assert!(live.press("q").exit_status().success());
}
