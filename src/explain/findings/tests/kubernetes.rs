//! tests/guest/kubernetes has kills on a real node.

use super::*;
use crate::explain::model::PostMortem;

#[test]
fn a_pods_kill_names_only_a_limit_that_is_known_to_have_been_hit() {
    let pod = "/kubepods/burstable/pod0a1b2c3d-0000-4fff-8abc-def012345678";
    let container = format!("{pod}/f00d");
    let remedy = |cgroup: Option<Option<&str>>, is_oom_daemon| {
        let census = cgroup.map(|cgroup| Census {
            cgroup: cgroup.map(Into::into),
            limit: GB,
            programs: vec![Program::of_one("java".into(), 7, GB, 0)],
            ..Census::default()
        });
        let death = Death {
            cause: Cause::OomKill,
            sender: Some(Sender { pid: 9, name: "sender".into(), is_oom_daemon }),
            victim: LastState {
                counters: Counters { anon: GB, ..Counters::default() },
                ..LastState::default()
            },
            census: census.map(Box::new),
            in_pod: true,
            ..Death::default()
        };
        PostMortem { death, ..PostMortem::default() }.finding().remedy
    };
    let (node, unknown) = ("The node ran out", "ran out is not known");
    for (cgroup, is_oom_daemon, expected) in [
        (Some(Some(&*container)), false, "the container's resources.limits.memory, which is 1Gi"),
        (Some(Some(pod)), false, "1Gi for the pod's containers together"),
        (Some(Some("/kubepods")), false, node),
        (Some(None), false, node),
        (Some(Some(UNNAMED_CGROUP)), false, unknown),
        (Some(Some(&*container)), true, unknown),
        (None, false, unknown),
    ] {
        let remedy = remedy(cgroup, is_oom_daemon);
        assert!(remedy.contains(expected), "{cgroup:?}: {remedy}");
        assert_eq!(remedy.contains("another node"), expected == node, "{cgroup:?}: {remedy}");
    }
}
