//! The flags of the guard and of alerts.

use clap::{Args, builder::NonEmptyStringValueParser};

use crate::domain::{
    guard::Rules,
    units::{MB, parse_size},
};

/// A backend needs a few megabytes to do anything at all.
const LEAST_SESSION_LIMIT: u64 = 16 * MB;

#[derive(Args)]
#[command(next_help_heading = "Before a kill")]
pub struct GuardFlags {
    /// Near the memory limit, cancel or terminate the session that is the cause
    #[arg(long)]
    guard: bool,
    /// Cancel or terminate any session that passes this size, with its parallel workers
    #[arg(long, value_name = "SIZE", value_parser = parse_session_limit)]
    guard_limit: Option<u64>,
    /// Never signal a session of this role. It may be repeated
    #[arg(long, value_name = "ROLE")]
    exempt_role: Vec<String>,
    /// Never signal a session with this application_name. It may be repeated
    #[arg(long, value_name = "NAME")]
    exempt_application: Vec<String>,
    /// Run this shell command for each alert, with the alert as JSON on its standard input
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    pub on_alert: Option<String>,
}

impl GuardFlags {
    pub fn rules(&self) -> Rules {
        Rules {
            acts_near_limit: self.guard,
            session_limit: self.guard_limit,
            exempt_roles: self.exempt_role.clone(),
            exempt_applications: self.exempt_application.clone(),
        }
    }
}

fn parse_session_limit(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|bytes| *bytes >= LEAST_SESSION_LIMIT)
        .ok_or_else(|| "expected at least 16MB: a number alone is bytes".to_owned())
}
