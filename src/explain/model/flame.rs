//! Stacks, merged into a tree.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::domain::{records::is_plumbing, text::Text, units::Gain};

/// The frames that mean something to a DBA. Those without a name stand for their library, unless that is the server
/// itself or the C library. Plumbing goes, and so do repeats and the allocator's insides.
pub fn telling_frames(frames: &[Text]) -> Vec<Text> {
    let is_allocator =
        |name: &str| ["malloc", "calloc", "realloc", "_int_malloc", "_int_realloc"].contains(&name);
    let named = frames.iter().take_while(|frame| !is_allocator(frame)).filter_map(|frame| {
        match frame.split_once("+0x") {
            Some((file, _)) => (file.contains(".so") && !file.starts_with("libc.")).then(|| file.into()),
            None => (!is_plumbing(frame) && !frame.starts_with("0x")).then(|| frame.clone()),
        }
    });
    named.dedup().collect()
}

/// The innermost few of `frames`, as "function < its caller".
pub fn innermost_callers(frames: &[Text]) -> String {
    frames.iter().rev().take(4).join(" < ")
}

#[derive(Debug, Default)]
pub struct Flame {
    pub name: Text,
    /// The bytes of this frame, including its children's.
    pub bytes: u64,
    /// The heaviest first.
    pub children: Vec<Flame>,
}

impl Flame {
    /// The frames that every stack starts with are left out, but for the last.
    pub fn of<'a>(stacks: impl IntoIterator<Item = (&'a [Text], u64)>) -> Self {
        let mut root = Self { name: "all".into(), ..Self::default() };
        for (frames, bytes) in stacks.into_iter().filter(|(_, bytes)| *bytes > 0) {
            let mut node = &mut root;
            node.bytes.gain(bytes);
            for name in frames.iter().take(256) {
                let place = node.children.iter().position(|child| child.name == *name).unwrap_or_else(|| {
                    node.children.push(Self { name: name.clone(), ..Self::default() });
                    node.children.len() - 1
                });
                node = &mut node.children[place];
                node.bytes.gain(bytes);
            }
        }
        root.sort();
        while matches!(&root.children[..], [only] if only.bytes == root.bytes)
            && &*root.name != "PostgresMain"
        {
            root = root.children.remove(0);
        }
        root
    }

    fn sort(&mut self) {
        self.children.sort_by_key(|child| (Reverse(child.bytes), child.name.clone()));
        self.children.iter_mut().for_each(Self::sort);
    }

    /// Visits every node with its depth, and the bytes that lie to its left.
    pub fn visit<'a>(&'a self, depth: usize, mut left: u64, visitor: &mut impl FnMut(&'a Self, usize, u64)) {
        visitor(self, depth, left);
        for child in &self.children {
            child.visit(depth + 1, left, visitor);
            left.gain(child.bytes);
        }
    }
}
