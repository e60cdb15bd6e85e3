//! What it takes to read long recordings.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    scale::{busy, cluster, reading, size, timed, views},
    *,
};

/// Lines of a recording that can be written again at any other time.
struct Template {
    /// What lies between the quotation marks, with the time that it is, if it is one.
    pieces: Vec<(String, Option<Timestamp>)>,
}

impl Template {
    fn new(text: &str) -> Self {
        let time = |piece: &str| piece.ends_with('Z').then(|| piece.parse().ok()).flatten();
        let mut pieces = vec![(String::new(), None)];
        for piece in text.split_inclusive('"') {
            let (text, at) = pieces.last_mut().unwrap();
            *at = piece.strip_suffix('"').and_then(time);
            match at {
                Some(_) => pieces.push(("\"".to_owned(), None)),
                None => *text += piece,
            }
        }
        Self { pieces }
    }

    /// As one segment, whose header has the time `start`.
    fn write(&self, start: Timestamp, file: &fs::File) {
        let by = start.duration_since(self.pieces[0].1.unwrap());
        let mut bytes = Vec::new();
        for (text, time) in &self.pieces {
            bytes.extend(text.as_bytes());
            time.iter().for_each(|time| write!(bytes, "{}", *time + by).unwrap());
        }
        zstd::stream::copy_encode(&bytes[..], file, 3).unwrap();
    }
}

/// A real minute, repeated up to now. `outage` takes the place of ten of them.
fn write_hours(minute: &Path, outage: Option<&Path>, path: &Path, hours: i64) {
    let text = fs::read_to_string(minute).unwrap();
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    let second_header = lines.iter().rposition(|line| line.starts_with(r#"{"pgmemtrace""#)).unwrap();
    // The first tick brings every process, so the state at the minute's end takes its place.
    let segment = |header: &str| {
        Template::new(&[header, lines[second_header + 1], &lines[3..second_header].concat()].concat())
    };
    let (resuming, following) = (segment(lines[0]), segment(&lines[0].replace(r#","first":true"#, "")));
    let outage = outage.map(|path| Template::new(&fs::read_to_string(path).unwrap()));
    let (file, minutes) = (fs::File::create(path).unwrap(), 60 * hours);
    let start = Timestamp::now() - SignedDuration::from_mins(minutes);
    for minute in 0..minutes {
        let template = match (&outage, minute % (minutes / 10) - minutes / 20) {
            (Some(outage), 0) => outage,
            (Some(_), 1) => &resuming,
            _ => &following,
        };
        template.write(start + SignedDuration::from_mins(minute), &file);
    }
}

fn record_minute(cluster: &Cluster) -> PathBuf {
    let minute = cluster.path("minute.jsonl");
    pause(2000);
    run(cluster.tool(&["record", "--duration", "63s", "-o"]).arg(&minute));
    minute
}

fn record_busy_minute(cluster: &Cluster) -> PathBuf {
    let _load = busy(cluster, 200);
    record_minute(cluster)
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
        let times =
            [0.1, 0.3, 0.5, 0.7, 0.9].map(|share| format!("{}s ago", (share * 3600.0 * hours as f64) as i64));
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

/// Twenty clients sort, hash and gather arrays, three times a second between them.
pub fn sizing() {
    let cluster = cluster(20, &["work_mem = 32MB", "max_parallel_workers_per_gather = 0"]);
    let script = "\\set rows random(20000, 100000)\n\\set kind random(1, 3)\n\\if :kind = 1
        SELECT filler FROM pgbench_accounts WHERE aid < :rows ORDER BY hashint4(aid) OFFSET :rows;\n\\elif :kind = 2
        SELECT count(DISTINCT n) FROM (SELECT count(*) n FROM pgbench_accounts WHERE aid < :rows GROUP BY filler || aid) s;\n\\else
        SELECT cardinality(array_agg(filler)) FROM pgbench_accounts WHERE aid < :rows;\n\\endif\n";
    let load = cluster.load(20, script, &["-R", "3"]);
    let (minute, path) = (record_minute(&cluster), cluster.path("long.jsonl.zst"));
    drop(load);
    for hours in [1, 168] {
        write_hours(&minute, None, &path, hours);
        println!("{hours} h, {:.0} MB", size(&path) / MB as f64);
        for arguments in ["report", "size --set work_mem=8MB", "size --memory 300MB"] {
            println!("{arguments}: {:.0} ms", timed(1, || reading(arguments, &path)));
        }
    }
}
