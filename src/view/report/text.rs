//! Snapshots, reports and ticks as documents for people.

use itertools::Itertools;

use super::{
    Comparison, Report,
    contents::{MOST_PLANS, WORTH_A_PLAN},
    room::Room,
};
use crate::{
    domain::{records::Tick, units::size},
    explain::{
        findings::{Finding, Severity},
        model::Model,
    },
    view::present::{
        self, Block, CHART_STEPS, Document, Tone,
        backends::{Arrangement, all_columns, still_columns},
        events::Item,
        glossary,
    },
};

pub fn title(model: &Model) -> String {
    let cluster = &model.state.cluster;
    let places =
        [cluster.port.map(|port| format!("port {port}")), cluster.pid.map(|pid| format!("pid {pid}"))];
    present::cluster::names(cluster).chain(places.into_iter().flatten()).join(", ")
}

pub fn report(report: &Report, comparison: Option<&Comparison>) -> Document {
    let (mut document, room) = (Document::default(), &Room::TEXT);
    document.heading(title(&report.model));
    document.0.extend(report.opening(room).0);
    document.append(report.verdicts(room, comparison));
    document.chart("PostgreSQL's memory, from start to end", report.timeline.totals(CHART_STEPS));
    document.append(report.details(room));
    let details = document.take_folds();
    document.append(details);
    document.append(glossary::document(false));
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
        present::contexts::by_name(model, &backends, Room::TEXT.rows).table.without(&["GROWTH", "3 MINUTES"]);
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
