//! Many clusters under `record --all`.

use std::time::Instant;

use super::{cost::page_fault, scale::timed, *};

pub fn clusters(most: usize) {
    let (_namespace, first) = empty_namespace();
    let mut clusters = Vec::new();
    for count in [2, most] {
        clusters.resize_with(count, || cluster_within(first, &[]).started());
        let directory = clusters[0].path(&format!("all-{count}"));
        let faults = || Spread::of((0..15).map(|_| page_fault()));
        let (untraced, began) = (faults(), Instant::now());
        let arguments = ["record", "--all", "--max-clusters", &count.to_string(), "--listen", "0", "--dir"];
        let recorder = Running::start(inside(first, &arguments).arg(&directory), "recording");
        println!("{count} clusters: attached in {:.1} s", began.elapsed().as_secs_f64());
        pause(5000);
        let pid = children(recorder.pid())[0];
        let before = cpu_time(pid);
        pause(10_000);
        println!(
            "{:.1}% of a CPU, and {:.0} MB with BPF maps",
            (cpu_time(pid) - before) / 100.0,
            memory(pid)
        );
        println!("a page fault: {untraced:.0} ns without, {:.0} ns with", faults());
        let url = format!("http://{}/metrics", recorder.address());
        println!("a scrape: {:.0} ms", Spread::of((0..5).map(|_| milliseconds(|| get(&url, None).unwrap()))));
        println!("stopping: {:.1} s", milliseconds(|| recorder.stop_inside()) / 1e3);
        println!("report: {:.0} ms", timed(3, || pgmemtrace(["report".as_ref(), directory.as_os_str()])));
    }
}
