//! Every report, export and sizing of a recording that has been corrupted.

use std::io::sink;

use proptest::prelude::*;

use super::*;
use crate::{
    explain::sizing::{Scenario, Setting},
    store::recording::Recording,
    testing::{corruptions, seeded_and_slow},
    view::{
        export::{self, Weight, csv::Rows},
        sizing,
    },
};

fn write_every_format(bytes: &[u8]) -> Result<serde_json::Value> {
    let file = tempfile::Builder::new().prefix("recording").tempfile()?;
    std::fs::write(&file, bytes)?;
    let reading = Reading::open(&Recording::open(file.path())?, None, None)?;
    let report = Report::read(&reading, true)?;
    let comparison = Comparison::new(&report, &report);
    text::report(&report, Some(&comparison)).write(&mut sink(), 80)?;
    html::page(&report, Some(&comparison));
    export::csv::write(&reading, Rows::Backends, sink())?;
    export::csv::write(&reading, Rows::Statements, sink())?;
    export::pprof::write(&export::stacks(&reading, Weight::Growth)?, &mut sink())?;
    let workload = sizing::read(&reading)?;
    for settings in [Vec::new(), vec![Setting::WorkMem(None, 1 << 20), Setting::HugePages(true)]] {
        let answer = workload.size(&Scenario { settings, ..Scenario::default() });
        sizing::document(&answer).write(&mut sink(), 80)?;
    }
    let mut written = Vec::new();
    json::write(&report, false, Some(&comparison), &mut written)?;
    Ok(serde_json::from_slice(&written)?)
}

proptest! {
    #![proptest_config(seeded_and_slow())]

    #[test]
    fn a_corrupt_recording_is_refused_or_reported(corruption in corruptions()) {
        match write_every_format(&corruption.apply()) {
            Ok(report) => prop_assert!(report["findings"].is_array()),
            Err(error) => prop_assert!(error.to_string().contains("recording"), "{error}"),
        }
    }
}
