//! Memory contexts, of one backend or of many.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Column, Document, Table, Tone};
use crate::{
    domain::{
        records::{Backend, ContextTotal, Contexts},
        text::{Text, or_blank},
        units::{KB, Total, difference, signed_size, size, size_or_unknown},
    },
    explain::{
        causes::families::family_of,
        model::{Inspected, MOST_FOLLOWED, Model, WINDOW},
    },
    view::present::sparkline::{SPARK_STEPS, sparkline},
};

fn used(total: u64, free: Option<u64>) -> String {
    size_or_unknown(free.map(|free| total.saturating_sub(free)))
}

/// One name's total over the window, summed over backends.
fn over_time(model: &Model, backends: &[&Backend], name: &Text) -> (i64, Vec<Option<u64>>) {
    let (mut growth, mut sums) = (0i64, vec![None; SPARK_STEPS]);
    let now = model.state.at;
    for series in
        backends.iter().filter_map(|backend| Some(&model.history.of_process(backend.pid)?.inspected))
    {
        let bytes = |seen: &Inspected| {
            seen.largest.iter().find(|(known, _)| known == name).map_or(0, |(_, bytes)| *bytes)
        };
        if let Some(((_, first), last)) = series.from(now - WINDOW).zip(series.at(now)) {
            growth = growth.saturating_add(difference(bytes(last), bytes(first)));
        }
        for (sum, step) in sums.iter_mut().zip(series.steps(now, WINDOW, SPARK_STEPS, bytes)) {
            *sum = step.map(|step| step.saturating_add(sum.unwrap_or(0))).or(*sum);
        }
    }
    (growth, sums)
}

pub struct ByName {
    /// The name in each row.
    pub names: Vec<Text>,
    pub table: Table,
}

/// The `most` names whose contexts add up to the most, over all of `backends`.
pub fn by_name(model: &Model, backends: &[&Backend], most: usize) -> ByName {
    let nodes = backends.iter().flat_map(|backend| &backend.contexts).flat_map(|contexts| &contexts.tree);
    let totals = ContextTotal::by_name(nodes.map(ContextTotal::from));
    let rows = totals.iter().take(most).enumerate().map(|(place, total)| {
        // Only the largest are followed over time.
        let (growth, steps) =
            if place < MOST_FOLLOWED { over_time(model, backends, &total.name) } else { (0, Vec::new()) };
        [
            total.name.to_string(),
            total.count.to_string(),
            size(total.total_bytes),
            used(total.total_bytes, total.free_bytes),
            size_or_unknown(total.free_bytes),
            if growth.unsigned_abs() >= 256 * KB { signed_size(growth) } else { String::new() },
            sparkline(&steps),
            or_blank(family_of(&total.name).map(|family| family.holds)),
        ]
    });
    let columns = [
        Column::text("NAME", 26, 0),
        Column::figure("COUNT", 1),
        Column::figure("TOTAL", 0),
        Column::figure("USED", 2),
        Column::figure("FREE", 5),
        Column::figure("GROWTH", 1),
        Column::text("3 MINUTES", SPARK_STEPS, 3),
        Column { rank: 4, ..Column::rest("HOLDS") },
    ];
    let table = Table { left_out: totals.len().saturating_sub(most) as u64, ..Table::new(columns, rows) };
    ByName { names: totals.into_iter().take(most).map(|total| total.name).collect(), table }
}

pub fn totals(contexts: &[ContextTotal]) -> Table {
    let rows = contexts
        .iter()
        .map(|total| [total.name.to_string(), total.count.to_string(), size(total.total_bytes)]);
    Table::new([Column::text("NAME", 40, 0), Column::figure("COUNT", 0), Column::figure("TOTAL", 0)], rows)
        .cut(6)
}

pub fn tree(contexts: &Contexts) -> Table {
    let rows = contexts.tree.iter().map(|node| {
        [
            format!("{}{}", "  ".repeat(node.depth.into()), node.name),
            node.count.to_string(),
            size(node.total_bytes),
            used(node.total_bytes, node.free_bytes),
            size_or_unknown(node.free_bytes),
        ]
    });
    let columns = [
        Column::text("NAME", 48, 0),
        Column::figure("COUNT", 0),
        Column::figure("TOTAL", 0),
        Column::figure("USED", 1),
        Column::figure("FREE", 2),
    ];
    Table::new(columns, rows)
}

pub fn idents(contexts: &Contexts) -> Table {
    let rows = contexts
        .idents
        .iter()
        .map(|ident| [ident.name.to_string(), size(ident.bytes), ident.ident.to_string()]);
    Table::new([Column::text("NAME", 24, 0), Column::figure("TOTAL", 0), Column::rest("IDENT")], rows)
}

/// What one name is, and who has the most of it.
pub fn document(model: &Model, name: &Text) -> Document {
    let mut document = Document::default();
    document.heading(name.to_string());
    match family_of(name) {
        None => document.text(Tone::Faint, "It is not among the contexts that are known to grow."),
        Some(family) => document.facts([
            ("Holds", Some(family.holds.to_owned())),
            ("Usually freed by", Some(family.lifetime.end().to_owned())),
            ("If it is large", Some("Findings has its cause, which the name alone does not tell".to_owned())),
        ]),
    }
    let held = |backend: &Backend| {
        backend
            .contexts
            .iter()
            .flat_map(|contexts| &contexts.tree)
            .filter(|node| node.name == *name)
            .map(|node| node.total_bytes)
            .total()
    };
    let holders =
        model.state.backends.values().map(|backend| (held(backend), backend)).filter(|(bytes, _)| *bytes > 0);
    let rows = holders.sorted_by_key(|(bytes, _)| Reverse(*bytes)).map(|(bytes, backend)| {
        let doing = backend.activity.query.as_ref().or(backend.session.kind.as_ref());
        [backend.pid.to_string(), size(bytes), or_blank(backend.session.user.as_ref()), or_blank(doing)]
    });
    let columns = [
        Column::figure("PID", 0),
        Column::figure("TOTAL", 0),
        Column::text("USER", 16, 1),
        Column::rest("QUERY"),
    ];
    document.table("Who has it", Table::new(columns, rows).cut(30));
    document
}
