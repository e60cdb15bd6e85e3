//! Snapshots and reports as JSON. docs/reference.md lists the names, and programs rely on them.

use std::io::Write;

use anyhow::Result;
use itertools::Itertools;
use serde::{Serializer, ser::SerializeMap};
use serde_json::{Value, json};

use super::{Comparison, Report, json_blame::blame, json_guard::interventions, json_summary};
use crate::{
    domain::{
        records::{
            Backend, Call, Cause, Cluster, ContextTotal, Death, EventKind, Execution, LastState, Ledger,
            Plan, PlanNode, Session, Statement, StatementGroup, Tags, Task,
        },
        text::or_blank,
        units::Time,
    },
    explain::{
        causes::task_of,
        model::{ClusterLedger, Model, PostMortem, holder_of},
    },
    view::present::{events::Item, figures},
};

fn contexts(totals: &[ContextTotal]) -> Value {
    let context = |total: &ContextTotal| {
        json!({
            "name": total.name,
            "count": total.count,
            "total_bytes": total.total_bytes,
            "used_bytes": total.free_bytes.map(|free| total.total_bytes.saturating_sub(free)),
            "free_bytes": total.free_bytes,
        })
    };
    totals.iter().map(context).collect()
}

fn ledger(ledger: &Ledger) -> Value {
    let heap = ledger.heap.as_ref();
    json!({
        "at": ledger.at,
        "total_bytes": ledger.total,
        "inherited_bytes": ledger.inherited,
        "in_contexts_bytes": ledger.in_contexts,
        "retained_bytes": ledger.retained,
        "other_bytes": ledger.other,
        "reclaimable_bytes": heap.map(|heap| heap.reclaimable),
        "estimated": ledger.is_estimate(),
        "malloc": heap.map(|heap| json!({
            "arenas": heap.arenas,
            "held_bytes": heap.held,
            "in_use_bytes": heap.held.saturating_sub(heap.free),
            "free_bytes": heap.free,
            "free_swapped_bytes": heap.swapped,
            "free_bytes_by_size": heap.free_by_size,
            "pinned_by": heap.pinned_by,
        })),
    })
}

fn plan(plan: &Plan) -> Value {
    let node = |node: &PlanNode| {
        let detail = [or_blank(node.subplan.as_ref()), or_blank(node.strategy.as_ref()), node.progress()];
        let detail = detail.iter().filter(|part| !part.is_empty()).join(", ");
        json!({
            "node": node.node,
            "detail": (!detail.is_empty()).then_some(detail),
            "depth": node.depth,
            "relation": node.relation,
            "estimated_rows": node.estimated_rows,
            "seen_rows": node.seen_rows,
            "bytes": node.bytes(),
            "allowed_bytes": node.allowed,
        })
    };
    plan.nodes.iter().map(node).collect()
}

