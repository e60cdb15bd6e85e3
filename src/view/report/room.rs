//! How much of a report each format has room for.

pub struct Room {
    pub incidents: usize,
    pub repeats_of_one: usize,
    /// How many incidents have their post-mortem or other details.
    pub details: usize,
    /// The rows of a table.
    pub rows: usize,
    /// The characters of a statement in a finding.
    pub statement: usize,
    /// Whether the reader can follow a link, so that details cost no room until they are asked for.
    pub has_links: bool,
}

impl Room {
    pub const TEXT: Self = Self {
        incidents: 30,
        repeats_of_one: 10,
        details: 10,
        rows: 15,
        statement: crate::view::present::findings::LONGEST_STATEMENT,
        has_links: false,
    };
    pub const PAGE: Self = Self {
        incidents: 200,
        repeats_of_one: 50,
        details: 50,
        rows: 300,
        statement: usize::MAX,
        has_links: true,
    };
}
