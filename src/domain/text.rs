//! Text that came from a backend or a recording, made safe to show.

use std::{borrow::Cow, fmt, ops::Deref};

use serde::{Deserialize, Deserializer, Serialize, de};
use smol_str::SmolStr;
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

/// A shared string that cannot steer a terminal. It keeps its line breaks, and displays as one line.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Text(SmolStr);

fn is_line_space(c: char) -> bool {
    matches!(c, '\n' | '\r' | '\t')
}

fn steers_terminal(c: char) -> bool {
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || c.is_control() && !is_line_space(c)
}

/// Whether it is all printable ASCII, as most text is. With no early exit, this is vectorised.
fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte))
}

/// The bytes of a C string, up to its terminator if it has one.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

impl Text {
    pub fn from_c(bytes: &[u8]) -> Self {
        Self::from(&*String::from_utf8_lossy(until_nul(bytes)))
    }

    /// The number that the text starts with: 17 for "17.4" or "17beta1".
    pub fn leading_number(&self) -> Option<u32> {
        self.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    pub fn one_line(&self) -> Cow<'_, str> {
        if !is_plain(self) && self.contains(is_line_space) {
            itertools::join(self.split_ascii_whitespace(), " ").into()
        } else {
            Cow::Borrowed(self)
        }
    }

    pub fn non_empty(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        if !is_plain(text) && text.contains(steers_terminal) {
            Self(text.replace(steers_terminal, "\u{fffd}").into())
        } else {
            Self(text.into())
        }
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self::from(text.as_str())
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.one_line())
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Text;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E>(self, text: &str) -> Result<Text, E> {
                Ok(text.into())
            }
        }
        deserializer.deserialize_str(Visitor)
    }
}

/// The text of an optional value, or nothing.
pub fn or_blank<T: ToString>(value: Option<T>) -> String {
    value.map_or_else(String::new, |value| value.to_string())
}

/// Cuts `text` to at most `width` terminal cells, with an ellipsis where it was cut.
pub fn clip(text: &str, width: usize) -> String {
    let mut used = 0;
    let mut cut = 0;
    for (at, grapheme) in text.grapheme_indices(true) {
        if used < width {
            cut = at;
        }
        used += grapheme.width();
        if used > width {
            return if width == 0 { String::new() } else { format!("{}…", &text[..cut]) };
        }
    }
    text.to_owned()
}

/// Breaks `text` into lines of at most `width` cells, at spaces where it can.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    let mut line = String::new();
    for word in text.split_inclusive(' ') {
        if !line.is_empty() && line.width() + word.trim_end().width() > width {
            lines.push(std::mem::take(&mut line).trim_end().to_owned());
        }
        let mut used = line.width();
        for grapheme in word.graphemes(true) {
            if used + grapheme.width() > width && grapheme != " " {
                lines.push(std::mem::take(&mut line));
                used = 0;
            }
            used += grapheme.width();
            line.push_str(grapheme);
        }
    }
    lines.push(line);
    lines
}

/// A count with its noun: "1 backend", "2 backends".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count if noun.ends_with('s') || noun.ends_with("sh") => format!("{count} {noun}es"),
        count => format!("{count} {noun}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_sequences_are_defused_from_every_source() {
        let expected = "a\u{fffd}[2J\u{fffd}b\u{fffd}";
        assert_eq!(&*Text::from_c("a\x1b[2J\u{9b}b\u{202e}\0rest".as_bytes()), expected);
        let parsed: Text = serde_json::from_str(r#""a\u001b[2J\u009bb\u202e""#).unwrap();
        assert_eq!(&*parsed, expected);
    }

    #[test]
    fn displays_as_one_line() {
        assert_eq!(Text::from("select\r\n\t  1").to_string(), "select 1");
    }

    #[test]
    fn clips_and_wraps_by_cells() {
        assert_eq!(clip("abcdef", 6), "abcdef");
        assert_eq!(clip("abcdef", 4), "abc…");
        assert_eq!(clip("表表表", 4), "表…");
        assert_eq!(clip("表表表", 5), "表表…");
        assert_eq!(wrap("one two three", 7), ["one two", "three"]);
        assert_eq!(wrap("表表表 a", 4), ["表表", "表 a"]);
    }
}
