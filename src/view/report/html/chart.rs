//! The ledger over time, with the limit and the incidents. Only the shapes are SVG, so that labels keep their size.

use std::time::Duration;

use itertools::Itertools;
use maud::{Html, html};

use super::super::{
    Report,
    incidents::{Incident, anchor},
    room::Room,
    timeline::{Step, Timeline},
};
use crate::{
    domain::units::{Time, Total, size, sum},
    explain::model::ClusterLedger,
};

/// The colours of the layers, in their order. Colour-blind readers can tell them apart.
const COLOURS: [&str; 9] =
    ["#4477aa", "#66ccee", "#228833", "#ccbb44", "#aa3377", "#ee7733", "#44bb99", "#ee6677", "#99999955"];
/// A limit that is over this many times the peak would flatten the chart, and is only named, unless others nearly fill it.
const FURTHEST_LIMIT: u64 = 4;
/// Incidents within this share of the width have one label.
const CROWDED: f64 = 0.09;
/// A label that has another within this share has room only for its number.
const NEIGHBOURLY: f64 = 0.14;
/// The seconds between the labels of the time axis are one of these.
const ROUND_SECONDS: [u64; 19] =
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 21_600, 43_200, 86_400, 172_800];
const MOST_TIMES: u64 = 8;

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// What is not PostgreSQL's comes last.
fn layers(ledger: &ClusterLedger) -> Vec<(&'static str, u64)> {
    ledger.parts().into_iter().chain([("not PostgreSQL", ledger.not_ours)]).collect()
}

struct Plot<'a> {
    timeline: &'a Timeline,
    top: u64,
}

impl Plot<'_> {
    /// A path along `figure`, which is broken wherever nothing was recorded. An area goes down to zero at its ends.
    fn path(&self, is_area: bool, figure: impl Fn(&ClusterLedger) -> u64) -> String {
        let steps = self.timeline.steps.values().collect_vec();
        let x = |time: Time| 1000.0 * self.timeline.share(time);
        let y = |step: &Step| 1000.0 - 1000.0 * (figure(&step.ledger) as f64 / self.top as f64).min(1.0);
        let stretches = steps.chunk_by(|earlier, later| !self.timeline.is_gap(earlier, later)).map(|steps| {
            let line = steps.iter().map(|step| format!("{:.1},{:.0}", x(step.at), y(step))).join(" ");
            let (start, end) = (x(steps[0].at), x(steps[steps.len() - 1].at + self.timeline.step_length()));
            if is_area {
                format!("M{start:.1},1000 {line} H{end:.1} V1000 Z")
            } else {
                format!("M{line} H{end:.1}")
            }
        });
        stretches.collect()
    }

    fn sizes(&self) -> Html {
        let step = (self.top / 5).checked_next_power_of_two().unwrap_or(self.top);
        html! { @for bytes in (1..=5).map(|line| step.saturating_mul(line)).filter(|bytes| *bytes < self.top) {
            .size style={ "bottom:" (percent(bytes as f64 / self.top as f64)) } { span { (size(bytes)) } }
        } }
    }

    fn times(&self) -> Html {
        let Timeline { start, length, .. } = *self.timeline;
        let least = length.as_secs() / MOST_TIMES;
        let seconds = ROUND_SECONDS
            .into_iter()
            .find(|seconds| *seconds > least)
            .unwrap_or(least.next_multiple_of(86_400));
        html! { .times { @for time in start.round_times(start + length, Duration::from_secs(seconds)) {
            @let is_midnight = time.clock() == "00:00:00";
            @let format = if seconds < 60 { "%H:%M:%S" } else if is_midnight || seconds >= 86_400 { "%b %-d" } else { "%H:%M" };
            span style={ "left:" (percent(self.timeline.share(time))) } { (time.formatted(format)) }
        } } }
    }

    fn incidents(&self, incidents: &[(usize, &Incident)]) -> Html {
        let share = |incident: &Incident| self.timeline.share(incident.finding.at);
        let mut crowds: Vec<Vec<(usize, &Incident)>> = Vec::new();
        for &(number, incident) in incidents {
            match crowds.last_mut().filter(|crowd| share(incident) - share(crowd[0].1) < CROWDED) {
                Some(crowd) => crowd.push((number, incident)),
                None => crowds.push(vec![(number, incident)]),
            }
        }
        html! {
            @for (_, incident) in incidents {
                i class={ "mark " (incident.finding.severity.name()) } style={ "left:" (percent(share(incident))) } {}
            }
            @for crowd in &crowds {
                @let ((number, first), (last, _)) = (crowd[0], crowd[crowd.len() - 1]);
                @let kind = crowd.iter().map(|(_, incident)| incident.kind()).all_equal_value().unwrap_or("incident");
                @let severity = crowd.iter().map(|(_, incident)| incident.finding.severity).max().unwrap_or_default();
                a class={ "flag " (severity.name()) } href={ "#" (anchor(number)) } style={ "--at:" (percent(share(first))) }
                    title={ (first.finding.at) ": " (first.finding.summary) } {
                    (number) @if last != number { "–" (last) }
                    @let is_near = |other: &&Vec<(usize, &Incident)>| (share(other[0].1) - share(first)).abs() < NEIGHBOURLY;
                    @if crowds.iter().filter(is_near).count() == 1 { span { ": " (kind) } }
                }
            }
        }
    }
}

pub fn figure(report: &Report, room: &Room) -> Html {
    let timeline = &report.timeline;
    let highest = |figure: &dyn Fn(&ClusterLedger) -> u64| {
        timeline.steps.values().map(|step| figure(&step.ledger)).max().unwrap_or(0)
    };
    let (ours, all, limit) = (
        highest(&ClusterLedger::total),
        highest(&|ledger| sum([ledger.total(), ledger.not_ours])),
        highest(&|ledger| ledger.limit),
    );
    if timeline.steps.len() < 2 || ours == 0 {
        return html! {};
    }
    let shows_limit = limit > 0 && (ours >= limit / FURTHEST_LIMIT || all >= limit - limit / FURTHEST_LIMIT);
    let most = if shows_limit { limit.max(all) } else { ours };
    let plot = Plot { timeline, top: most.saturating_add(most / 12) };
    let names = layers(&ClusterLedger::default()).into_iter().map(|(name, _)| name).enumerate();
    let shown = names
        .take(COLOURS.len() - usize::from(!shows_limit))
        .filter(|(at, _)| highest(&|ledger| layers(ledger)[*at].1) > 0);
    let shown = shown.collect_vec();
    html! {
        figure #chart {
            .plot {
                (plot.sizes())
                svg viewBox="0 0 1000 1000" preserveAspectRatio="none" role="img" aria-label="Memory over time" {
                    @for (at, _) in shown.iter().rev() {
                        path fill=(COLOURS[*at]) d=(plot.path(true, |ledger| layers(ledger)[..=*at].iter().map(|(_, bytes)| *bytes).total())) {}
                    }
                    @if shows_limit { path.limit d=(plot.path(false, |ledger| ledger.limit)) {} }
                }
                span.limit style={ "bottom:" (percent(if shows_limit { limit as f64 / plot.top as f64 } else { 0.92 })) } {
                    "limit " (size(limit)) @if !shows_limit { ", far above" }
                }
                (plot.incidents(&report.listed_incidents(room)))
            }
            (plot.times())
            figcaption {
                @for (at, name) in &shown { span { i.key style={ "background:" (COLOURS[*at]) } {} (name) } " " }
                span { "Times are " (timeline.start.formatted("%Z")) }
            }
        }
    }
}
