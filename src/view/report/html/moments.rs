//! Who was behind each moment of the chart, as data for the page's script.

use itertools::Itertools;
use maud::{Html, html};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::super::{Report, contents::statement_anchor, timeline::Holder};
use crate::{
    domain::{
        records::StatementGroup,
        text::{clip, or_blank},
        units::size,
    },
    view::present::events::Item,
};

const MOST_EVENTS: usize = 5;
/// Once the texts have this many bytes, further ones are cut short.
const MOST_TEXT: usize = 1 << 20;

/// Each text once, since the same statements are behind most moments.
#[derive(Default)]
struct Texts {
    all: Vec<String>,
    places: FxHashMap<String, usize>,
    bytes: usize,
}

impl Texts {
    fn place(&mut self, text: String) -> usize {
        *self.places.entry(text).or_insert_with_key(|text| {
            self.all.push(clip(text, if self.bytes < MOST_TEXT { 2000 } else { 100 }));
            self.bytes += text.len().min(2000);
            self.all.len() - 1
        })
    }

    fn row(&mut self, holder: &Holder, link: Option<String>) -> Value {
        let session = &holder.session;
        let who = [session.current_role(), session.application.as_ref()]
            .into_iter()
            .flatten()
            .filter(|name| !name.is_empty())
            .join(", ");
        let doing = match &holder.query {
            Some(query) if holder.is_running => query.to_string(),
            Some(query) => format!("idle, after {query}"),
            None => or_blank(session.kind.as_ref()),
        };
        json!([holder.pid, size(holder.bytes), self.place(who), self.place(doing), link])
    }
}

fn data(report: &Report) -> Value {
    let (timeline, mut texts) = (&report.timeline, Texts::default());
    let keys = report.listed_statements().iter().map(StatementGroup::key).collect_vec();
    let steps = timeline.steps.values().collect_vec();
    let nearest =
        |item: &Item| steps.iter().position_min_by_key(|step| step.at.milliseconds_after(item.at()).abs());
    let events =
        report.items().into_iter().filter(|item| item.at() >= timeline.start).into_group_map_by(nearest);
    let moments = steps.iter().enumerate().map(|(at, step)| {
        let backends = step.backends.iter().map(|holder| texts.row(holder, None)).collect_vec();
        let link = |key| keys.iter().position(|known| known == key).map(statement_anchor);
        let statements =
            step.statements.iter().map(|(holder, key)| texts.row(holder, link(key))).collect_vec();
        let happened = events.get(&Some(at)).map_or(&[][..], Vec::as_slice);
        let more =
            (happened.len() > MOST_EVENTS).then(|| format!("And {} more", happened.len() - MOST_EVENTS));
        let happened = happened
            .iter()
            .take(MOST_EVENTS)
            .map(|item| format!("{} {}", item.at().clock(), item.summary()))
            .chain(more);
        json!({
            "share": (timeline.share(step.at) * 1e4).round() / 1e4,
            "title": format!("{}: PostgreSQL had {}", step.at, size(step.ledger.total())),
            "backends": backends,
            "statements": statements,
            "events": happened.map(|line| texts.place(line)).collect_vec(),
        })
    });
    let moments = moments.collect_vec();
    json!({ "moments": moments, "texts": texts.all, "peak": steps.iter().position_max_by_key(|step| step.ledger.total()) })
}

pub fn panel(report: &Report) -> Html {
    let table = |name: &str, title: &str, figure: &str| {
        html! { div data-list=(name) {
            h3 { (title) }
            table.wide { thead { tr { th.figure { "PID" } th.figure { (figure) } th { "WHO" } th { "STATEMENT" } } } tbody {} }
        } }
    };
    html! {
        section #moment .card hidden data-moments=(data(report).to_string()) {
            p.alert {}
            ul {}
            (table("backends", "The largest backends at that tick", "MEMORY"))
            (table("statements", "The largest statements around it", "PEAK"))
        }
    }
}
