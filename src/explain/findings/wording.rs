//! The lines of evidence for a holding, strongest first, and its remedy in words.

use itertools::Itertools;

use super::holdings::{Holding, Source};
use crate::{
    domain::{
        records::{Call, Plan, PlanNode, Profile, is_plumbing},
        text::{Text, clip, counted, or_blank},
        units::{MB, size},
    },
    explain::causes::{Advice, Evidence, Part, Place},
};

const MOST_PARTS: usize = 4;
const MOST_CALLERS: usize = 4;

/// The node, with the first table beneath it.
fn node_line(plan: &Plan, node: &PlanNode, count: usize) -> String {
    let place = plan.nodes.iter().position(|known| std::ptr::eq(known, node)).unwrap_or(0);
    let mut beneath = plan.nodes[place + 1..].iter().take_while(|below| below.depth > node.depth);
    let table = beneath.find_map(|below| below.relation.as_ref()).filter(|_| node.relation.is_none());
    let facts = [
        Some(size(node.bytes())),
        Some(node.progress()).filter(|progress| !progress.is_empty()),
        plan.cursor.as_ref().map(|name| format!("in the cursor {name}")),
    ];
    format!(
        "{}: {}{}, with {}",
        if count > 1 { format!("The largest of {count} nodes") } else { "Plan node".to_owned() },
        node.label(),
        or_blank(table.map(|table| format!(" over {table}"))),
        facts.into_iter().flatten().join(", ")
    )
}

fn inside_line(calls: &[Call], depth: u32) -> Option<String> {
    let (innermost, callers) = calls.split_last()?;
    let through = callers
        .first()
        .map(|outermost| format!(", {} deep from {}", counted(depth, "call"), outermost.function));
    Some(format!("Inside {innermost}{}", or_blank(through)))
}

/// The innermost functions that were on the stack for much of the growth, and its libraries.
fn callers_line(profile: &Profile) -> Option<String> {
    let heavy = |names: &[(Text, u64)]| {
        names
            .iter()
            .filter(|(_, bytes)| *bytes >= profile.bytes / 3)
            .map(|(name, _)| name.clone())
            .collect_vec()
    };
    let telling = heavy(&profile.functions).into_iter().rev().filter(|name| !is_plumbing(name));
    let (functions, libraries) = (
        telling.take(MOST_CALLERS).map(|name| clip(&name, 60)).join(" < "),
        heavy(&profile.libraries).iter().join(", "),
    );
    match (functions.is_empty(), libraries.is_empty()) {
        (true, true) => None,
        (true, false) => Some(format!("Allocated in {libraries}")),
        (false, true) => Some(format!("Allocated by {functions}")),
        (false, false) => Some(format!("Allocated by {functions}, in {libraries}")),
    }
}

fn contexts_line(part: &Part, evidence: &Evidence) -> Option<String> {
    let names = part.pieces.iter().filter_map(|piece| piece.context()).unique().take(3);
    let names = names.map(|name| match evidence.count(name) {
        0 | 1 => name.to_owned(),
        count => format!("{name} ({count})"),
    });
    let names = Some(names.into_iter().join(", ")).filter(|names| !names.is_empty())?;
    let (allocated, touched) = (part.allocated(), part.touched);
    let untouched = (allocated > touched.saturating_add(touched / 8))
        .then(|| format!(": allocated {}, touched {}", size(allocated), size(touched)));
    Some(format!("In {names}{}", or_blank(untouched)))
}

fn parts_line(parts: &[Part], total: u64) -> Option<String> {
    let listed =
        parts.iter().filter(|part| part.touched >= (total / 32).max(MB)).take(MOST_PARTS).collect_vec();
    let rest = listed.iter().fold(total, |rest, part| rest.saturating_sub(part.touched));
    let rest = (rest >= total / 32).then(|| format!("{} besides", size(rest)));
    let listed = listed
        .iter()
        .map(|part| format!("{} for {}", size(part.touched), part.kind().1))
        .chain(rest)
        .collect_vec();
    (listed.len() > 1).then(|| format!("In parts: {}", listed.join("; ")))
}

pub(super) fn evidence(holding: &Holding, is_one_of_many: bool) -> Vec<String> {
    let (main, evidence) = (holding.main(), &holding.account.evidence);
    let task = or_blank(evidence.task.map(|task| format!(", while {}", task.name())));
    let (mut circumstances, mut ident) = (None, None);
    match holding.source {
        Source::Statement(statement, runs) => {
            let of_many = or_blank((runs > 1).then(|| format!(", the largest of {runs} runs")));
            circumstances = Some(format!("At {}{of_many}{task}", statement.started));
        }
        Source::Working(_) => circumstances = Some(format!("In a statement{task}")),
        Source::Lasting(backend) => {
            let mut idents = backend.contexts.iter().flat_map(|contexts| &contexts.idents);
            let example =
                idents.find(|ident| main.pieces.iter().any(|piece| piece.context() == Some(&ident.name)));
            ident = example.map(|example| {
                format!("The largest {}: {}", example.name, clip(&example.ident.to_string(), 120))
            });
        }
    }
    let (nodes, execution) = (main.nodes(), evidence.execution);
    let inside = execution
        .filter(|_| circumstances.is_some())
        .and_then(|seen| inside_line(&seen.inside, seen.call_depth));
    let cursors = execution
        .filter(|seen| seen.cursors > 1)
        .map(|seen| format!("{} open", counted(seen.cursors, "cursor")));
    [
        is_one_of_many
            .then(|| format!("The largest is backend {}, with {}", holding.pid, size(holding.bytes))),
        circumstances,
        nodes.first().map(|(plan, node)| node_line(plan, node, nodes.len())),
        inside,
        cursors,
        evidence.profile.and_then(callers_line),
        contexts_line(main, evidence),
        ident,
        parts_line(&holding.account.parts, holding.bytes),
        main.largest().lifetime.map(|lifetime| format!("Freed by {}", lifetime.end())),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub(super) fn remedy(part: &Part, advice: &Advice) -> String {
    advice.remedy.clone().unwrap_or_else(|| {
        let unknown = if part.cause.is_some() {
            "No remedy for this has been tested."
        } else {
            "The cause is not known, so no remedy is given."
        };
        let next = match part.largest().place {
            Place::Outside => "`pgmemtrace trace --backend PID` shows what malloc has outstanding, by stack.",
            _ => "`pgmemtrace trace --backend PID --level palloc` shows who allocates it, by stack.",
        };
        format!("{unknown} While it grows, {next}")
    })
}
