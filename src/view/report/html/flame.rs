//! The code that grew memory: a flame graph, and its heaviest stacks in words.

use itertools::Itertools;
use maud::{Html, html};

use super::blocks::document;
use crate::{
    domain::{
        records::Growth,
        units::{size, totals_by_key},
    },
    explain::model::{Flame, innermost_callers, telling_frames},
    view::present::{Column, Document, Table},
};

/// A frame with less than this fraction of the whole is left out.
const SMALLEST_FRAME: u64 = 300;
const MOST_STACKS: usize = 10;

pub fn section(stacks: &[Growth]) -> Option<Html> {
    let stacks = stacks.iter().map(|growth| (telling_frames(&growth.frames), growth.bytes)).collect_vec();
    let root = Some(Flame::of(stacks.iter().map(|(frames, bytes)| (&frames[..], *bytes))))
        .filter(|root| root.bytes > 0)?;
    let mut frames = Vec::new();
    root.visit(0, 0, &mut |frame, depth, left| {
        frames.extend((frame.bytes >= root.bytes / SMALLEST_FRAME).then_some((frame, depth, left)))
    });
    let rows = frames.iter().map(|(_, depth, _)| depth + 1).max()?;
    let share = |bytes: u64| bytes as f64 / root.bytes as f64;

    let innermost = stacks.iter().map(|(frames, bytes)| (innermost_callers(frames), *bytes));
    let heaviest =
        totals_by_key(innermost).into_iter().filter(|(_, bytes)| *bytes > 0).map(|(callers, bytes)| {
            [size(bytes), if callers.is_empty() { "(code without names)".to_owned() } else { callers }]
        });
    let mut words = Document::default();
    let columns = [Column::figure("GROWTH", 0), Column::rest("FUNCTION, AND ITS CALLERS")];
    words.table("Where the most was taken", Table::new(columns, heaviest).cut(MOST_STACKS));
    Some(html! {
        h2 #code { "Code" }
        p.faint {
            "Backends grew by " (size(root.bytes)) " in all. Each bar is a function, under its caller, and as wide as its share. "
            "Functions that only copy or hand out memory, or that have no name, count with their caller."
        }
        #flame style={ "--rows:" (rows) } {
            @for (frame, depth, left) in frames {
                @let hue = 10 + frame.name.bytes().map(usize::from).sum::<usize>() % 45;
                @let label = format!("{}: {}", frame.name, size(frame.bytes));
                button title=(label) style=(format!("--depth:{depth};--left:{:.5};--width:{:.5};--hue:{hue}", share(left), share(frame.bytes))) {
                    span { (label) }
                }
            }
        }
        (document(&words))
    })
}