/// `object`, with the fields of the object `more` added.
pub fn with_fields(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// Adds what a statement, a backend and a dead process have in common.
fn with_work(
    object: Value,
    session: &Session,
    tags: &Tags,
    task: Option<Task>,
    seen: Option<&Execution>,
) -> Value {
    let (plans, calls) = seen.map_or((&[][..], &[][..]), |seen| (&seen.plans, &seen.inside));
    let other = |other: &Plan| json!({ "query": other.query, "cursor": other.cursor, "plan": plan(other) });
    let call = |call: &Call| json!({ "function": call.function, "line": call.line, "query": call.query, "trigger": call.is_trigger });
    let fields = json!({
        "role": session.current_role(),
        "tags": tags,
        "task": task,
        "plan": plans.first().map_or(json!([]), plan),
        "plan_query": plans.first().map(|largest| &largest.query),
        "other_plans": Value::from_iter(plans.iter().skip(1).map(other)),
        "inside": Value::from_iter(calls.iter().map(call)),
        "trigger_depth": seen.map(|seen| seen.trigger_depth),
    });
    with_fields(object, fields)
}

fn backend(model: &Model, &(backend, ended): &(&Backend, Option<Time>)) -> Value {
    let figures = figures::for_json().map(|(name, read)| (name, read(model, backend).json()));
    let rest = [
        ("started", json!(backend.born.at)),
        ("ended", json!(ended)),
        ("query_id", json!(backend.activity.query_id)),
        ("settings", json!(backend.details.settings)),
        ("ledger", backend.ledger.as_deref().map(ledger).into()),
        ("unreadable", json!(backend.details.unreadable)),
        ("contexts", contexts(&backend.context_totals())),
        ("idents", json!(backend.contexts.as_ref().map_or(&[][..], |contexts| &contexts.idents))),
    ];
    let seen = model.execution_of(backend);
    with_work(
        figures.chain(rest).collect(),
        &backend.session,
        &backend.activity.tags,
        seen.and_then(|seen| seen.task),
        seen,
    )
}

fn cluster_ledger(ledger: &ClusterLedger) -> Value {
    let around = [
        ("total", ledger.total()),
        ("not postgresql", ledger.not_ours),
        ("page cache", ledger.cache),
        ("swapped", ledger.swapped),
    ];
    let parts = ledger.parts().into_iter().chain(around);
    Value::Object(
        parts.map(|(name, bytes)| (format!("{}_bytes", name.replace(' ', "_")), bytes.into())).collect(),
    )
}

/// What tells a cluster from the others.
pub fn identity(cluster: &Cluster) -> Value {
    json!({
        "pid": cluster.pid,
        "version": cluster.version,
        "port": cluster.port,
        "data_directory": cluster.data_directory,
        "cluster_name": cluster.name,
        "container": cluster.container,
        "pod": cluster.pod,
    })
}

fn cluster(model: &Model) -> Value {
    let (state, ledger) = (&model.state, &model.ledger);
    let (cluster, limit) = (&state.cluster, state.host.nearest_limit());
    let fields = json!({
        "up": cluster.up,
        "unreadable": cluster.unreadable,
        "allocator": cluster.allocator,
        "private_bytes": ledger.private(),
        "shared_bytes": ledger.all_shared(),
        "page_table_bytes": ledger.page_tables,
        "limit_bytes": limit.bytes,
        "limit_kind": limit.kind,
        "limit_cgroup": limit.cgroup,
        "headroom_bytes": limit.headroom(),
        "working_set_bytes": state.host.working_set.map(|set| set.bytes),
        "working_set_cache_bytes": state.host.working_set.map(|set| set.cache),
        "huge_page_saving_bytes": model.huge_page_saving(),
        "ledger": cluster_ledger(ledger),
        "peak": { "at": state.past.peak.at, "ledger": cluster_ledger(&state.past.peak.ledger) },
        "shared_memory": state.shared,
        "missing": cluster.missing,
    });
    with_fields(identity(cluster), fields)
}

fn statement(statement: &Statement) -> Value {
    let (session, work) = (&statement.session, &statement.work);
    let object = json!({
        "pid": statement.pid,
        "kind": session.kind,
        "user": session.user,
        "database": session.database,
        "application": session.application,
        "query": statement.query,
        "query_id": statement.query_id,
        "started": statement.started,
        "ended": statement.ended,
        "peak_bytes": statement.peak_bytes,
        "left_bytes": statement.left_bytes,
        "dynamic_shared_bytes": statement.dsm_bytes,
        "workers": statement.workers,
        "holder": holder_of(statement),
        "contexts": contexts(&statement.contexts),
        "libraries": Value::from_iter(statement.libraries.iter().map(|(name, bytes)| json!({ "name": name, "bytes": bytes }))),
        "settings": statement.settings,
        "temp_bytes": work.temp_bytes,
        "buffers_read": work.buffers_read,
        "buffers_dirtied": work.buffers_dirtied,
        "wal_bytes": work.wal_bytes,
        "full_page_images": work.full_page_images,
        "index_passes": work.index_passes,
    });
    let seen = statement.execution.as_deref();
    with_work(
        object,
        session,
        &statement.tags,
        task_of(statement.task, seen, statement.profile.as_ref()),
        seen,
    )
}

fn statement_group(report: &Report, group: &StatementGroup) -> Value {
    let runs = report
        .timeline
        .runs_of(group)
        .map(|(at, runs)| json!({ "at": at, "runs": runs.count, "peak_bytes": runs.peak_bytes }));
    let worst = (!group.is_mixed()).then_some(&group.worst);
    json!({
        "query": group.text,
        "query_id": worst.map(|worst| worst.query_id),
        "role": worst.map(|worst| worst.session.current_role()),
        "application": worst.map(|worst| &worst.session.application),
        "tags": worst.map(|worst| &worst.tags),
        "runs": group.runs,
        "peak_bytes": group.worst.peak_bytes,
        "mean_peak_bytes": group.peak_bytes.checked_div(group.runs),
        "left_bytes": group.left_bytes,
        "temp_bytes": group.work.temp_bytes,
        "over_time": Value::from_iter(runs),
    })
}

pub fn last_state(state: &LastState) -> Value {
    let object = json!({
        "pid": state.pid,
        "kind": state.session.kind,
        "user": state.session.user,
        "database": state.session.database,
        "application": state.session.application,
        "query": state.query,
        "query_id": state.query_id,
        "private_bytes": state.counters.private(),
        "page_table_bytes": state.counters.page_tables,
        "contexts": contexts(&state.contexts),
        "contexts_from": state.contexts_from,
    });
    let seen = state.execution.as_deref();
    with_work(object, &state.session, &state.tags, task_of(None, seen, state.profile.as_ref()), seen)
}

pub fn death(at: Time, death: &Death, post_mortem: Option<&PostMortem>) -> Value {
    let object = last_state(&death.victim);
    let blame = post_mortem.filter(|post_mortem| post_mortem.death.cause == Cause::OomKill).map(blame);
    let logged = death.kernel.as_ref().map(|report| &report.cgroup);
    let fields = json!({
        "at": at,
        "cause": death.cause,
        "signal": death.signal,
        "sender": death.sender,
        "limit_cgroup": logged.or(death.census.as_ref().map(|census| &census.cgroup)),
        "also_killed": death.also_killed.unwrap_or(0),
        "group_kill": death.is_group_kill,
        "container_stop": death.stop.map(|stop| json!({ "at": stop.at, "signal": stop.signal, "may_be_eviction": stop.may_be_eviction() })),
        "blame": blame,
        "others": Value::from_iter(death.others.iter().flatten().map(last_state)),
        "fastest_grower_pid": post_mortem.map(|first| first.fastest_grower.map(|(pid, _)| pid)),
        "recovered": post_mortem.map(|first| first.recovered),
    });
    with_fields(object, fields)
}

fn events(report: &Report) -> Value {
    let events = report.events.iter().map(|event| {
        let (kind, backend) = match &event.what {
            EventKind::Attached { .. } => ("attached", None),
            EventKind::PostmasterExited { .. } => ("postmaster_exited", None),
            EventKind::Recovered { .. } => ("recovered", None),
            EventKind::Death(_) => ("death", None),
            EventKind::EarlierKill(_) => ("earlier_oom_kill", None),
            EventKind::FailedAllocation { backend, .. } => ("failed_allocation", Some(last_state(backend))),
            EventKind::Alarm(alarm) => {
                ("kill_in_sight", alarm.culprit.as_ref().map(|team| last_state(&team.state)))
            }
            EventKind::Intervention(_) => ("intervention", None),
            EventKind::Freed { .. } => ("freed", None),
            EventKind::ContainerStop(_) => ("container_stop", None),
            EventKind::Notice(_) => ("notice", None),
        };
        json!({ "at": event.at, "kind": kind, "summary": Item::Event(event).summary(), "backend": backend })
    });
    events.collect()
}

/// A list that is made one element at a time, as it is written.
struct Each<'a, T>(&'a [T], &'a dyn Fn(&T) -> Value);

impl<T> serde::Serialize for Each<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(items, to_json) = self;
        serializer.collect_seq(items.iter().map(to_json))
    }
}

