//! What went wrong, in order of time; and the summary that a report opens with.

use itertools::Itertools;

use super::{Report, room::Room};
use crate::{
    domain::{
        records::{Event, EventKind},
        text::{counted, or_blank},
        units::size,
    },
    explain::{
        findings::{self, Finding, Severity},
        model::PostMortem,
    },
    view::present::{self, Block, Document, Tone, events::Item},
};

/// A death, a refused allocation, an intervention or an eviction.
pub struct Incident {
    pub finding: Finding,
    source: Source,
    /// The number of the first incident with its cause, and how many of those came before it.
    pub repeats: Option<(usize, usize)>,
}

/// An index into the report's post-mortems, or into its events.
#[derive(Clone, Copy)]
enum Source {
    PostMortem(usize),
    Event(usize),
}

impl Incident {
    pub fn all(events: &[Event], post_mortems: &[PostMortem]) -> Vec<Self> {
        let deaths = post_mortems
            .iter()
            .enumerate()
            .map(|(at, post_mortem)| (post_mortem.finding(), Source::PostMortem(at)));
        let others = events
            .iter()
            .enumerate()
            .filter_map(|(at, event)| Some((findings::of_event(event, post_mortems)?, Source::Event(at))));
        let mut incidents: Vec<Self> = Vec::new();
        // The index of each cause's first incident, and how many it has had.
        let mut causes: Vec<(usize, usize)> = Vec::new();
        for (finding, source) in deaths.chain(others).sorted_by_key(|(finding, _)| finding.at) {
            let cause = causes.iter_mut().find(|(first, _)| incidents[*first].finding.is_repeat_of(&finding));
            let repeats = cause.map(|(first, count)| (*first + 1, std::mem::replace(count, *count + 1)));
            causes.extend(repeats.is_none().then_some((incidents.len(), 1)));
            incidents.push(Self { finding, source, repeats });
        }
        incidents
    }

    pub fn kind(&self) -> &'static str {
        match self.finding.id {
            "oom-kill" => "OOM kill",
            "killed" => "non-OOM kill",
            "failed-allocation" => "failed allocation",
            "evicted" => "eviction",
            id => id,
        }
    }
}

pub fn anchor(number: usize) -> String {
    format!("incident-{number}")
}

