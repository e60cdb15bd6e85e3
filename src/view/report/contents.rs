//! The parts of a report, which text and the page share.

use itertools::Itertools;

use super::{Comparison, Report, room::Room, timeline::RUN_STEPS};
use crate::{
    domain::{
        records::StatementGroup,
        text::{counted, or_blank},
        units::{MB, Total, size, span},
    },
    explain::findings::Severity,
    view::present::{
        self, Block, Column, Document, Table, Tone,
        backends::{Arrangement, still_columns},
        events::Item,
        figures::position,
        sparkline::{SPARK_STEPS, sparkline},
    },
};

/// Without links, the plans of this many statements or backends are shown, if each has this much memory.
pub const MOST_PLANS: usize = 5;
pub const WORTH_A_PLAN: u64 = 16 * MB;
/// Without links, so many names of each kind are listed.
const MOST_OWNERS: usize = 5;

pub fn statement_anchor(place: usize) -> String {
    format!("statement-{}", place + 1)
}

impl Report {
    /// The summary, and whatever limits what the report can say.
    pub(super) fn opening(&self, room: &Room) -> Document {
        let (state, past, mut document) = (&self.model.state, self.past(), Document::default());
        document.text(
            Tone::Faint,
            format!("From {} to {}: {}.", past.since.unwrap_or(state.at), state.at, span(state.age())),
        );
        document.nest(self.summary(room), |summary| Block::Card("summary".to_owned(), summary));
        let (events, ticks) = (past.totals.lost_events, past.totals.lost_ticks);
        let losses = [
            (events > 0).then(|| format!("{} lost: the ring buffer was full.", counted(events, "event"))),
            (ticks > 0).then(|| {
                format!("{} left out, events aside: the output was stalled.", counted(ticks, "tick"))
            }),
        ];
        let gaps = self
            .gaps
            .iter()
            .map(|gap| format!("The recording is damaged after {gap}, and that part is left out."));
        losses
            .into_iter()
            .flatten()
            .chain(gaps)
            .for_each(|loss| document.text(Tone::Alert(Severity::Warning), loss));
        document.append(present::cluster::missing(&self.model));
        document
    }

    /// The incidents in order, and then the other findings.
    pub(super) fn verdicts(&self, room: &Room, comparison: Option<&Comparison>) -> Document {
        let mut document = Document::default();
        if !self.incidents.is_empty() {
            document.section("incidents", "Incidents");
            document.append(self.incident_list(room));
        }
        document.append(comparison.map(Comparison::document).unwrap_or_default());
        let mut findings = self.findings.iter().filter(|finding| !finding.is_of_event()).peekable();
        if findings.peek().is_some() {
            document.section("findings", "Findings");
        }
        findings.for_each(|finding| present::findings::add(&mut document, finding, room.statement, true));
        document
    }

    /// The statements that took anything, the highest peak first.
    pub(super) fn listed_statements(&self) -> Vec<StatementGroup> {
        let mut groups = self.model.statement_groups();
        groups.retain(|group| group.worst.peak_bytes > 0 || group.work.temp_bytes > 0);
        groups
    }

    fn statements(&self, room: &Room) -> Document {
        let (groups, mut document) = (self.listed_statements(), Document::default());
        if groups.is_empty() {
            return document;
        }
        let (shown, rest) = groups.split_at(groups.len().min(room.rows));
        let over_time = shown.iter().map(|group| sparkline(&self.timeline.peaks_of(group, SPARK_STEPS)));
        let ids = shown.iter().map(|group| or_blank(group.worst.query_id.filter(|_| !group.is_mixed())));
        let mut table = present::statements::table(shown)
            .without(&["LAST"])
            .with(Column { least: SPARK_STEPS, ..Column::text("OVER TIME", SPARK_STEPS, 4) }, over_time)
            .with(Column::figure("QUERY ID", 0), ids);
        table.links = (0..shown.len()).map(statement_anchor).collect();
        document.section("statements", "Statements");
        document.bare_table(table);
        document.and_more(rest.iter().map(|group| group.runs).total(), "run");

        let has_plan = |group: &StatementGroup| !group.is_mixed() && group.worst.peak_bytes >= WORTH_A_PLAN;
        for (place, group) in shown.iter().enumerate() {
            let mut details = Document::default();
            if room.has_links {
                details = present::statements::document(group);
                details.chart(
                    "the peaks of its runs, from the report's start to its end",
                    self.timeline.peaks_of(group, RUN_STEPS),
                );
            } else if has_plan(group) && place < MOST_PLANS {
                details = present::statements::plans(group);
            }
            document.nest(details, |details| Block::Linked(statement_anchor(place), details));
        }
        document
    }

