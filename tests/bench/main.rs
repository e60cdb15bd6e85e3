//! The measurements behind docs/performance.md. Run by scripts/bench, which says how.

mod cost;
mod fleet;
mod guard;
mod recordings;
mod scale;
mod statements;
#[path = "../support/mod.rs"]
mod support;

use std::{fs, time::Instant};

use support::*;

/// A median, with the quartiles around it.
struct Spread(f64, f64, f64);

impl Spread {
    fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_by(f64::total_cmp);
        let at = |share: f64| samples[((samples.len() - 1) as f64 * share).round() as usize];
        Self(at(0.5), at(0.25), at(0.75))
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let digits = f.precision().unwrap_or(1);
        write!(f, "{:.digits$} ({:.digits$} to {:.digits$})", self.0, self.1, self.2)
    }
}

fn milliseconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    let result = work();
    let elapsed = began.elapsed();
    drop(result);
    elapsed.as_secs_f64() * 1e3
}

/// Of all its threads, in milliseconds.
fn cpu_time(pid: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32)).unwrap();
    std::time::Duration::from(clock.now().unwrap()).as_secs_f64() * 1e3
}

/// What it has resident, and what its BPF maps take in the kernel, in MB.
fn memory(pid: u32) -> f64 {
    let mut maps = std::collections::BTreeMap::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten() {
        let text = fs::read_to_string(entry.path()).unwrap_or_default();
        let field =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
        maps.extend(field("map_id:").zip(field("memlock:")));
    }
    (proc_bytes(pid, "status", "VmRSS") + maps.values().sum::<u64>()) as f64 / MB as f64
}

const BENCHMARKS: [(&str, fn()); 15] = [
    ("default-mode", cost::default_mode),
    ("call-tracing", cost::call_tracing),
    ("bystanders", cost::bystanders),
    ("guard", guard::reaction),
    ("1000-backends", || scale::backends(1000)),
    ("5000-backends", || scale::backends(5000)),
    ("churn", scale::churn),
    ("large-backends", scale::large_backends),
    ("large-statements", statements::large),
    ("50-clusters", || fleet::clusters(50)),
    ("size", recordings::sizing),
    ("long-recording", recordings::long_recording),
    ("page", recordings::page),
    ("healthy", || scale::soak(10)),
    ("soak", || scale::soak(30)),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    for name in &wanted {
        assert!(
            BENCHMARKS.iter().any(|(known, _)| known == name),
            "{name} is none of {:?}",
            BENCHMARKS.map(|(name, _)| name)
        );
    }
    for (name, benchmark) in BENCHMARKS {
        if wanted.iter().any(|wanted| wanted == name)
            || wanted.is_empty() && !["healthy", "soak"].contains(&name)
        {
            println!("\n== {name}");
            benchmark();
        }
    }
}
