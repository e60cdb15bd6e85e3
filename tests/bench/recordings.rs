//! What it takes to read long recordings.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    scale::{busy, cluster, size, views},
    *,
};

fn lines_of(recording: &Path) -> Vec<Value> {
    fs::read_to_string(recording).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn shift_times(value: &mut Value, by: SignedDuration) {
    match value {
        Value::String(text) => {
            if let Ok(time) = text.parse::<Timestamp>() {
                *text = (time + by).to_string();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| shift_times(item, by)),
        Value::Object(fields) => fields.values_mut().for_each(|field| shift_times(field, by)),
        _ => {}
    }
}

/// A real minute, repeated with later times. `outage` takes the place of ten of them.
fn write_hours(minute: &Path, outage: Option<&Path>, path: &Path, hours: i64) {
    let lines = lines_of(minute);
    let second_header = lines.iter().rposition(|line| line["pgmemtrace"] == 1).unwrap();
    let without_time = |tick: &Value| tick.to_string().split_once(',').unwrap().1.to_owned();
    let ticks: Vec<String> = lines[3..second_header].iter().map(without_time).collect();
    let state = lines[second_header + 1].to_string();
    let start = |lines: &[Value]| lines[0].text("at").parse::<Timestamp>().unwrap();
    let at = |seconds: i64| Timestamp::from_second(start(&lines).as_second() - 86_400 + seconds).unwrap();
    let (file, mut resumes) = (fs::File::create(path).unwrap(), false);
    for first in (0..3600 * hours).step_by(60) {
        let mut frame = zstd::Encoder::new(&file, 3).unwrap();
        if let Some(outage) = outage.filter(|_| first % (360 * hours) == 180 * hours) {
            let mut lines = lines_of(outage);
            let by = at(first).duration_since(start(&lines));
            for line in &mut lines {
                shift_times(line, by);
                writeln!(frame, "{line}").unwrap();
            }
            resumes = true;
        } else {
            let is_first = if std::mem::take(&mut resumes) { r#","first":true"# } else { "" };
            write!(frame, "{{\"pgmemtrace\":1,\"at\":\"{}\"{is_first}}}\n{state}\n", at(first)).unwrap();
            for (second, tick) in (first..first + 60).zip(ticks.iter().cycle()) {
                writeln!(frame, "{{\"at\":\"{}\",{tick}", at(second)).unwrap();
            }
        }
        frame.finish().unwrap();
    }
}

fn record_busy_minute(cluster: &Cluster) -> PathBuf {
    let (_load, minute) = (busy(cluster, 200), cluster.path("minute.jsonl"));
    pause(2000);
    run(cluster.tool(&["record", "--duration", "63s", "-o"]).arg(&minute));
    minute
}

/// Many different statements beside the busy backends, and then a death.
fn record_outage(cluster: &mut Cluster) -> PathBuf {
    let (_load, path) = (busy(cluster, 200), cluster.path("outage.jsonl"));
    let recorder = Recorder::start(cluster.tool(&["record", "-o"]).arg(&path), &path);
    for number in 0..150 {
        cluster.sql(&format!(
            "SELECT count(*) FROM (SELECT filler AS sorted_{number}{} FROM pgbench_accounts ORDER BY filler, aid OFFSET 0) s",
            ", bid".repeat(number)
        ));
    }
    let mut victim = cluster.session();
    cluster.hold(&mut victim, 100);
    kill(victim.pid, Signal::SIGKILL);
    recorder.wait_for("the recovery", |report| report["deaths"][0]["recovered"].is_string().then_some(()));
    cluster.wait_until_ready();
    recorder.stop()
}

pub fn page() {
    let mut cluster = cluster(200, &[]);
    let (minute, outage) = (record_busy_minute(&cluster), record_outage(&mut cluster));
    let (day, page) = (cluster.path("day.jsonl.zst"), cache().join("day.html"));
    write_hours(&minute, Some(&outage), &day, 24);
    fs::write(&page, run(pgmemtrace(["report", "--format", "html"]).arg(&day))).unwrap();
    let browser = Browser::start();
    let opening = (0..5).map(|_| {
        browser.open(&page, LAPTOP);
        // Asking for a size makes it lay the page out.
        browser.evaluate("(document.body.offsetHeight, performance.now())").as_f64().unwrap()
    });
    let opening = Spread::of(opening);
    browser.screenshot("day");
    println!("{}", browser.texts("#summary .alert")[0]);
    println!("the page has {:.2} MB, and opens in {opening:.0} ms", size(&page) / MB as f64);
}

pub fn long_recording() {
    let cluster = cluster(200, &[]);
    let minute = record_busy_minute(&cluster);
    for hours in [1, 24] {
        let path = cluster.path("long.jsonl.zst");
        write_hours(&minute, None, &path, hours);
        let times = [0.1, 0.3, 0.5, 0.7, 0.9]
            .map(|share| format!("{}s ago", 86_400 - (share * 3600.0 * hours as f64) as i64));
        let open = |time: &String| {
            let mut terminal = Terminal::open(pgmemtrace(["replay", "--at", time]).arg(&path), 200, 50);
            terminal.wait_for("q quit");
            terminal
        };
        println!(
            "{hours} h, {:.0} MB: opens in {:.0} ms",
            size(&path) / MB as f64,
            Spread::of(times.iter().map(|time| milliseconds(|| open(time))))
        );
        let mut terminal = open(&times[2]);
        views(&mut terminal, "Nothing here calls");
        println!("replay's memory: {} MB", proc_bytes(terminal.child.0.id(), "status", "VmHWM") / MB);
        for (command, format) in [
            ("report", "text"),
            ("report", "html"),
            ("report", "json"),
            ("size", "text"),
            ("export", "csv"),
            ("export", "pprof"),
        ] {
            if hours == 1 || ["text", "csv"].contains(&format) {
                let took = milliseconds(|| {
                    run(pgmemtrace([command, "--format", format]).arg(&path).stdout(Stdio::null()))
                });
                println!("{command} as {format}: {:.1} s", took / 1e3);
            }
        }
        for peer in ["zstdcat FILE", "zstdcat FILE | jq -c .at"] {
            let command = peer.replace("FILE", &path.to_string_lossy());
            println!("{peer}: {:.1} s", milliseconds(|| shell(&format!("{command} >/dev/null"))) / 1e3);
        }
    }

    let directory = cluster.path("archive");
    fs::create_dir(&directory).unwrap();
    write_hours(&minute, None, &directory.join("recording-20200101T000000.000Z.jsonl.zst"), 1);
    run(cluster.tool(&["record", "--duration", "1s", "--max-size", "4MB", "--dir"]).arg(&directory));
    let thinned = size(&directory.join("recording-20200101T000000.000Z.thin.jsonl.zst")) / MB as f64;
    println!("an hour thins to {thinned:.2} MB, and so a week to {:.0} MB", thinned * 168.0);
}
