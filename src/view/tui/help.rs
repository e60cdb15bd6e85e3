//! The help page.

use crate::view::present::{Document, Tone, figures::COLUMNS};

const KEYS: [(&str, &str); 15] = [
    ("1-7, Tab", "Change the view"),
    ("↑↓ j k", "Select or scroll; also PgUp, PgDn, Home and End"),
    ("Enter, Esc", "Open what is selected; go back"),
    ("/", "Filter by any text: user, database, application, state, statement, pid"),
    ("s S r", "Sort by the next column; by the previous; in reverse"),
    ("g", "Group by user, database, application or kind"),
    ("a A L", "For 10 s, trace the selected backend's malloc calls; palloc calls; leaks"),
    ("x", "Cancel the selected backend's statement, or terminate it if it is idle"),
    ("m ←→", "In Stacks: change what is shown; move sideways"),
    ("Space", "Pause the live screen and return to it; in a replay, play and pause"),
    ("t T", "One tick forward; one back"),
    ("b", "Go to a time: 14:03, 10m ago, or a timestamp from the log"),
    ("n N", "Go to the next event; the previous"),
    ("w", "Save the last minutes as a recording"),
    ("q", "Quit"),
];

pub fn document() -> Document {
    let mut document = Document::default();
    document.heading("Keys");
    document.facts(KEYS.map(|(keys, action)| (keys, Some(action.to_owned()))));
    document.heading("The bar");
    document.text(
        Tone::Plain,
        "█ shared memory   ▓ private memory and page tables   ▒ not PostgreSQL   ░ page cache   · free",
    );
    document.heading("Stacks");
    document.text(
        Tone::Plain,
        "postgres+0x47c300 is a static function. The server's debug symbols, if installed, give its name.",
    );
    document.heading("Columns, as many as fit");
    document.facts(COLUMNS.iter().map(|column| (column.title, Some(column.help.to_owned()))));
    document.text(Tone::Faint, "? is unknown, ~ is an estimate or out of date, and a blank is zero.");
    document
}
