//! What is particular to a pod: its stops, its working set, and remedies in the terms of its spec.

use std::time::Duration;

use super::{Finding, NOTABLE, Severity, Tense};
use crate::{
    domain::{
        records::{ContainerStop, PodScope},
        text::or_blank,
        units::{KB, MB, size, span},
    },
    explain::{
        blame::{Blame, Holder, Party},
        model::{Model, PostMortem},
    },
};

pub(super) const EVICTED: &str = "evicted";
/// The kubelet gives a pod that it must have gone at once two seconds. A grace period is seldom this short.
const HASTY: Duration = Duration::from_secs(5);
const AGAINST_EVICTION: &str = "`kubectl get events` confirms an eviction. The kubelet first evicts pods that use more \
                                than they request: raise resources.requests.memory to the container's limit.";
pub(super) const DEV_SHM: &str = "a pod gets 64 MB unless an emptyDir with medium: Memory is mounted there, and either \
                                  counts against its limit";

/// A size as a spec has it.
fn quantity(bytes: u64) -> String {
    match bytes.div_ceil(MB) {
        megabytes if megabytes.is_multiple_of(KB) => format!("{}Gi", megabytes / KB),
        megabytes => format!("{megabytes}Mi"),
    }
}

/// What a container's spec needs so that this much shared memory can be in huge pages.
pub(super) fn huge_page_resource(shared: u64, page_size: u64) -> String {
    let bytes = shared.checked_next_multiple_of(page_size).unwrap_or(shared);
    format!("hugepages-{}: {}", quantity(page_size), quantity(bytes))
}

/// The remedy for an OOM kill in a pod. `usual` is the one for any other server.
pub(super) fn kill_remedy(post_mortem: &PostMortem, blame: &Blame, usual: String) -> String {
    let death = &post_mortem.death;
    // A daemon acts on figures of its own, whichever limit is nearest.
    let census = death.census.as_ref().filter(|_| !death.is_by_oom_daemon());
    let scope = census.and_then(|census| census.cgroup.as_deref().map_or(Some(PodScope::Node), PodScope::of));
    let first = match (blame.party, blame.culprits.first().map(|share| &share.holder)) {
        (Party::Outsiders, Some(Holder::Program(_))) if scope == Some(PodScope::Node) => {
            "Give that program's pod a resources.limits.memory, or move it to another node.".to_owned()
        }
        (Party::Outsiders, Some(Holder::Program(_))) if scope.is_some() => {
            "Run that program in a container of its own, with its own resources.limits.memory.".to_owned()
        }
        (Party::Outsiders, Some(Holder::Files)) => {
            "Files in /dev/shm, or in any emptyDir with medium: Memory, count against the pod and outlast a restart of \
             its container: delete them, and keep such files on a disk."
                .to_owned()
        }
        (Party::PageTables, _) => "Use huge pages, with hugepages-2Mi in resources.limits, or pool connections.".to_owned(),
        (Party::SharedMemory, _) => "Lower shared_buffers to about a quarter of the limit.".to_owned(),
        _ => usual,
    };
    let limit = match scope.zip(census.map(|census| quantity(census.limit))) {
        Some((PodScope::Container, limit)) => {
            format!(" Or raise the container's resources.limits.memory, which is {limit}.")
        }
        Some((PodScope::Pod, limit)) => {
            format!(" Or raise resources.limits.memory, which is {limit} for the pod's containers together.")
        }
        Some((PodScope::Node, _)) => {
            " The node ran out, not this container: keep the limits of its pods within what it has."
                .to_owned()
        }
        None => " Whether the pod's limit or the node's memory ran out is not known.".to_owned(),
    };
    let group = death.is_group_kill.then_some(
        " The whole container exited with 137 because the kubelet sets memory.oom.group. With its singleProcessOOMKill, \
         the postmaster would have recovered by itself.",
    );
    first + &limit + &or_blank(group)
}

impl ContainerStop {
    pub fn stopper(&self) -> &'static str {
        if self.in_pod { "Kubernetes" } else { "The container's runtime" }
    }

    fn shortage(&self) -> String {
        format!("the node had only {} of {} available", size(self.host_available), size(self.host_total))
    }

    /// The request in one sentence, without its full stop.
    pub fn summary(&self) -> String {
        let eviction =
            self.may_be_eviction().then(|| format!(", probably to evict the pod: {}", self.shortage()));
        format!("{} asked the container to stop{}", self.stopper(), or_blank(eviction))
    }
}

/// The remedy for a runtime's SIGKILL, which came `waited` after `stop`.
pub(super) fn stop_remedy(stop: &ContainerStop, waited: Duration) -> String {
    let period = if stop.in_pod { "terminationGracePeriodSeconds" } else { "the container's stop timeout" };
    let advice = if stop.may_be_eviction() {
        format!("It was probably an eviction: {}. {AGAINST_EVICTION}", stop.shortage())
    } else if stop.signal == libc::SIGKILL || waited < HASTY && stop.in_pod {
        let events =
            stop.in_pod.then_some(" `kubectl get events` says whether the pod was evicted or deleted.");
        format!("PostgreSQL was given no time to shut down.{}", or_blank(events))
    } else if stop.to_postmaster && stop.signal == libc::SIGTERM {
        "On SIGTERM, the postmaster waits for every client to leave: give the image STOPSIGNAL SIGINT."
            .to_owned()
    } else {
        format!("PostgreSQL had not shut down after {}: raise {period}.", span(waited))
    };
    format!("This was no OOM kill, though the exit code is 137. {advice}")
}

/// An eviction through which PostgreSQL shut down in time. One that killed it has that death's finding.
pub(super) fn eviction(stop: &ContainerStop, post_mortems: &[PostMortem]) -> Option<Finding> {
    let has_killed = post_mortems.iter().any(|post_mortem| post_mortem.death.stop == Some(*stop));
    (stop.may_be_eviction() && !has_killed).then(|| Finding {
        id: EVICTED,
        severity: Severity::Warning,
        summary: stop.summary(),
        evidence: vec![format!("At {}", stop.at)],
        remedy: format!("This was no OOM kill. {AGAINST_EVICTION}"),
        ..Finding::default()
    })
}

pub(super) fn page_cache(model: &Model, tense: Tense) -> Option<Finding> {
    let set = model.state.host.working_set.filter(|set| set.cache >= NOTABLE.max(set.bytes / 5))?;
    Some(Finding {
        id: "working-set-cache",
        bytes: set.cache,
        summary: format!(
            "Of the working set of {} that Kubernetes {}, {} {} page cache",
            size(set.bytes),
            tense.pick("shows", "showed"),
            size(set.cache),
            tense.pick("is", "was")
        ),
        remedy: "That is no leak: the kernel takes it back before it kills. Alert on pgmemtrace_headroom_bytes instead."
            .to_owned(),
        is_context: true,
        ..Finding::default()
    })
}
