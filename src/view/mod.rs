//! The screen, reports, exports and the log. They see ticks, and never the collector that made them.

pub mod alerts;
pub mod export;
pub mod logging;
pub mod overview;
pub mod playback;
pub mod present;
pub mod report;
pub mod sizing;
pub mod tui;
