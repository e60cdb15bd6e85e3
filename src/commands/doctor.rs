//! Tries each thing that pgmemtrace relies on, and says how to get what is missing.

use anyhow::{Context, Result, anyhow, ensure};

use super::print;
use crate::{
    commands::cli::Source,
    domain::text::counted,
    observe::{
        calls::trial,
        collect::{Collector, Options},
        kernel::{Cgroups, KernelLog, MappingHook, Tracer, privileges},
        process::read_stat,
        stacks::debug_files,
        target::{POD_LOGS, Target, pids, pod_logs},
    },
    view::{
        present::{self, Document},
        report::Report,
    },
};

#[derive(Default)]
struct Checks(Vec<(&'static str, Option<String>)>);

/// One of these runs on every node, outside any pod.
const NODE_PROGRAMS: [&str; 5] = ["kubelet", "containerd", "containerd-shim", "crio", "conmon"];

/// The kubelet gives every container this variable.
fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

impl Checks {
    fn add(&mut self, subject: &str, outcome: Result<String>) -> bool {
        let (mark, text) = outcome
            .as_ref()
            .map_or_else(|error| ("missing", format!("{error:#}")), |text| ("ok", text.clone()));
        self.0.push((mark, Some(format!("{subject}: {text}"))));
        outcome.is_ok()
    }

    /// What a pod's spec has to grant.
    fn pod(&mut self) {
        for capability in privileges::FOR_RECORDING.iter().filter(|capability| !capability.is_held()) {
            let (name, purpose) = (capability.name, capability.purpose);
            self.add("Capability", Err(anyhow!("add {name} to securityContext.capabilities, for {purpose}")));
        }
        let sees_node = pids().filter_map(read_stat).any(|stat| NODE_PROGRAMS.contains(&&*stat.comm));
        let processes = sees_node.then(|| "the node's are in sight".to_owned());
        self.add("Processes", processes.context("set hostPID: true to see other pods"));
        let names = pod_logs().map(|_| format!("they come from {POD_LOGS}"));
        self.add("Names of pods", names.with_context(|| format!("mount the node's {POD_LOGS}")));
        // A container's own mount does not reach up to its pod's cgroup.
        let cgroups = Cgroups::of(std::process::id()).pod_uid.map(|_| "the node's are in sight".to_owned());
        self.add("Cgroups", cgroups.context("mount the node's /sys/fs/cgroup"));
    }

    fn kernel(&mut self) -> bool {
        let hooks = Tracer::load().map(|tracer| {
            let mappings = match tracer.mapping_hook {
                MappingHook::MmapLock => "mmap_lock",
                MappingHook::Fentry => "fentry",
                MappingHook::Kprobes => "kprobes",
                MappingHook::SysEnter => "sys_enter, which adds to every system call on the host, since fentry and kprobes are refused",
            };
            format!("all load; mappings are seen through {mappings}")
        });
        let has_bpf = self.add("BPF hooks", hooks);
        let calls = trial::run(true, 0).map(|costs| match costs.returning {
            Some(_) => "uprobes work, under seccomp too".to_owned(),
            None => "uprobes work; under seccomp, this kernel cannot show what is outstanding".to_owned(),
        });
        self.add("Call tracing", calls);
        let log = KernelLog::open().map(|log| match log {
            KernelLog::Device(_) => "/dev/kmsg can be read".to_owned(),
            KernelLog::Syslog { .. } => {
                "/dev/kmsg cannot be read, and the syslog call stands in for it".to_owned()
            }
        });
        self.add("The kernel's log", log);
        let refused = privileges::protect_from_oom();
        let protection = if refused.is_empty() {
            Ok("memory is locked, and the OOM killer will spare it".to_owned())
        } else {
            Err(anyhow!(refused.join("; ")))
        };
        self.add("Outliving an incident", protection);
        has_bpf
    }

    fn cluster(&mut self, target: &Target) -> Result<()> {
        let postmaster = target.find_running()?;
        let options = Options { target: Target::Pid(postmaster.pid), ..Source::default().options() };
        let model = Report::of_tick(&Collector::new(options)?.snapshot()?).model;
        let (cluster, limit) = (&model.state.cluster, &model.state.host.limit);
        self.add("Cluster", Ok(format!("{}; {}", present::cluster::title(&model), postmaster.describe())));
        for gap in cluster.missing.iter().filter(|gap| !gap.contains("without BPF")) {
            self.0.push(("missing", Some(gap.to_string())));
        }
        let unread = model.state.backends.values().filter_map(|backend| backend.details.unreadable.as_ref());
        let inspected = match unread.clone().next() {
            None => Ok(format!(
                "every process has a ledger; the allocator is {}",
                cluster.allocator.as_deref().unwrap_or("unknown")
            )),
            Some(reason) => Err(anyhow!("it failed for {}: {reason}", counted(unread.count(), "process"))),
        };
        self.add("Inspection", inspected);
        self.add("Debug information", debug_files::check(postmaster.pid).map(str::to_owned));
        self.add("Limit", Ok(format!("the nearest is {}", present::cluster::nearest_limit(&model))));
        self.add(
            "Pressure",
            limit
                .pressure
                .map(|_| "the kernel reports it".to_owned())
                .ok_or_else(|| anyhow!("boot with psi=1 to see it")),
        );
        let hardware = cluster
            .no_hardware
            .as_ref()
            .map_or_else(|| Ok("they can be read".to_owned()), |reason| Err(anyhow!("{reason}")));
        self.add("Hardware counters", hardware);
        Ok(())
    }
}

pub fn run(target: &Target) -> Result<()> {
    let mut checks = Checks::default();
    if is_in_pod() {
        checks.pod();
    } else {
        privileges::require()?;
    }
    let has_bpf = checks.kernel();
    let cluster = checks.cluster(target);
    // With no cluster named, the host alone is worth checking.
    if let (Err(error), Target::Lone) = (&cluster, target) {
        checks.0.push(("skipped", Some(format!("Cluster: {}", format!("{error:#}").replace('\n', ";")))));
    }
    let mut document = Document::default();
    document.facts(checks.0);
    print(&document)?;
    ensure!(has_bpf, "BPF cannot load here, so pgmemtrace would go on with /proc and inspection alone");
    if matches!(target, Target::Lone) { Ok(()) } else { cluster }
}
