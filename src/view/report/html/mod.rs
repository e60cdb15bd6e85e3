//! A report as one page that needs nothing else. Its script adds ways to explore, and no content.

mod blocks;
mod chart;
mod flame;
mod moments;

use base64::{Engine, engine::general_purpose::STANDARD};
use maud::{DOCTYPE, Html, html};
use sha2::{Digest, Sha256};

use self::blocks::document;
use super::{Comparison, Report, room::Room, text};
use crate::view::present::{Block, Document, glossary};

const SCRIPT: &str = include_str!("page.js");

/// Nothing may be fetched, and no script may run but the page's own.
fn policy() -> String {
    let hash = STANDARD.encode(Sha256::digest(SCRIPT));
    format!("default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{hash}'")
}

fn page_around(title: &str, body: Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(policy());
                title { "pgmemtrace: " (title) }
                style { (Html::from_already_escaped(include_str!("page.css").into())) }
            }
            body {
                h1 { (title) }
                (body)
                script { (Html::from_already_escaped(SCRIPT.into())) }
            }
        }
    };
    page.into_string()
}

/// A page of one document alone.
pub fn plain_page(title: &str, body: &Document) -> String {
    page_around(title, document(body))
}

pub fn page(report: &Report, comparison: Option<&Comparison>) -> String {
    let room = &Room::PAGE;
    let (mut middle, terms) = (report.verdicts(room, comparison), glossary::document(true));
    middle.append(report.details(room));
    let stacks = flame::section(&report.past().stacks);
    let sections = middle.0.iter().filter_map(|block| match block {
        Block::Section(anchor, title) => Some((*anchor, title.as_str())),
        _ => None,
    });
    let sections = sections.chain(stacks.as_ref().map(|_| ("code", "Code"))).chain([("terms", "Terms")]);
    let body = html! {
        (document(&report.opening(room)))
        nav aria-label="Sections" {
            a href="#summary" { "Summary" }
            @for (anchor, title) in sections { a href={ "#" (anchor) } { (title) } }
        }
        (chart::figure(report, room))
        (moments::panel(report))
        (document(&middle))
        (stacks.unwrap_or_default())
        (document(&terms))
    };
    page_around(&text::title(&report.model), body)
}
