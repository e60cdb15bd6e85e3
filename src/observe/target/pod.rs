//! Names a pod from what the kubelet keeps on its node, with no rights on the API.

use itertools::Itertools;

use crate::{
    domain::{
        records::{Pid, Pod, is_kubernetes_name},
        text::Text,
        units::MB,
    },
    observe::process::{Handle, read_proc},
};

/// It has a directory `<namespace>_<name>_<uid>` for each pod, and in that one for each container.
pub const POD_LOGS: &str = "/var/log/pods";

/// As it is mounted here, or else as the host's first process has it.
pub fn pod_logs() -> Option<Handle> {
    [std::process::id(), 1].into_iter().find_map(|pid| Handle::in_root_of(pid, POD_LOGS).ok())
}

fn names_in(directory: &Handle) -> impl Iterator<Item = String> + use<> {
    directory.entries().filter_map(|entry| entry.file_name().into_string().ok())
}

/// The pod with this uid, and the container of it that the process is in.
pub(super) fn pod_of(pid: Pid, uid: &str) -> Option<Pod> {
    let logs = pod_logs()?;
    let directory = names_in(&logs).find(|name| name.rsplit('_').next() == Some(uid))?;
    let (namespace, name, _) = directory.split('_').collect_tuple()?;
    let containers = names_in(&logs.entry(&directory).ok()?).filter(|name| is_kubernetes_name(name));
    // Each container has a file for its termination message, mounted from a directory with its name.
    let mounts = Text::from_c(&read_proc(pid, "mountinfo", MB).unwrap_or_default());
    let container = containers.exactly_one().map(Some).unwrap_or_else(|mut several| {
        several.find(|container| mounts.contains(&format!("/{uid}/containers/{container}/")))
    });
    (is_kubernetes_name(namespace) && is_kubernetes_name(name)).then(|| Pod {
        namespace: namespace.into(),
        name: name.into(),
        container: container.map(Text::from),
    })
}
