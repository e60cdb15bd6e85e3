//! The id that joins a statement with pg_stat_statements.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_with::{As, DisplayFromStr, PickFirst, Same};

/// It is a string in JSON, because jq and JavaScript round a number of 64 bits. Before 0.7, recordings had a number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueryId(#[serde(with = "As::<PickFirst<(DisplayFromStr, Same)>>")] pub i64);

impl fmt::Display for QueryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
