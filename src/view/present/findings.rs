//! Findings, with their evidence and remedies.

use itertools::Itertools;

use super::{Document, Tone};
use crate::{
    domain::{
        text::{clip, counted, or_blank},
        units::{MB, size},
    },
    explain::findings::{Finding, Severity},
};

/// How much of a statement a finding shows, outside a page.
pub const LONGEST_STATEMENT: usize = 300;

/// The facts that say who ran what.
pub fn culprit(finding: &Finding, longest: usize) -> Vec<(&'static str, Option<String>)> {
    let statements =
        finding.statements.iter().map(|text| ("  Statement", Some(clip(&text.to_string(), longest))));
    let id = ("  Query id", finding.query_id.map(|id| id.to_string()));
    [("  Who", finding.who.clone())].into_iter().chain(statements).chain([id]).collect()
}

/// `is_timed` adds when it was at its worst, unless its evidence says so.
pub fn add(document: &mut Document, finding: &Finding, longest: usize, is_timed: bool) {
    document.gap();
    document.text(
        Tone::Alert(finding.severity),
        format!("{}: {}.", finding.severity.name().to_uppercase(), finding.summary),
    );
    let at = finding.at.to_string();
    let needs_time = is_timed && !finding.evidence.iter().any(|line| line.contains(&at));
    let evidence = finding.evidence.iter().enumerate();
    let evidence = evidence.map(|(at, line)| (if at == 0 { "  Evidence" } else { "" }, Some(line.clone())));
    let more = or_blank((finding.more_pids > 0).then(|| format!(" and {} more", finding.more_pids)));
    let repeats = finding.repeats.filter(|repeats| *repeats > 1 && finding.is_of_event());
    let saving = finding.saves_bytes.filter(|bytes| *bytes >= MB);
    let rest = [
        ("  Backends", (finding.pids.len() > 1).then(|| finding.pids.iter().join(", ") + &more)),
        (
            "  Repeats",
            repeats.map(|repeats| {
                format!("This is the latest of {} with this cause", counted(repeats, "incident"))
            }),
        ),
        ("  Remedy", Some(finding.remedy.clone())),
        ("  Would save", saving.map(|bytes| format!("about {}", size(bytes)))),
    ];
    let when = [("  When", needs_time.then_some(at))];
    document.facts(when.into_iter().chain(evidence).chain(culprit(finding, longest)).chain(rest));
    finding.sql.iter().for_each(|sql| document.text(Tone::Code, format!("  To stop it now: {sql}")));
}

/// The findings of one moment.
pub fn document(findings: &[Finding]) -> Document {
    let mut document = Document::default();
    if findings.iter().all(|finding| finding.severity == Severity::Info) {
        document.text(Tone::Plain, "Nothing here calls for a warning.");
    }
    findings.iter().for_each(|finding| add(&mut document, finding, LONGEST_STATEMENT, false));
    document
}
