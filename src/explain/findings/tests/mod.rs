//! The rules, each against a table of cases. tests/host has them against real servers.

mod causes;
mod kubernetes;
mod rules;
mod urgent;

use std::sync::Arc;

use itertools::Itertools;

use super::*;
use crate::{
    domain::{
        records::*,
        units::{GB, Time},
    },
    testing::SETTINGS,
};

/// An active backend with `megabytes` in one context.
fn backend(pid: Pid, context: &str, megabytes: u64) -> Backend {
    let tree = vec![ContextNode {
        depth: 0,
        name: context.into(),
        count: 1,
        total_bytes: megabytes * MB,
        free_bytes: None,
    }];
    Backend {
        pid,
        activity: Activity { state: Some("active".into()), ..Activity::default() },
        counters: Counters { anon: (megabytes + 3) * MB, ..Counters::default() },
        contexts: Some(Arc::new(Contexts::new(tree, Vec::new()))),
        ..Backend::default()
    }
}

/// A tick that brings these backends, on a host with 16 GB of which `used` are taken.
fn tick(backends: &[Backend], used: u64) -> Tick {
    let limit = Limit { bytes: 16 * GB, used, ..Limit::default() };
    Tick {
        host: Some(Host { limit, page_size: 4096, huge_page_size: Some(2 * MB), ..Host::default() }),
        backends: backends.iter().filter_map(|backend| backend.update_since(&Backend::default())).collect(),
        ..Tick::default()
    }
}

fn findings_after(ticks: impl IntoIterator<Item = Tick>) -> Vec<Finding> {
    let mut model = Model::default();
    ticks.into_iter().for_each(|tick| drop(model.apply(&tick)));
    find(&model, Tense::Present)
}
