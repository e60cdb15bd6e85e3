//! Every cluster of a host, and their metrics in a real Prometheus.

use std::{
    fs,
    net::TcpListener,
    process::{Command, Stdio},
};

use crate::support::*;

fn packaging(name: &str) -> String {
    format!("{}/packaging/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn every_cluster_is_recorded_and_prometheus_scrapes_them() {
    let (_namespace, first) = empty_namespace();
    let one = cluster_within(first, &[]).started();
    let directory = one.path("all");
    let recorder = Running::start(
        inside(first, &["record", "--all", "--listen", "0", "--dir"]).arg(&directory),
        "recording",
    );
    let address = recorder.address();
    assert!(address.starts_with("127.0.0.1:"));
    let two = cluster_within(first, &[]).started();
    let mut session = two.session();
    session.sql(&retain(80));

    let web = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let configuration = one.path("prometheus.yml");
    let scrape = format!(
        "scrape_configs: [{{job_name: a, scrape_interval: 1s, static_configs: [{{targets: ['{address}']}}]}}]"
    );
    fs::write(&configuration, format!("rule_files: ['{}']\n{scrape}\n", packaging("alerts.yml"))).unwrap();
    let mut prometheus = Command::new(unpacked("prometheus"));
    prometheus.arg("--config.file").arg(&configuration).arg("--storage.tsdb.path").arg(one.path("tsdb"));
    let _prometheus =
        Guard::spawn(prometheus.arg(format!("--web.listen-address={web}")).stderr(Stdio::null()));
    let query = |expression: &str| {
        Some(
            serde_json::from_str::<Value>(&get(&format!("http://{web}/api/v1/query"), Some(expression))?)
                .unwrap()["data"]
                .list("result")
                .to_vec(),
        )
    };
    let has = |expression: &str, series: usize| {
        wait_for(expression, || query(expression).filter(|found| found.len() == series))
    };
    has("pgmemtrace_up == 1", 2);
    has(r#"pgmemtrace_memory_bytes{part="retained"} > 70e6"#, 1);
    has(r#"pgmemtrace_finding_bytes{id="allocator-retained",severity="warning"}"#, 1);

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(packaging("dashboard.json")).unwrap()).unwrap();
    for target in dashboard.list("panels").iter().flat_map(|panel| panel.list("targets")) {
        let expression = target.text("expr").replace("$instance", ".*").replace("$cluster", ".*");
        wait_for(&expression, || query(&expression).filter(|found| !found.is_empty()));
    }
    let exposition = get(&format!("http://{address}/metrics"), None).unwrap();
    assert!(exposition.ends_with("# EOF\n") && !exposition.contains("held") && !exposition.contains("pid="));
    assert_eq!(get(&format!("http://{address}/"), None), None);

    recorder.stop_inside();
    let clusters: Vec<_> = fs::read_dir(&directory)
        .unwrap()
        .map(|entry| report(&entry.unwrap().path())["cluster"].text("data_directory").to_owned())
        .collect();
    assert!(
        clusters.len() == 2
            && [&one, &two].iter().all(|cluster| clusters.contains(&cluster.data.display().to_string()))
    );
    assert!(refusal(pgmemtrace(["size"]).arg(&directory)).contains("name one of"));
    assert!(
        refusal(pgmemtrace(["report", "--pod", "db/pg-0"]).arg(&directory))
            .contains("no recording of the pod")
    );
}

#[test]
fn a_whole_directory_lists_its_clusters_with_the_deaths_of_every_run() {
    let (_namespace, first) = empty_namespace();
    let (mut crashing, quiet) = (cluster_within(first, &[]).started(), cluster_within(first, &[]).started());
    let directory = quiet.path("all");
    // A key frame holds ten deaths, and only those since its recorder started.
    for crashes in [12, 1] {
        let mut recorder =
            Running::start(inside(first, &["record", "--all", "--dir"]).arg(&directory), "recording");
        for _ in 0..crashes {
            let session = crashing.session();
            run(within(first, "kill").args(["-KILL", &session.pid.to_string()]));
            recorder.wait_for_line("open again");
            crashing.wait_until_ready();
        }
        recorder.stop_inside();
    }
    let list = report(&directory);
    assert_eq!(list.list("clusters").len(), 2);
    for cluster in list.list("clusters") {
        let times =
            |report: &Value| Vec::from_iter(report.list("deaths").iter().map(|death| death["at"].clone()));
        assert_eq!(times(cluster), times(&report(cluster.text("directory").as_ref())));
        let is_crashing = cluster.text("data_directory") == crashing.data.to_str().unwrap();
        assert_eq!(times(cluster).len(), if is_crashing { 13 } else { 0 });
    }
    for command in ["report", "replay"] {
        let text = run(pgmemtrace([command]).arg(&directory));
        assert!(text.starts_with("2 clusters") && text.matches("SIGKILL").count() == 13, "{text}");
    }
}

#[test]
fn the_chart_has_the_programs_version() {
    let chart = fs::read_to_string(packaging("chart/Chart.yaml")).unwrap();
    assert!(chart.contains(&format!("version: {0}\nappVersion: {0}\n", env!("CARGO_PKG_VERSION"))));
}

#[test]
fn the_alerts_fire_when_they_should() {
    assert!(
        run(Command::new(unpacked("promtool")).args(["test", "rules", &packaging("alerts.test.yml")]))
            .contains("SUCCESS")
    );
}

#[test]
fn the_hook_on_page_faults_is_attached_once_and_serves_each_cluster() {
    let (_namespace, first) = empty_namespace();
    let mut clusters = vec![cluster_within(first, &[]).started(), cluster_within(first, &[]).started()];
    let directory = clusters[0].path("all");
    let mut recorder =
        Running::start(inside(first, &["record", "--all", "--dir"]).arg(&directory), "recording");
    clusters.push(cluster_within(first, &[]).started());
    clusters.iter().for_each(|_| drop(recorder.wait_for_line("PostgreSQL")));
    let hooks = shell(&format!("cat /proc/{}/fdinfo/* || true", children(recorder.pid())[0]));
    assert_eq!(hooks.matches("rss_stat").count(), 1, "{hooks}");

    // Each statement is over too soon for anything but the hooks to see its peak.
    let truths = Vec::from_iter(clusters.iter().zip([40, 80, 120]).map(|(cluster, megabytes)| {
        let mut session = cluster.session();
        session.sql(&format!("SELECT length(repeat('spike', {}))", megabytes * MB / 5));
        (cluster.data.to_str().unwrap(), megabytes * MB)
    }));
    recorder.stop_inside();
    let reports = Vec::from_iter(names_in(&directory).iter().map(|name| report(&directory.join(name))));
    for (data, truth) in truths {
        let report = reports.iter().find(|report| report["cluster"]["data_directory"] == data).unwrap();
        let spikes = report.list("statements").iter().filter(|run| run.text("query").contains("repeat"));
        let peaks = Vec::from_iter(spikes.map(|run| run.number("peak_bytes")));
        assert_eq!(peaks.len(), 1, "{peaks:?}");
        // The planner folds the constant, and copies it.
        assert_near(data, peaks[0], 2 * truth, truth / 10);
    }
}
