//! OpenMetrics over HTTP. No label holds SQL, a pid or a user's name, and each has few values.

use std::{
    cell::RefCell, collections::BTreeMap, convert::Infallible, fmt, net::SocketAddr, rc::Rc, time::Duration,
};

use anyhow::{Context, Result};
use hyper::{
    Request, Response, StatusCode, body::Incoming, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use itertools::Itertools;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text::encode},
    metrics::MetricType::{self, Counter, Gauge},
    registry::Registry,
};
use tokio::{net::TcpListener, task::spawn_local, time::timeout};

use crate::{
    domain::{
        records::{Action, Cause, EventKind, Pod, Tick},
        text::or_blank,
        units::totals_by_key,
    },
    explain::{
        causes::families::{UNLISTED, family_of},
        findings::{self, Tense},
        model::Model,
    },
};

const MOST_CONNECTIONS: usize = 32;
const LONGEST_REQUEST: Duration = Duration::from_secs(10);

type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Debug)]
struct Metric {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, f64)>,
}

fn single(name: &'static str, help: &'static str, kind: MetricType, value: Option<u64>) -> Metric {
    Metric { name, help, kind, samples: value.map(|value| (Vec::new(), value as f64)).into_iter().collect() }
}

fn labelled<'a>(
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    label: &'static str,
    values: impl IntoIterator<Item = (&'a str, u64)>,
) -> Metric {
    let samples = values
        .into_iter()
        .map(|(value, figure)| (vec![(label, value.replace([' ', '-'], "_"))], figure as f64));
    Metric { name, help, kind, samples: samples.collect() }
}

/// One cluster's figures as of its last tick.
#[derive(Default)]
struct Cluster {
    /// The number of deaths, indexed by `Cause`.
    deaths: [u64; 3],
    failed_allocations: u64,
    alarms: u64,
    /// Indexed by `Action`.
    interventions: [u64; 3],
    /// The labels that name its pod.
    pod: Labels,
    metrics: Vec<Metric>,
}

impl Cluster {
    fn update(&mut self, model: &Model, tick: &Tick) {
        for event in &tick.events {
            match &event.what {
                EventKind::Death(death) => self.deaths[death.cause as usize] += 1,
                EventKind::FailedAllocation { .. } => self.failed_allocations += 1,
                EventKind::Alarm(_) => self.alarms += 1,
                EventKind::Intervention(done) => self.interventions[done.action as usize] += 1,
                _ => {}
            }
        }
        let (state, ledger, totals) = (&model.state, &model.ledger, &model.state.past.totals);
        let nodes =
            state.backends.values().flat_map(|backend| &backend.contexts).flat_map(|contexts| &contexts.tree);
        let families = totals_by_key(
            nodes.map(|node| (family_of(&node.name).map_or(UNLISTED, |family| family.id), node.total_bytes)),
        )
        .into_iter()
        .sorted();
        let findings = findings::find(model, Tense::Present).into_iter().unique_by(|finding| finding.id).map(
            |finding| {
                (
                    vec![("id", finding.id.to_owned()), ("severity", finding.severity.name().to_owned())],
                    finding.bytes as f64,
                )
            },
        );
        let causes = [("oom_kill", Cause::OomKill), ("killed", Cause::Killed), ("crash", Cause::Crash)];
        let actions = [
            ("cancel", Action::Cancel),
            ("terminate", Action::Terminate),
            ("refuse_memory", Action::RefuseMemory),
        ];
        let largest = state.backends.values().map(|backend| backend.counters.private()).max();
        if let Some(Pod { namespace, name, container }) = &state.cluster.pod {
            let names = [
                ("namespace", namespace.to_string()),
                ("pod", name.to_string()),
                ("container", or_blank(container.as_ref())),
            ];
            self.pod = names.into();
        }
        self.metrics = vec![
            single("up", "Whether the postmaster is running", Gauge, Some(state.cluster.up.into())),
            labelled(
                "memory_bytes",
                "The cluster's ledger, whose parts add up",
                Gauge,
                "part",
                ledger.parts(),
            ),
            labelled("context_bytes", "Memory contexts by what they hold", Gauge, "family", families),
            single("swapped_bytes", "Private memory that is in swap", Gauge, Some(ledger.swapped)),
            single("largest_backend_bytes", "The private memory of the largest process", Gauge, largest),
            single(
                "limit_bytes",
                "The nearest limit: a cgroup's, the host's memory, or its commit limit",
                Gauge,
                Some(state.host.nearest_limit().bytes),
            ),
            single(
                "headroom_bytes",
                "What can still be taken before that limit is reached",
                Gauge,
                Some(state.host.nearest_limit().headroom()),
            ),
            single("page_cache_bytes", "Page cache under the limit", Gauge, Some(ledger.cache)),
            single(
                "working_set_cache_bytes",
                "The page cache in the working set that Kubernetes shows",
                Gauge,
                state.host.working_set.map(|set| set.cache),
            ),
            single("dev_shm_free_bytes", "Room for dynamic shared memory", Gauge, state.host.dev_shm_free),
            single("processes", "The cluster's processes", Gauge, Some(ledger.processes)),
            single("active_backends", "Backends that are running a statement", Gauge, Some(ledger.active)),
            Metric {
                name: "finding_bytes",
                help: "The memory that each current finding is about",
                kind: Gauge,
                samples: findings.collect(),
            },
            labelled(
                "deaths",
                "Processes that a signal ended",
                Counter,
                "cause",
                causes.map(|(name, cause)| (name, self.deaths[cause as usize])),
            ),
            single(
                "failed_allocations",
                "Statements that were refused memory",
                Counter,
                Some(self.failed_allocations),
            ),
            single("kills_in_sight", "Warnings that a kill was in sight", Counter, Some(self.alarms)),
            labelled(
                "interventions",
                "What the guard has done",
                Counter,
                "action",
                actions.map(|(name, action)| (name, self.interventions[action as usize])),
            ),
            labelled(
                "faults",
                "Page faults",
                Counter,
                "kind",
                [("minor", totals.minor_faults), ("major", totals.major_faults)],
            ),
            single(
                "lost_events",
                "Events that did not fit the ring buffer",
                Counter,
                Some(totals.lost_events),
            ),
        ];
    }
}

