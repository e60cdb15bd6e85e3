//! Backends that hold ever more between their statements.

use std::time::Duration;

use itertools::Itertools;

use super::{
    Finding, Severity, Tense,
    ranking::{Ranking, WORTH_LISTING},
    retention::{UNCERTAIN_REMEDY, allocator_name},
    who,
};
use crate::{
    domain::units::{MB, size, span},
    explain::model::{Model, Trend},
};

const SHORTEST_LEAK: Duration = Duration::from_secs(15);
const FEWEST_RISES: usize = 4;
const SMALLEST_LEAK: u64 = 8 * MB;

/// The growth of a trend that has kept rising.
/// A cache that is filling levels off, and one big statement is a single step.
fn leaked(trend: &Trend) -> Option<u64> {
    let (first, last) = (trend.points.first()?, trend.points.last()?);
    let (growth, age) = (last.live.checked_sub(first.live)?, trend.age());
    let midway = trend.points.iter().min_by_key(|point| point.at.since(first.at).abs_diff(age / 2))?;
    let steps =
        trend.points.iter().tuple_windows().map(|(before, after)| after.live.saturating_sub(before.live));
    let rises = steps.filter(|step| *step > growth / 32).count();
    let is_still_rising = last.live.saturating_sub(midway.live) >= growth / 4;
    (age >= SHORTEST_LEAK && rises >= FEWEST_RISES && is_still_rising).then_some(growth)
}

/// `others` are the findings so far, of which one may name the cause.
pub(super) fn find(model: &Model, others: &[Finding], tense: Tense) -> Option<Finding> {
    let trends = &model.state.past.trends;
    let ranking = Ranking::of(model, SMALLEST_LEAK, |backend| leaked(trends.get(&backend.pid)?))?;
    let (largest, growth) = ranking.backends[0];
    let trend = &trends[&largest.pid];
    let age = trend.age();
    let before = |name| trend.first.iter().find(|(first, _)| *first == name).map_or(0, |(_, bytes)| *bytes);
    let grown = largest
        .context_totals()
        .into_iter()
        .map(|total| (total.total_bytes.saturating_sub(before(total.name.clone())), total.name))
        .max();
    let grown = grown.filter(|(bytes, _)| *bytes >= growth / 4);
    let hourly = size((growth as f64 / age.as_secs_f64() * 3600.0) as u64);
    let is_estimate = largest.ledger.as_ref().is_some_and(|ledger| ledger.is_estimate());
    let (subject, outside) = if is_estimate {
        let doubt = format!(
            "The growth is outside contexts. With {}, a leak there cannot be told from freed memory that it keeps",
            allocator_name(model)
        );
        ("memory", doubt)
    } else {
        ("live memory", "The growth is outside contexts".to_owned())
    };
    let holds_the_growth = |finding: &&Finding| {
        finding.cause.is_some()
            && finding.holders.iter().any(|(pid, bytes)| *pid == largest.pid && *bytes >= growth / 2)
    };
    let cause = others.iter().filter(|finding| finding.run.is_none()).find(holds_the_growth);
    let doubt = (is_estimate && grown.is_none()).then_some(UNCERTAIN_REMEDY);
    // A stack that has touched much more than was kept is a statement's, which gives its pages back.
    let matching = trend
        .stacks
        .iter()
        .filter(|(callers, bytes)| !callers.is_empty() && bytes.abs_diff(growth) <= growth / 2);
    let stack = matching.min_by_key(|(_, bytes)| bytes.abs_diff(growth));
    let summary = format!(
        "The {subject} of {} {} growing between statements, by {}",
        who(&ranking.pids),
        tense.pick("keeps", "kept"),
        size(ranking.bytes)
    );
    Some(Finding {
        severity: Severity::Warning,
        evidence: [
            Some(format!(
                "Backend {} gained {} in {}, which is {hourly} an hour",
                largest.pid,
                size(growth),
                span(age)
            )),
            Some(format!("It has been connected for {}", span(model.state.at.since(largest.born.at)))),
            Some(
                grown
                    .as_ref()
                    .map_or(outside, |(bytes, name)| format!("{name} grew the most, by {}", size(*bytes))),
            ),
            stack.map(|(callers, bytes)| {
                format!("{} of new pages were first touched by {callers}", size(*bytes))
            }),
            cause.is_none().then(|| {
                format!(
                    "While it grows, `pgmemtrace trace --backend {} --level leaks` gives the line",
                    largest.pid
                )
            }),
            largest.ledger.as_ref().filter(|ledger| ledger.retained > WORTH_LISTING && !is_estimate).map(
                |ledger| {
                    format!("It fills {} of retained memory before its RSS shows it", size(ledger.retained))
                },
            ),
        ]
        .into_iter()
        .flatten()
        .collect(),
        remedy: format!(
            "Have the pooler replace connections before they grow large: server_lifetime in PgBouncer, or \
             the pool's maximum lifetime. {}",
            cause
                .map(|cause| &*cause.remedy)
                .or(doubt)
                .unwrap_or("That returns the memory, whatever its cause.")
        ),
        ..ranking.finding(model, "slow-leak", summary)
    })
}
