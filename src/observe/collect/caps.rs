//! Keeps the guard's caps, under which a backend is refused a block that would not fit, and records each refusal.

use super::Collector;
use crate::{
    domain::{
        guard::Pressure,
        records::{Action, EventKind, Intervention, LastState, Pid, Reason, Team},
    },
    observe::guard::{Child, Expected, Keeper, Ration},
};

pub(super) struct Cap {
    pub ration: Ration,
    allowance: u64,
    /// malloc tries several calls for one block, and each fails.
    has_refused: bool,
}

impl Cap {
    /// Takes over from the last resort, which has been recorded already. The next `set_caps` widens or lifts it.
    pub fn after(ration: Ration) -> Self {
        Self { ration, allowance: Ration::LEAST, has_refused: true }
    }
}

impl Collector {
    /// Starts a keeper for a postmaster that has none, and has it lift what a killed one may have left.
    pub(super) fn start_keeper(&mut self) {
        let postmaster = self.run.as_ref().map(|run| run.attachment.postmaster.pid);
        let kept = self.guard.keeper.as_ref().map(|keeper| keeper.postmaster);
        let Some(postmaster) = postmaster.filter(|pid| kept != Some(*pid)) else { return };
        match Keeper::start(postmaster) {
            Ok(keeper) => {
                self.processes.iter().for_each(|process| keeper.lift_if_left(process.now.pid));
                self.guard.keeper = Some(keeper);
            }
            Err(error) => log::warn!("The guard cannot refuse a backend memory: {error}"),
        }
    }

    /// Returns nothing for a backend that must be left alone.
    fn start_cap(&self, pid: Pid, pressure: &Pressure) -> Option<Cap> {
        let attachment = &self.run.as_ref()?.attachment;
        let backend = Child::open(pid, self.processes.get(pid)?.started, attachment.postmaster.pid).ok()?;
        let expected = Expected::Statement(pressure.holder(pid)?.statement);
        backend.check(attachment, Action::RefuseMemory, expected).ok()?;
        Some(Cap { ration: self.guard.keeper.as_ref()?.ration(pid), allowance: 0, has_refused: false })
    }

    /// Sets or renews these caps, and lifts the others.
    pub(super) fn set_caps(&mut self, wanted: &[(Pid, u64)], pressure: &Pressure) {
        let is_wanted = |pid: &Pid| wanted.iter().any(|(wanted, _)| wanted == pid);
        if !self.guard.caps.keys().all(is_wanted) {
            // A refusal may be what ended the statement.
            self.handle_kernel_events();
            self.guard.caps.retain(|pid, _| is_wanted(pid));
        }
        for &(pid, allowance) in wanted {
            if !self.guard.is_rationed(pid)
                && let Some(cap) = self.guard.caps.remove(&pid).or_else(|| self.start_cap(pid, pressure))
                && cap.ration.allow(allowance).is_ok()
            {
                self.guard.caps.insert(pid, Cap { allowance, ..cap });
            }
        }
    }

    /// Records a failed request for `asked` bytes as the guard's doing, if a cap accounts for it.
    pub(super) fn note_refused_block(&mut self, asked: u64, state: &LastState) {
        let Some(cap) = self.guard.caps.get_mut(&state.pid) else { return };
        if asked < cap.allowance / 2 || std::mem::replace(&mut cap.has_refused, true) {
            return;
        }
        let (limit, headroom) = self.guard.room;
        let team =
            Team { state: state.clone(), bytes: state.counters.private(), workers: 0, dynamic_shared: 0 };
        let done =
            Intervention { action: Action::RefuseMemory, reason: Reason::WouldNotFit, team, limit, headroom };
        self.announce_at_once(EventKind::Intervention(Box::new(done)));
    }
}