/// Every cluster's samples, each with its cluster's label.
#[derive(Debug)]
struct Scrape(Vec<Metric>);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for metric in self.0.iter().filter(|metric| !metric.samples.is_empty()) {
            let mut family = encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
            for (labels, value) in &metric.samples {
                let mut sample = family.encode_family(labels)?;
                match metric.kind {
                    Counter => sample.encode_counter::<NoLabelSet, _, f64>(value, None)?,
                    _ => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Metrics(Rc<RefCell<BTreeMap<String, Cluster>>>);

impl Metrics {
    /// Serves until the runtime ends. Returns the address, whose port may have been left to the system.
    pub async fn serve(&self, address: SocketAddr) -> Result<SocketAddr> {
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let (address, metrics, slot) = (listener.local_addr()?, self.clone(), Rc::new(()));
        spawn_local(async move {
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                if Rc::strong_count(&slot) <= MOST_CONNECTIONS {
                    let (metrics, slot) = (metrics.clone(), slot.clone());
                    let service = service_fn(move |request| {
                        std::future::ready(Ok::<_, Infallible>(metrics.respond(&request)))
                    });
                    let connection = http1::Builder::new()
                        .keep_alive(false)
                        .serve_connection(TokioIo::new(stream), service);
                    spawn_local(async move { drop((timeout(LONGEST_REQUEST, connection).await, slot)) });
                }
            }
        });
        Ok(address)
    }

    /// `cluster` has only letters, digits, dots, hyphens and underscores.
    pub fn update(&self, cluster: &str, model: &Model, tick: &Tick) {
        self.0.borrow_mut().entry(cluster.to_owned()).or_default().update(model, tick);
    }

    pub fn forget(&self, cluster: &str) {
        self.0.borrow_mut().remove(cluster);
    }

    fn respond(&self, request: &Request<Incoming>) -> Response<String> {
        let mut merged: Vec<Metric> = Vec::new();
        for (name, cluster) in self.0.borrow().iter() {
            for (at, metric) in cluster.metrics.iter().enumerate() {
                if at == merged.len() {
                    merged.push(Metric { samples: Vec::new(), ..metric.clone() });
                }
                let with_cluster = |(labels, value): &(Labels, f64)| {
                    ([&[("cluster", name.clone())], &cluster.pod[..], &labels[..]].concat(), *value)
                };
                merged[at].samples.extend(metric.samples.iter().map(with_cluster));
            }
        }
        let mut registry = Registry::with_prefix("pgmemtrace");
        registry.register_collector(Box::new(Scrape(merged)));
        let mut body = String::new();
        let response = match request.uri().path() == "/metrics" && encode(&mut body, &registry).is_ok() {
            true => Response::builder()
                .header(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")
                .body(body),
            false => Response::builder()
                .status(StatusCode::NOT_FOUND)
                .body("The metrics are at /metrics.\n".to_owned()),
        };
        response.expect("its parts are constant and valid")
    }
}