    fn totals(&self, room: &Room) -> Document {
        let mut tables = Document::default();
        for (grouping, owners) in self.owners.lists() {
            let rows = owners
                .iter()
                .map(|owner| [size(owner.peak_bytes), owner.statements.to_string(), owner.name.to_string()]);
            let columns = [
                Column::figure("AT ONCE", 0),
                Column::figure("RUNS", 0),
                Column::rest(&grouping.to_uppercase()),
            ];
            let table = Table::new(columns, rows).cut(if room.has_links { room.rows } else { MOST_OWNERS });
            let mut card = Document::default();
            card.table(&format!("By {grouping}"), table);
            tables.nest(card, |card| Block::Card(format!("by-{grouping}"), card));
        }
        let mut document = Document::default();
        if !tables.0.is_empty() {
            document.section("totals", "Totals");
            document.nest(tables, |tables| Block::Card("owners".to_owned(), tables));
        }
        document
    }

    fn backend_list(&self, room: &Room) -> Document {
        let by_peak = Arrangement { sort: position("peak_private_bytes"), ..Arrangement::default() };
        let largest = self
            .backends()
            .into_iter()
            .filter(|(backend, _)| backend.counters.peak_private > 0)
            .take(room.rows)
            .collect_vec();
        let rows = by_peak.rows(&self.model, largest.iter().map(|(backend, _)| *backend));
        let columns = still_columns();
        let mut table = by_peak.table(&self.model, &rows, &columns);
        let state =
            columns.iter().position(|column| *column == position("state")).expect("it needs no history");
        for (row, cells) in rows.iter().zip(&mut table.rows) {
            if largest
                .iter()
                .any(|(backend, ended)| std::ptr::eq(*backend, row.members[0]) && ended.is_some())
            {
                "ended".clone_into(&mut cells[state]);
            }
        }
        let mut document = Document::default();
        document.section("backends", "Backends");
        document.text(Tone::Faint, "Those with the highest peaks, each as it was last seen.");
        document.bare_table(table);
        document.and_more(self.backend_count().saturating_sub(rows.len() as u64), "backend");
        document
    }

    pub(super) fn items(&self) -> Vec<Item<'_>> {
        Item::among(&self.events, &self.post_mortems).into_iter().rev().collect()
    }

    fn event_list(&self, room: &Room) -> Document {
        let (items, mut document) = (self.items(), Document::default());
        let latest = &items[items.len().saturating_sub(room.rows.max(100))..];
        if latest.is_empty() {
            return document;
        }
        document.section("events", "Events");
        document.bare_table(present::events::table(latest));
        document.and_more(self.past().totals.events.saturating_sub(latest.len() as u64), "event");
        // An incident has its details with it.
        let is_other = |item: &&Item| {
            item.has_details() && self.incidents.iter().all(|incident| incident.finding.at != item.at())
        };
        for item in latest.iter().filter(is_other).tail(room.details / 3) {
            document
                .nest(item.document(), |details| Block::Fold(format!("{}: the details", item.at()), details));
        }
        document
    }

    /// Everything after the findings.
    pub(super) fn details(&self, room: &Room) -> Document {
        let (peak, mut document) = (&self.past().peak, self.statements(room));
        document.append(self.totals(room));
        document.append(self.backend_list(room));
        document.section("ledger", "Ledger");
        document.text(
            Tone::Faint,
            format!("At PostgreSQL's peak of {}, at {}.", size(peak.ledger.total()), peak.at),
        );
        document.bare_table(present::cluster::ledger_table(&peak.ledger));
        if let Some(set) = present::cluster::working_set(&self.model) {
            document.text(Tone::Plain, format!("At the end, the working set is {set}."));
        }
        document.append(self.event_list(room));
        document.append(self.past().trace.as_ref().map(present::trace::document).unwrap_or_default());
        document
    }
}
