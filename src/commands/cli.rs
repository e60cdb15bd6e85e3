//! The command line. This one definition gives the help, the man page and the completions.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{
    Arg, ArgGroup, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, error::ErrorKind,
    parser::ValueSource,
};

use super::{
    guard_flags::GuardFlags,
    recording_flags::{RecordingChoice, RecordingRange},
};
use crate::{
    domain::{
        guard::Rules,
        records::{Level, Pid, Pod},
        sql::{Disclosure, Literals},
        units::{MB, TypedTime, parse_age, parse_duration, parse_size},
    },
    explain::{
        guard::Guard,
        sizing::{Scenario, Setting},
    },
    observe::{
        calls::{TraceOptions, trial},
        collect::Options,
        guard::keeper,
        kernel::CounterSet,
        stacks::lines,
        target::Target,
    },
    view::export::{Weight, csv::Rows},
};

/// Shows what a PostgreSQL server's memory is, who took it and what to do.
///
/// With no command, it shows the live screen, or plain text for each tick when piped. It needs no
/// extension, restart or login, and signals a backend only if you ask for the guard.
#[derive(Parser)]
#[command(name = "pgmemtrace", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub watch: Watch,
    /// Log each step of attaching, and each check that fails
    #[arg(short, long, global = true, help_heading = None)]
    pub verbose: bool,
}

