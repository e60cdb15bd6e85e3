//! Findings from what the guard did: a client saw only an error, and somebody has to learn why.

use super::{Finding, Severity, Tense, verdict::Diagnosis};
use crate::domain::{
    records::{Action, Intervention, Reason, Team},
    text::counted,
    units::{Time, size},
};

pub const ID: &str = "intervention";

impl Team {
    /// "It held 310 MB, with 290 MB for a sort".
    pub fn describe(&self, tense: Tense) -> String {
        let verb = match self.workers {
            0 => tense.pick("holds", "held").to_owned(),
            workers => {
                format!("and its {} {}", counted(workers, "parallel worker"), tense.pick("hold", "held"))
            }
        };
        format!("It {verb} {}{}", size(self.bytes), Diagnosis::of(&self.account()).holder)
    }

    /// Its row in the table of causes, and what to do about that.
    pub fn cause_and_remedy(&self) -> (Option<&'static str>, String) {
        let Diagnosis { cause, remedy, .. } = Diagnosis::of(&self.account());
        (cause, remedy)
    }
}

impl Intervention {
    /// What was done and why, in one sentence without its full stop.
    pub fn headline(&self) -> String {
        let (pid, limit) = (self.team.state.pid, size(self.limit));
        let deed = match self.action {
            Action::Cancel => format!("cancelled the statement of backend {pid}"),
            Action::Terminate => format!("terminated backend {pid}"),
            Action::RefuseMemory => format!("made the allocations of backend {pid} fail"),
        };
        let room = format!("with {} of {limit} left", size(self.headroom));
        match self.reason {
            Reason::NearLimit => format!("The guard {deed}, {room}"),
            Reason::OverGuardLimit => {
                format!("The guard {deed}, which had passed the --guard-limit of {limit}")
            }
            Reason::KeptAfterCancel => format!("The guard {deed}, which had kept its memory after a cancel"),
            Reason::GrewAfterCancel => {
                format!("The guard {deed}, {room}: it had kept growing after its cancel")
            }
            Reason::WouldNotFit => {
                format!("The guard refused backend {pid} a block that would not have fitted, {room}")
            }
            Reason::Asked => format!("A key on the screen {deed}"),
        }
    }

    pub(super) fn finding(&self, at: Time) -> Finding {
        let (team, state) = (&self.team, &self.team.state);
        let Diagnosis { remedy, cause, setting, .. } = Diagnosis::of(&team.account());
        let finding = Finding {
            id: ID,
            cause,
            severity: Severity::warning_if(self.reason != Reason::Asked),
            pids: vec![state.pid],
            bytes: team.bytes,
            summary: format!("{}. {}", self.headline(), team.describe(Tense::Past)),
            evidence: vec![format!("At {at}; its client's error does not say why")],
            statements: state.query.iter().cloned().collect(),
            setting,
            remedy,
            ..Finding::default()
        };
        finding.about(state)
    }
}