pub fn write(
    report: &Report,
    is_snapshot: bool,
    comparison: Option<&Comparison>,
    out: &mut impl Write,
) -> Result<()> {
    let model = &report.model;
    let mut serializer = serde_json::Serializer::pretty(&mut *out);
    let mut object = serializer.serialize_map(None)?;
    if !is_snapshot {
        object.serialize_entry("summary", &json_summary::summary(report))?;
        object.serialize_entry("incidents", &json_summary::incidents(report))?;
    }
    object.serialize_entry("at", &model.state.at)?;
    object.serialize_entry("cluster", &cluster(model))?;
    object.serialize_entry("findings", &report.findings)?;
    object.serialize_entry("backends", &Each(&report.backends(), &|known| backend(model, known)))?;
    object.serialize_entry("events", &events(report))?;
    if !is_snapshot {
        object.serialize_entry("since", &report.past().since)?;
        object.serialize_entry("statements", &Each(&report.statements, &statement))?;
        object.serialize_entry(
            "statement_groups",
            &Each(&model.statement_groups(), &|group| statement_group(report, group)),
        )?;
        object.serialize_entry(
            "deaths",
            &Value::from_iter(
                report
                    .deaths()
                    .map(|(at, known)| death(at, known, PostMortem::of(&report.post_mortems, at, known))),
            ),
        )?;
        object.serialize_entry("totals", &json_summary::totals(report))?;
        object.serialize_entry("interventions", &interventions(&report.events))?;
        object.serialize_entry("trace", &report.past().trace)?;
        let totals = &report.past().totals;
        object.serialize_entry("lost_events", &totals.lost_events)?;
        let left_out = json!({
            "statements": totals.statements_in_sum,
            "backends": totals.processes_in_sum,
            "ticks": totals.lost_ticks,
        });
        object.serialize_entry("left_out", &left_out)?;
        object.serialize_entry("damaged_after", &report.gaps)?;
        object.serialize_entry("baseline", &comparison)?;
    }
    object.end()?;
    Ok(writeln!(out)?)
}