impl Report {
    fn item(&self, incident: &Incident) -> Item<'_> {
        match incident.source {
            Source::PostMortem(at) => Item::Death(&self.post_mortems[at]),
            Source::Event(at) => Item::Event(&self.events[at]),
        }
    }

    /// The crashes that are older than the post-mortems that are kept.
    fn earlier_crashes(&self) -> usize {
        let is_crash =
            |event: &&Event| matches!(&event.what, EventKind::Death(death) if death.others.is_some());
        self.events.iter().filter(is_crash).count().saturating_sub(self.post_mortems.len())
    }

    pub(super) fn incident_count(&self) -> usize {
        self.incidents.len() + self.earlier_crashes()
    }

    /// What to deal with first: whatever has to be stopped right now, or else the most important warning.
    pub(super) fn first_concern(&self) -> Option<&Finding> {
        let urgent = self.findings.iter().find(|finding| finding.sql.is_some());
        urgent.or(self.findings.first().filter(|finding| finding.severity > Severity::Info))
    }

    /// How many incidents there were, and how near the peak came to the limit.
    pub(super) fn headline(&self) -> String {
        let kinds = self.incidents.iter().map(Incident::kind).counts().into_iter();
        let kinds = kinds.sorted_by_key(|(kind, count)| (std::cmp::Reverse(*count), *kind));
        let kinds = kinds.map(|(kind, count)| counted(count, kind)).join(", ");
        let incidents = match self.incident_count() {
            0 => "No incident".to_owned(),
            count => format!("{}: {kinds}", counted(count, "incident")),
        };
        let peak = &self.past().peak;
        let (total, limit) = (peak.ledger.total(), peak.ledger.limit);
        let share = (limit > 0).then(|| {
            format!(", {:.0}% of the limit of {}", 100.0 * total as f64 / limit as f64, size(limit))
        });
        let others = (peak.ledger.not_ours > total / 4 && peak.ledger.not_ours > limit / 10)
            .then(|| format!(" Other programs and the kernel had {}.", size(peak.ledger.not_ours)));
        match total {
            0 => format!("{incidents}. PostgreSQL was not running."),
            _ => format!(
                "{incidents}. PostgreSQL's peak was {}{}, at {}.{}",
                size(total),
                or_blank(share),
                peak.at,
                or_blank(others)
            ),
        }
    }

    pub(super) fn summary(&self, room: &Room) -> Document {
        let mut document = Document::default();
        let concern = self.first_concern();
        document
            .text(Tone::Alert(concern.map_or(Severity::Info, |finding| finding.severity)), self.headline());
        let Some(finding) = concern else {
            document.text(Tone::Plain, "Nothing here calls for a warning.");
            return document;
        };
        let repeats = finding.repeats.filter(|repeats| *repeats > 1 && finding.is_of_event());
        let why = format!(
            "{}.{}",
            finding.summary,
            or_blank(repeats.map(|repeats| format!(" The same cause struck {repeats} times.")))
        );
        let steps = [
            ("  Right now", finding.sql.clone()),
            ("  Do first", Some(finding.remedy.clone())),
            ("  Why", Some(why)),
        ];
        document.facts(steps.into_iter().chain(present::findings::culprit(finding, room.statement)));
        document
    }

    /// The incidents that there is room for, each with its number. New causes go before repeats, and later before earlier.
    pub(super) fn listed_incidents(&self, room: &Room) -> Vec<(usize, &Incident)> {
        let numbered = (1..).zip(&self.incidents);
        let few = numbered
            .filter(|(_, incident)| incident.repeats.is_none_or(|(_, before)| before <= room.repeats_of_one));
        let kept =
            few.k_largest_by_key(room.incidents, |(number, incident)| (incident.repeats.is_none(), *number));
        kept.sorted_by_key(|(number, _)| *number).collect()
    }

    pub(super) fn incident_list(&self, room: &Room) -> Document {
        let (mut document, listed) = (Document::default(), self.listed_incidents(room));
        let with_details = listed.iter().filter(|(_, incident)| self.item(incident).has_details());
        let detailed = with_details
            .k_largest_by_key(room.details, |(number, incident)| (incident.repeats.is_none(), *number));
        let detailed = detailed.map(|(number, _)| *number).collect_vec();
        for (number, incident) in &listed {
            let (finding, mut card) = (&incident.finding, Document::default());
            card.text(
                Tone::Alert(finding.severity),
                format!("{number}. {}: {}.", finding.at, finding.summary),
            );
            let remedy = match incident.repeats {
                Some((first, _)) if listed.iter().any(|(number, _)| *number == first) => {
                    format!("As for {first}, which had the same cause.")
                }
                _ => finding.remedy.clone(),
            };
            card.facts(
                present::findings::culprit(finding, room.statement)
                    .into_iter()
                    .chain([("  Remedy", Some(remedy))]),
            );
            if detailed.contains(number) {
                let title = if matches!(incident.source, Source::PostMortem(_)) {
                    "The post-mortem"
                } else {
                    "The details"
                };
                card.nest(self.item(incident).document(), |details| Block::Fold(title.to_owned(), details));
            }
            document.nest(card, |card| Block::Card(anchor(*number), card));
        }
        document.and_more((self.incident_count() - listed.len()) as u64, "incident");
        if detailed.len() == room.details && listed.len() > detailed.len() {
            document.text(
                Tone::Faint,
                format!("Only {} have their details here: --from and --to pick others.", room.details),
            );
        }
        document
    }
}