impl Cli {
    /// Like `parse`, but the live screen's flags are refused before a command, which would ignore them.
    pub fn from_arguments() -> Self {
        let mut definition = Self::command();
        let matches = definition.get_matches_mut();
        let is_given = |flag: &&Arg| {
            !flag.is_global_set()
                && matches.try_contains_id(flag.get_id().as_str()).is_ok_and(|is_set| is_set)
                && matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let misplaced = definition.get_arguments().find(is_given).and_then(Arg::get_long);
        if let Some((flag, command)) = misplaced.zip(matches.subcommand_name()) {
            let message = format!("--{flag} comes before `{command}`: put a command's flags after it");
            definition.error(ErrorKind::ArgumentConflict, message).exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Take one complete look, with every backend inspected
    Snapshot {
        #[command(flatten)]
        source: Source,
        #[arg(long, value_enum, default_value_t)]
        format: SnapshotFormat,
    },
    /// Record to a file, or to a directory that rotates
    Record(Box<Record>),
    /// Count one backend's allocator calls for a while
    Trace(Trace),
    /// Show a recording on the screen
    Replay {
        #[command(flatten)]
        recording: RecordingChoice,
        /// Where to start, such as 14:03, "10m ago" or a timestamp from the log [default: the end]
        #[arg(long, value_name = "TIME")]
        at: Option<TypedTime>,
    },
    /// Sum a recording up: findings, statements, backends and post-mortems
    Report {
        #[command(flatten)]
        range: RecordingRange,
        #[arg(long, value_enum, default_value_t)]
        format: ReportFormat,
        /// Compare with this earlier recording
        #[arg(long, value_name = "FILE")]
        baseline: Option<PathBuf>,
    },
    /// Predict a recording's peak under other settings, or recommend settings that fit
    Size(Size),
    /// Write a recording's backends, statements or stacks for another tool
    Export {
        #[command(flatten)]
        range: RecordingRange,
        #[arg(long, value_enum)]
        format: ExportFormat,
        /// What the stacks of folded and pprof are weighed by
        #[arg(long, value_enum, default_value = "growth")]
        weight: Weight,
        /// What the rows of csv are [default: backends]
        #[arg(long, value_enum)]
        rows: Option<Rows>,
    },
    /// Say what works on this host, and how to get the rest
    Doctor {
        #[command(flatten)]
        target: TargetFlags,
    },
    /// Play a few incidents in a throwaway cluster, on the live screen
    Demo {
        /// Stop after this long
        #[arg(long, value_parser = parse_duration)]
        duration: Option<Duration>,
    },
    /// Write the man pages and shell completions into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    #[command(name = trial::COMMAND, hide = true)]
    ProbeTrial {
        #[arg(long)]
        seccomp: bool,
    },
    #[command(name = lines::COMMAND, hide = true)]
    SourceLines { file: PathBuf, common: Option<PathBuf> },
    #[command(name = keeper::COMMAND, hide = true)]
    KeepRations { postmaster: Pid },
}

#[derive(Args, Default)]
#[group(id = "target", multiple = false)]
#[command(next_help_heading = "Which cluster (by default, the only one)")]
pub struct TargetFlags {
    /// The one whose postmaster has this name; "postmaster" finds it whatever it is called
    #[arg(long, value_name = "NAME")]
    pid_of: Option<String>,
    /// The one that this process belongs to
    #[arg(long)]
    pid: Option<Pid>,
    /// The one with this data directory
    #[arg(short = 'D', long, value_name = "PGDATA")]
    pgdata: Option<PathBuf>,
    /// The one in this Kubernetes pod; add /CONTAINER if it has several
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Option<Pod>,
}

impl TargetFlags {
    pub fn target(&self) -> Target {
        let named = self.pid_of.clone().map(Target::Named);
        named
            .or(self.pid.map(Target::Pid))
            .or(self.pod.clone().map(Target::Pod))
            .or(self
                .pgdata
                .as_ref()
                .map(|path| Target::Directory(std::path::absolute(path).unwrap_or(path.clone()))))
            .unwrap_or(Target::Lone)
    }
}

#[derive(Args, Default)]
pub struct Source {
    /// Keep values and comments in statements, passwords included
    #[arg(long)]
    literals: bool,
    /// Keep this key's value from statements' sqlcommenter tags. It may be repeated
    #[arg(long = "tag", value_name = "KEY")]
    tags: Vec<String>,
    /// Use /proc alone, as where BPF cannot load
    #[arg(long)]
    no_bpf: bool,
    #[arg(long, hide = true)]
    software_counters: bool,
    #[command(flatten)]
    pub target: TargetFlags,
}

impl Source {
    pub fn options(&self) -> Options {
        Options {
            target: self.target.target(),
            disclosure: Disclosure {
                literals: if self.literals { Literals::Keep } else { Literals::Mask },
                tag_keys: self.tags.clone(),
            },
            interval: Duration::from_secs(1),
            use_bpf: !self.no_bpf,
            counters: if self.software_counters { CounterSet::Software } else { CounterSet::Hardware },
            trace: None,
            guard: Rules::default(),
            policy: Guard::with,
        }
    }
}

#[derive(Args)]
pub struct Sampling {
    /// The time between ticks
    #[arg(long, default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Stop after this long
    #[arg(long, value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// Also trace allocator calls in the whole cluster, until the budget is spent
    #[arg(long, value_enum, value_name = "LEVEL")]
    trace: Option<Level>,
    /// What --trace may cost a backend beyond one second: a share of the time elapsed, or none
    #[arg(long, default_value = "10%", value_parser = parse_budget, requires = "trace")]
    budget: Budget,
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub guard: GuardFlags,
}

impl Sampling {
    pub fn options(&self) -> Options {
        let trace = self.trace.map(|level| TraceOptions { level, duration: None, budget: self.budget.0 });
        Options { interval: self.interval, trace, guard: self.guard.rules(), ..self.source.options() }
    }
}

#[derive(Args)]
pub struct Watch {
    /// Record to this file as well
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    pub sampling: Sampling,
}

#[derive(Args)]
#[command(group(ArgGroup::new("destination").args(["output", "dir", "listen"]).required(true).multiple(true)))]
pub struct Record {
    /// A new file, compressed if its name ends in .zst; or - for standard output
    #[arg(short, long, value_name = "FILE", conflicts_with = "dir")]
    pub output: Option<PathBuf>,
    /// A directory of recordings, of which the oldest are thinned and then deleted
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// How long --dir keeps recordings, such as 12h or 30d
    #[arg(long, default_value = "7d", value_parser = parse_age, requires = "dir")]
    pub keep: Duration,
    /// How much --dir keeps, of all clusters together
    #[arg(long, default_value = "1GB", value_parser = parse_max_size, requires = "dir")]
    pub max_size: u64,
    /// Record every cluster on the host, each into a directory of its own under --dir
    #[arg(long, conflicts_with_all = ["target", "output", "trace"])]
    pub all: bool,
    /// The most clusters that --all follows at once
    #[arg(long, default_value = "32", value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..), requires = "all")]
    pub max_clusters: u16,
    /// Serve OpenMetrics at /metrics: on a port of the loopback address, or on HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    #[command(flatten)]
    pub sampling: Sampling,
}

#[derive(Args)]
pub struct Trace {
    /// The backend's pid, as the host sees it
    #[arg(long, value_name = "PID")]
    pub backend: Pid,
    #[arg(long, value_enum, default_value = "malloc")]
    level: Level,
    /// Stop after this long
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    /// What it may cost the backend beyond one second: a share of the time elapsed, or none
    #[arg(long, default_value = "10%", value_parser = parse_budget)]
    budget: Budget,
    #[arg(long, value_enum, default_value_t)]
    pub format: TraceFormat,
}

impl Trace {
    pub fn trace_options(&self) -> TraceOptions {
        TraceOptions { level: self.level, duration: Some(self.duration), budget: self.budget.0 }
    }
}

#[derive(Args)]
pub struct Size {
    #[command(flatten)]
    pub range: RecordingRange,
    /// The memory that PostgreSQL may have [default: the recorded limit, less what others had]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,
    /// How many connections there are, each as busy as those that were recorded
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=Scenario::MOST_CONNECTIONS))]
    pub connections: Option<u64>,
    /// A setting to try, such as work_mem=64MB, reports:work_mem=1GB or huge_pages=on. It may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    pub settings: Vec<Setting>,
    #[arg(long, value_enum, default_value_t)]
    pub format: SnapshotFormat,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum SnapshotFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum ReportFormat {
    #[default]
    Text,
    Json,
    Html,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum TraceFormat {
    #[default]
    Text,
    Json,
    Folded,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Csv,
    Folded,
    Pprof,
}

#[derive(Clone, Copy)]
struct Budget(Option<f64>);

fn parse_budget(text: &str) -> Result<Budget, String> {
    match text.trim().strip_suffix('%').map(|percent| percent.trim().parse::<f64>()) {
        Some(Ok(percent @ 0.0..=100.0)) => Ok(Budget(Some(percent / 100.0))),
        _ if text.trim().eq_ignore_ascii_case("none") => Ok(Budget(None)),
        _ => Err("expected a percentage such as 10%, or none".to_owned()),
    }
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    Some(parse_duration(text)?)
        .filter(|interval| allowed.contains(interval))
        .ok_or_else(|| "expected from 10ms to 1h".to_owned())
}

fn parse_max_size(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|bytes| *bytes >= MB / 16)
        .ok_or_else(|| "expected at least 64kB: a number alone is bytes".to_owned())
}

fn parse_memory(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|bytes| *bytes >= MB)
        .ok_or_else(|| "expected a size such as 16GB: a number alone is bytes".to_owned())
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    match text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        // Names are not looked up, which a static binary cannot do as the host does.
        Err(_) => (text.rsplit_once(':').and_then(|(host, port)| {
            let host = host.trim_matches(['[', ']']).replace("localhost", "127.0.0.1");
            Some(SocketAddr::new(host.parse().ok()?, port.parse().ok()?))
        }))
        .ok_or_else(|| "expected a port, or an address such as 0.0.0.0:9753 or [::]:9753".to_owned()),
    }
}
