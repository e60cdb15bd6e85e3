//! What statements and vacuums cost besides their private memory.

use std::{cmp::Reverse, time::Duration};

use itertools::Itertools;

use super::{Finding, NOTABLE, Severity};
use crate::{
    domain::{
        records::{Session, StatementGroup, Task},
        text::counted,
        units::{GB, setting, size, span, sum},
    },
    explain::{causes::Evidence, model::Model},
};

/// It only weighs buffers against WAL, to put tables in order.
const USUAL_BLOCK_SIZE: u64 = 8192;

fn spill(model: &Model, groups: &[StatementGroup]) -> Option<Finding> {
    let group = groups
        .iter()
        .max_by_key(|group| group.work.temp_bytes)
        .filter(|group| group.work.temp_bytes >= NOTABLE)?;
    let (statement, each) = (&group.worst, group.work.temp_bytes / group.runs.max(1));
    let maintaining =
        matches!(Evidence::of_statement(statement).task, Some(Task::BuildingIndex | Task::Rewriting));
    let name = if maintaining { "maintenance_work_mem" } else { "work_mem" };
    let allowed = statement
        .settings
        .map(|settings| if maintaining { settings.maintenance_work_mem } else { settings.work_mem });
    // Rows take two or three times the room in memory that they take in a file.
    let needed = (3 * each.min(GB)).next_power_of_two();
    Some(Finding {
        id: "spill",
        pids: vec![statement.pid],
        bytes: group.work.temp_bytes,
        summary: format!(
            "A statement wrote {} to temporary files, in {}",
            size(group.work.temp_bytes),
            counted(group.runs, "run")
        ),
        evidence: allowed
            .map(|allowed| format!("It ran with {name} = {}", setting(allowed)))
            .into_iter()
            .collect(),
        statements: statement.query.iter().cloned().collect(),
        setting: Some(name),
        remedy: if needed <= GB && 4 * needed < model.state.host.limit.headroom() {
            format!(
                "A spill is safe, and often no slower. If this one is slow, SET {name} = '{}' in its own \
                 session, and compare.",
                setting(needed)
            )
        } else {
            "Leave it: a spill is safe, and avoiding this one would take too much memory.".to_owned()
        },
        is_context: true,
        ..Finding::default()
    })
}

fn index_passes(groups: &[StatementGroup]) -> Option<Finding> {
    let group = groups
        .iter()
        .max_by_key(|group| group.most_index_passes)
        .filter(|group| group.most_index_passes > 1)?;
    let (statement, passes) = (&group.worst, group.most_index_passes);
    let automatic = statement.session.is(Session::AUTOVACUUM);
    let name = if automatic { "autovacuum_work_mem" } else { "maintenance_work_mem" };
    let allowed = statement.settings.map_or(0, |settings| {
        if automatic { settings.autovacuum_work_mem } else { settings.maintenance_work_mem }
    });
    Some(Finding {
        id: "vacuum-index-passes",
        severity: Severity::Warning,
        pids: vec![statement.pid],
        bytes: allowed,
        summary: format!(
            "A vacuum went through the indexes {passes} times, because the dead rows did not fit in {name} \
             ({})",
            setting(allowed)
        ),
        statements: statement.query.iter().cloned().collect(),
        setting: Some(name),
        remedy: format!(
            "With {name} = {}, one pass would do; before 17, more than 1GB is not used. Or vacuum this \
             table sooner, with a lower autovacuum_vacuum_scale_factor.",
            setting(allowed.saturating_mul(passes))
        ),
        is_context: true,
        ..Finding::default()
    })
}

fn autovacuum(model: &Model, groups: &[StatementGroup]) -> Option<Finding> {
    let runs = groups.iter().filter(|group| group.worst.session.is(Session::AUTOVACUUM));
    let runs = runs
        .sorted_by_key(|group| {
            let buffers = sum([group.work.buffers_read, group.work.buffers_dirtied]);
            Reverse(sum([group.work.wal_bytes, buffers.saturating_mul(USUAL_BLOCK_SIZE)]))
        })
        .collect_vec();
    let configuration = model.state.cluster.configuration?;
    let (workers, each) =
        (u64::from(configuration.autovacuum_max_workers), configuration.defaults.autovacuum_work_mem);
    let allowed = workers.saturating_mul(each);
    let is_generous = allowed > model.ledger.limit / 4;
    let most = runs.iter().map(|group| group.worst.peak_bytes).max().or(is_generous.then_some(0))?;
    let cost = |group: &&StatementGroup| {
        let work = &group.work;
        format!(
            "{}: {} in {}; {} buffers read, {} dirtied, {} of WAL with {} full-page images",
            group.text,
            counted(group.runs, "run"),
            span(Duration::from_millis(group.milliseconds)),
            work.buffers_read,
            work.buffers_dirtied,
            size(work.wal_bytes),
            work.full_page_images
        )
    };
    Some(Finding {
        id: "autovacuum",
        bytes: most,
        summary: format!(
            "Autovacuum may take {workers} x {} = {}; {}",
            setting(each),
            size(allowed),
            match most {
                0 => "no run was seen to grow".to_owned(),
                most => format!("the largest run seen took {}", size(most)),
            }
        ),
        evidence: runs.iter().take(5).map(cost).collect(),
        remedy: if is_generous {
            "Set autovacuum_work_mem on its own, lower than maintenance_work_mem: every worker may use it at \
             once."
        } else {
            "Nothing needs changing for memory's sake. A table that is vacuumed too often can have its own \
             autovacuum thresholds."
        }
        .to_owned(),
        is_context: true,
        ..Finding::default()
    })
}

pub(super) fn find(model: &Model, groups: &[StatementGroup]) -> Vec<Finding> {
    [spill(model, groups), index_passes(groups), autovacuum(model, groups)].into_iter().flatten().collect()
}
