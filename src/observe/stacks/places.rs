//! Adds to a stack where in each function its call is, and says which of them asked for the memory.

use std::rc::Rc;

use itertools::Itertools;

use super::{Stack, Stacks};
use crate::domain::{
    records::{TracedStack, is_plumbing},
    text::Text,
};

/// An extension that is at most this many frames above a function of the server's is taken to have asked through it.
const MOST_HELPERS: usize = 3;

struct Frame {
    function: Text,
    place: Text,
    is_runtime: bool,
    is_server: bool,
}

impl Frame {
    fn line(&self) -> Text {
        let joint = if self.place.starts_with('+') || self.place.is_empty() { "" } else { " at " };
        format!("{}{joint}{}", self.function, self.place).into()
    }
}

impl Stacks {
    /// Reads the debug information for all of `stacks`, once for each library.
    pub fn look_up_lines<'a>(&self, stacks: impl Iterator<Item = &'a Stack>) {
        let sites = stacks.flat_map(|stack| stack.sites.iter().flatten());
        for sites in sites.into_group_map_by(|(library, _)| Rc::as_ptr(library)).into_values() {
            let addresses = sites.iter().map(|(_, address)| *address).unique().collect_vec();
            sites[0].0.symbols(self.postmaster).look_up_lines(&addresses);
        }
    }

    /// A stack without figures. It has inlined functions and lines if they have been looked up.
    pub fn with_places(&self, stack: &Stack) -> TracedStack {
        let mut frames = Vec::new();
        for (depth, function) in stack.frames.iter().rev().enumerate() {
            match stack.sites.get(depth).and_then(Option::as_ref) {
                Some((library, address)) => {
                    let is_server = library.name == self.server_name;
                    let places = library.symbols(self.postmaster).places(*address);
                    frames.extend(places.into_iter().map(|(function, place)| Frame {
                        function,
                        place,
                        is_runtime: false,
                        is_server,
                    }));
                }
                None => frames.push(Frame {
                    function: function.clone(),
                    place: "".into(),
                    is_runtime: true,
                    is_server: false,
                }),
            }
        }
        // The server's allocators are static functions, which may have no names.
        let only_hands_out = |frame: &&Frame| {
            frame.is_server && (is_plumbing(&frame.function) || frame.function.contains("+0x"))
        };
        let askers = frames.iter().filter(|frame| !frame.is_runtime).skip_while(only_hands_out);
        let asker =
            askers.clone().take(MOST_HELPERS + 1).find(|frame| !frame.is_server).or(askers.clone().next());
        TracedStack {
            line: asker.map(Frame::line),
            places: frames.iter().rev().map(|frame| frame.place.clone()).collect(),
            frames: frames.iter().rev().map(|frame| frame.function.clone()).collect(),
            ..TracedStack::default()
        }
    }
}
