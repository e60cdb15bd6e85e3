//! A report's summary, incidents and totals, as JSON.

use serde_json::{Value, json};

use super::Report;

pub(super) fn summary(report: &Report) -> Value {
    let (peak, first) = (&report.past().peak, report.first_concern());
    json!({
        "text": report.headline(),
        "incidents": report.incident_count(),
        "peak_bytes": peak.ledger.total(),
        "peak_at": peak.at,
        "limit_bytes": peak.ledger.limit,
        "first": first.map(|finding| json!({ "id": finding.id, "summary": finding.summary, "remedy": finding.remedy, "sql": finding.sql })),
    })
}

pub(super) fn incidents(report: &Report) -> Value {
    let incidents = (1..).zip(&report.incidents).map(|(number, incident): (usize, _)| {
        let finding = &incident.finding;
        json!({
            "number": number,
            "at": finding.at,
            "id": finding.id,
            "cause": finding.cause,
            "summary": finding.summary,
            "pid": finding.pids.first(),
            "who": finding.who,
            "query": finding.statements.first(),
            "query_id": finding.query_id,
            "remedy": finding.remedy,
            "repeat_of": incident.repeats.map(|(first, _)| first),
        })
    });
    incidents.collect()
}

pub(super) fn totals(report: &Report) -> Value {
    report.owners.lists().map(|(grouping, owners)| (grouping, json!(owners))).collect()
}
