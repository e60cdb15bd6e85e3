//! Snapshots, reports and ticks as documents for people.

use itertools::Itertools;

use super::{Comparison, Report};
use crate::{
    domain::{
        records::Tick,
        text::counted,
        units::{MB, Total, size, span},
    },
    explain::{
        findings::{Finding, Severity},
        model::Model,
    },
    view::present::{
        self, Block, Document, Tone,
        backends::{Arrangement, all_columns, still_columns},
        events::Item,
        figures::position,
    },
};

const MOST_ROWS: usize = 15;
/// The plans of this many statements or backends are shown, if each has this much memory.
const MOST_PLANS: usize = 5;
const WORTH_A_PLAN: u64 = 16 * MB;

pub fn title(model: &Model) -> String {
    let cluster = &model.state.cluster;
    let places =
        [cluster.port.map(|port| format!("port {port}")), cluster.pid.map(|pid| format!("pid {pid}"))];
    present::cluster::names(cluster).chain(places.into_iter().flatten()).join(", ")
}

/// The title and the findings.
pub fn verdict(report: &Report, comparison: Option<&Comparison>) -> Document {
    let (state, past) = (&report.model.state, report.past());
    let since = past.since.unwrap_or(state.at);
    let mut document = Document::default();
    document.text(Tone::Faint, format!("From {since} to {}: {}.", state.at, span(state.age())));
    if past.totals.lost_events > 0 {
        document.text(
            Tone::Alert(Severity::Warning),
            format!("{} lost: the ring buffer was full.", counted(past.totals.lost_events, "event")),
        );
    }
    if past.totals.lost_ticks > 0 {
        document.text(
            Tone::Alert(Severity::Warning),
            format!(
                "{} left out, events aside: the output was stalled.",
                counted(past.totals.lost_ticks, "tick")
            ),
        );
    }
    for gap in &report.gaps {
        document.text(
            Tone::Alert(Severity::Warning),
            format!("The recording is damaged after {gap}, and that part is left out."),
        );
    }
    document.append(present::cluster::missing(&report.model));
    document.append(comparison.map(Comparison::document).unwrap_or_default());
    document.heading("Findings");
    document.append(present::findings::document(&report.findings));
    document
}

/// Everything after the findings.
pub fn details(report: &Report) -> Document {
    let (model, past) = (&report.model, report.past());
    let mut document = Document::default();
    document.table(
        &format!(
            "The cluster's ledger at its peak of {}, at {}",
            size(past.peak.ledger.total()),
            past.peak.at
        ),
        present::cluster::ledger_table(&past.peak.ledger),
    );
    if let Some(set) = present::cluster::working_set(model) {
        document.text(Tone::Faint, format!("At the end, its working set is {set}."));
    }
    let groups = model.statement_groups();
    document.table(
        "The statements that took the most",
        present::statements::table(&groups[..groups.len().min(MOST_ROWS)]),
    );
    let unlisted = groups.iter().skip(MOST_ROWS).map(|group| group.runs).total();
    document.and_more(unlisted, "run");
    let largest = groups.iter().filter(|group| !group.is_mixed() && group.worst.peak_bytes >= WORTH_A_PLAN);
    largest.take(MOST_PLANS).for_each(|group| document.append(present::statements::plans(group)));

    let by_peak = Arrangement { sort: position("peak_private_bytes"), ..Arrangement::default() };
    let rows = by_peak.rows(model, report.backends().into_iter().take(MOST_ROWS));
    document.table("The largest backends, as last seen", by_peak.table(model, &rows, &still_columns()));
    document.and_more(report.backend_count().saturating_sub(rows.len() as u64), "backend");

    let items = Item::all(past).into_iter().rev().collect_vec();
    document.table("Events", present::events::table(&items));
    document.and_more(past.totals.events.saturating_sub(items.len() as u64), "event");
    items
        .into_iter()
        .filter(|item| item.has_details())
        .tail(10)
        .for_each(|item| document.append(item.document()));
    document.append(past.trace.as_ref().map(present::trace::document).unwrap_or_default());
    document
}

pub fn report(report: &Report, comparison: Option<&Comparison>) -> Document {
    let mut document = Document::default();
    document.heading(title(&report.model));
    document.0.extend(verdict(report, comparison).0);
    let columns = report.chart.chunks(report.chart.len().div_ceil(100).max(1));
    document.chart(
        "PostgreSQL's memory, from start to end",
        columns.map(|points| points.iter().map(|(_, ledger)| ledger.total()).max()).collect(),
    );
    document.append(details(report));
    document
}

pub fn snapshot(report: &Report) -> Document {
    let model = &report.model;
    let mut document = Document::default();
    document.heading(format!("{}, at {}", title(model), model.state.at));
    document.append(present::findings::document(&report.findings));
    let arrangement = Arrangement::default();
    let rows = arrangement.rows(model, model.state.backends.values());
    document.table("Backends", arrangement.table(model, &rows, &still_columns()));
    let backends = model.state.backends.values().collect_vec();
    let large = backends.iter().filter(|backend| backend.counters.private() >= WORTH_A_PLAN);
    for backend in large.k_largest_by_key(MOST_PLANS, |backend| backend.counters.private()) {
        document.append(present::backend::plans(model, backend));
    }
    // One look has no growth to show.
    let contexts =
        present::contexts::by_name(model, &backends, MOST_ROWS).table.without(&["GROWTH", "3 MINUTES"]);
    document.table("Contexts, over all backends", contexts);
    document.append(present::cluster::document(model));
    let earlier = Item::all(report.past()).into_iter().filter(|item| item.has_details()).collect_vec();
    document.table("Events", present::events::table(&earlier));
    document
}

/// What the screen shows, for a pipe.
pub fn tick(model: &Model, tick: Option<&Tick>, findings: &[Finding]) -> Document {
    let mut document = Document::default();
    let parts = model
        .ledger
        .parts()
        .into_iter()
        .filter(|(_, bytes)| *bytes > 0)
        .map(|(name, bytes)| format!("{name} {}", size(bytes)));
    document.heading(format!("{}  {}", model.state.at, present::cluster::title(model)));
    document.text(
        Tone::Plain,
        format!("{}  {}", present::cluster::usage(model), present::cluster::outlook(model)),
    );
    document.text(Tone::Plain, parts.into_iter().join("   "));
    let events = tick.iter().flat_map(|tick| &tick.events).map(|event| event.at).collect_vec();
    let items = Item::all(&model.state.past).into_iter().rev().filter(|item| events.contains(&item.at()));
    items.for_each(|item| document.text(Tone::Plain, format!("* {}", item.summary())));
    let warnings = findings.iter().filter(|finding| finding.severity > Severity::Info);
    warnings.for_each(|finding| document.text(Tone::Plain, format!("! {}.", finding.summary)));
    let arrangement = Arrangement::default();
    let rows = arrangement.rows(model, model.state.backends.values());
    document.0.extend([Block::Table(arrangement.table(model, &rows, &all_columns())), Block::Gap]);
    document
}
