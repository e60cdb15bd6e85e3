//! What a recording says of a cluster that runs in Kubernetes, or in some other container. Sizes are bytes.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::domain::{
    text::Text,
    units::{MB, Time},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: Text,
    pub name: Text,
    /// The container's name in the pod's spec.
    pub container: Option<Text>,
}

/// Whether Kubernetes could have given this name. Such a name is safe in a path and in a label.
pub fn is_kubernetes_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric)
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}

impl Pod {
    /// Whether this is what the user asked for, who may have left the container out.
    pub fn is(&self, wanted: &Self) -> bool {
        (&self.namespace, &self.name) == (&wanted.namespace, &wanted.name)
            && (wanted.container.is_none() || self.container == wanted.container)
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)?;
        self.container.iter().try_for_each(|container| write!(f, "/{container}"))
    }
}

impl FromStr for Pod {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let names = Vec::from_iter(text.trim().split('/'));
        if !(2..=3).contains(&names.len()) || !names.iter().copied().all(is_kubernetes_name) {
            return Err(
                "expected NAMESPACE/NAME in lower case, such as default/pg-0, and perhaps /CONTAINER",
            );
        }
        let container = names.get(2).copied().map(Text::from);
        Ok(Self { namespace: names[0].into(), name: names[1].into(), container })
    }
}

/// The uid of the pod whose cgroup is at `path`, or above it. A static pod has a hash in place of one.
pub fn pod_uid(path: &str) -> Option<String> {
    path.split('/').find_map(|name| {
        // `pod<uid>`, or with the systemd driver `kubepods-burstable-pod<uid with underscores>.slice`.
        let (_, rest) = name.rsplit_once("pod")?;
        let uid = rest.split(['.', ':']).next()?.replace('_', "-");
        ((32..=36).contains(&uid.len()) && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-'))
            .then_some(uid)
    })
}

/// What a cgroup is to Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodScope {
    Container,
    /// Its limit is the sum of its containers'.
    Pod,
    /// It has the node's pods in it.
    Node,
}

impl PodScope {
    pub fn of(cgroup: &str) -> Option<Self> {
        let (above, own) = cgroup.rsplit_once('/')?;
        if pod_uid(above).is_some() || pod_uid(own).is_some() && own.contains(':') {
            Some(Self::Container)
        } else if pod_uid(own).is_some() {
            Some(Self::Pod)
        } else {
            cgroup.contains("kubepods").then_some(Self::Node)
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Pod => "pod",
            Self::Node => "node",
        }
    }
}

/// Stands for the cgroup whose limit was hit, where the kernel's report was rate-limited and does not name it.
pub const UNNAMED_CGROUP: &str = "unknown";

/// "cgroup /db", or "the container's memory limit".
pub fn describe_cgroup(cgroup: &str) -> String {
    match PodScope::of(cgroup) {
        Some(PodScope::Node) => "the node's allocatable memory".to_owned(),
        Some(scope) => format!("the {}'s memory limit", scope.name()),
        None if cgroup == UNNAMED_CGROUP => "a cgroup that the kernel did not name".to_owned(),
        None => format!("cgroup {cgroup}"),
    }
}

/// A container's memory as `kubectl top` shows it: all of it but the inactive page cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    pub bytes: u64,
    /// The page cache that is left in it.
    pub cache: u64,
}

/// A container runtime's first signal to stop the cluster's container.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContainerStop {
    pub at: Time,
    pub signal: i32,
    /// It went to the postmaster itself, and not to a program that runs the postmaster.
    pub to_postmaster: bool,
    pub in_pod: bool,
    pub host_total: u64,
    /// As the kubelet counts it: what is free, and the inactive page cache.
    pub host_available: u64,
}

impl ContainerStop {
    /// The kubelet's own threshold is not known here. It is 100Mi by default, and up to 750Mi or 5% in clouds.
    pub fn may_be_eviction(&self) -> bool {
        self.in_pod && self.host_available < (self.host_total / 10).max(256 * MB)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroups_of_each_driver_are_understood() {
        let uid = "0a1b2c3d-0000-4fff-8abc-def012345678";
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for (cgroup, scope) in [
            (format!("/kubepods/burstable/pod{uid}/f00d"), Some(PodScope::Container)),
            (format!("/../../pod{uid}"), Some(PodScope::Pod)),
            (format!("/kubepods.slice/kubepods-burstable.slice/{slice}"), Some(PodScope::Pod)),
            (format!("/kubepods.slice/{slice}/crio-f00d.scope/container"), Some(PodScope::Container)),
            (
                format!("/system.slice/containerd.service/{slice}:cri-containerd:f00d"),
                Some(PodScope::Container),
            ),
            ("/kubelet.slice/kubelet-kubepods.slice".to_owned(), Some(PodScope::Node)),
            (format!("/machine.slice/libpod-{}.scope", "f".repeat(64)), None),
        ] {
            assert_eq!(PodScope::of(&cgroup), scope, "{cgroup}");
            let is_of_pod = matches!(scope, Some(PodScope::Container | PodScope::Pod));
            assert_eq!(pod_uid(&cgroup).as_deref(), is_of_pod.then_some(uid), "{cgroup}");
        }
    }

    #[test]
    fn a_pod_is_typed_with_its_namespace() {
        let pod = |typed: &str| typed.parse::<Pod>();
        let full = pod("db/pg-0/postgres").unwrap();
        assert!(full.is(&pod(" db/pg-0 ").unwrap()) && !full.is(&pod("db/pg-0/exporter").unwrap()));
        assert!(["pg-0", "db/", "db/../x", "DB/pg-0", "a/b/c/d"].iter().all(|typed| pod(typed).is_err()));
    }
}
