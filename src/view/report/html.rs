//! A report as one page that needs nothing else and runs no script.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Comparison, Report, text};
use crate::{
    domain::{
        text::clip,
        units::{Time, Total, size},
    },
    explain::model::Flame,
    view::present::{Block, Document, Table, Tone, events::Item},
};

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 240.0;
const MARGIN: f64 = 64.0;
/// The colours of the ledger's parts, in their order. Colour-blind readers can tell them apart.
const COLOURS: [&str; 8] =
    ["#4477aa", "#66ccee", "#228833", "#ccbb44", "#aa3377", "#ee7733", "#bbbbbb", "#ee6677"];
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

fn table(table: &Table) -> Markup {
    // A column that is blank throughout takes no room.
    let columns = table
        .columns
        .iter()
        .enumerate()
        .filter(|(at, column)| column.rank < 10 && table.rows.iter().any(|row| !row[*at].is_empty()))
        .collect_vec();
    html! {
        .scroll { table {
            tr { @for (_, column) in &columns { th.figure[column.is_figure] { (column.title) } } }
            @for row in &table.rows {
                tr { @for (at, column) in &columns { td.figure[column.is_figure].rest[column.most == 0] { (clip(&row[*at], 400)) } } }
            }
        } }
    }
}

fn axis(top: u64) -> Markup {
    html! {
        @for step in 0..=4u32 {
            @let y = 10.0 + HEIGHT * (1.0 - f64::from(step) / 4.0);
            line.grid x1=(MARGIN) x2=(MARGIN + WIDTH) y1=(y) y2=(y) {}
            text x=(MARGIN - 6.0) y=(y + 4.0) text-anchor="end" { (size(top / 4 * u64::from(step))) }
        }
    }
}

fn view_box() -> String {
    format!("0 0 {} {}", MARGIN + WIDTH + 4.0, HEIGHT + 32.0)
}

fn y_of(bytes: u64, top: u64) -> f64 {
    10.0 + HEIGHT * (1.0 - bytes as f64 / top.max(1) as f64)
}

fn bars(caption: &str, steps: &[Option<u64>]) -> Markup {
    let top = steps.iter().flatten().max().copied().unwrap_or(0);
    let width = WIDTH / steps.len() as f64;
    html! {
        figure {
            svg viewBox=(view_box()) role="img" aria-label=(caption) {
                (axis(top))
                @for (at, bytes) in steps.iter().enumerate().filter_map(|(at, step)| Some((at, (*step)?))) {
                    @let y = y_of(bytes, top);
                    rect x=(MARGIN + width * at as f64) y=(y) width=(width - 1.0) height=(10.0 + HEIGHT - y) fill=(COLOURS[0]) {}
                }
            }
            figcaption { (caption) }
        }
    }
}

fn document(document: &Document) -> Markup {
    html! {
        @for block in &document.0 {
            @match block {
                Block::Heading(text) => h2 { (text) },
                Block::Text(Tone::Alert(severity), text) => p class={ "alert " (severity.name()) } { (text) },
                Block::Text(tone, text) => p.faint[*tone == Tone::Faint].code[*tone == Tone::Code] { (text) },
                Block::Facts(facts) => dl { @for (label, value) in facts { dt { (label.trim()) } dd { (value) } } },
                Block::Table(rows) => (table(rows)),
                Block::Chart(caption, steps) => (bars(caption, steps)),
                Block::Gap => {},
            }
        }
    }
}

fn ledger_chart(report: &Report) -> Markup {
    let [(start, first), .., (end, _)] = report.chart[..] else { return html! {} };
    let top = report.chart.iter().map(|(_, ledger)| ledger.total()).max().unwrap_or(0);
    let x_of = |time: Time| {
        MARGIN + WIDTH * (time.since(start).as_secs_f64() / end.since(start).as_secs_f64().max(1e-3)).min(1.0)
    };
    let outline = |parts: usize| {
        let points = report.chart.iter().map(|(time, ledger)| {
            (x_of(*time), y_of(ledger.parts()[..parts].iter().map(|(_, bytes)| *bytes).total(), top))
        });
        points
            .chain([(x_of(end), y_of(0, top)), (MARGIN, y_of(0, top))])
            .map(|(x, y)| format!("{x:.1},{y:.1}"))
            .join(" ")
    };
    html! {
        h2 { "The cluster's ledger over time" }
        figure {
            svg #ledger viewBox=(view_box()) role="img" aria-label="The cluster's ledger over time" {
                (axis(top))
                @for (at, (name, _)) in first.parts().iter().enumerate().rev() {
                    polygon points=(outline(at + 1)) fill=(COLOURS[at]) { title { (name) } }
                }
                @for item in Item::all(report.past()).into_iter().filter(|item| item.at() >= start) {
                    @let x = x_of(item.at());
                    line class=(if matches!(item, Item::Death(_)) { "death" } else { "event" }) x1=(x) x2=(x) y1="0" y2=(HEIGHT + 10.0) {
                        title { (item.at().clock()) " " (item.summary()) }
                    }
                }
                text x=(MARGIN) y=(HEIGHT + 28.0) { (start) }
                text x=(MARGIN + WIDTH) y=(HEIGHT + 28.0) text-anchor="end" { (end) }
            }
            figcaption {
                @for ((name, _), colour) in first.parts().iter().zip(COLOURS) { span.key style={ "background:" (colour) } {} (name) }
                " — upright lines are events, and red ones deaths"
            }
        }
    }
}

fn flame(root: &Flame) -> Markup {
    let mut frames = Vec::new();
    root.visit(0, 0, &mut |frame, depth, left| {
        frames.extend((frame.bytes >= root.bytes / 400).then_some((frame, depth, left)))
    });
    let rows = frames.iter().map(|(_, depth, _)| depth + 1).max().unwrap_or(0);
    let percent = |bytes: u64| 100.0 * bytes as f64 / root.bytes as f64;
    html! {
        @if root.bytes > 0 {
            h2 { "The code that grew memory, by " (size(root.bytes)) " in all" }
            .flame style={ "height:" (18 * rows) "px" } {
                @for (frame, depth, left) in frames {
                    @let hue = 10 + frame.name.bytes().map(usize::from).sum::<usize>() % 45;
                    @let style = format!("top:{}px;left:{:.2}%;width:{:.2}%;background:hsl({hue} 90% 72%)", 18 * depth, percent(left), percent(frame.bytes));
                    div style=(style) title={ (frame.name) ": " (size(frame.bytes)) } { (frame.name) }
                }
            }
        }
    }
}

pub fn page(report: &Report, comparison: Option<&Comparison>) -> String {
    let body = html! {
        (document(&text::verdict(report, comparison)))
        (ledger_chart(report))
        (document(&text::details(report)))
        (flame(&Flame::of(report.past().stacks.iter().map(|growth| (&growth.frames[..], growth.bytes)))))
    };
    page_around(&text::title(&report.model), body)
}

/// A page of one document alone.
pub fn plain_page(title: &str, body: &Document) -> String {
    page_around(title, document(body))
}

fn page_around(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { "pgmemtrace: " (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (title) }
                (body)
            }
        }
    };
    page.into_string()
}
