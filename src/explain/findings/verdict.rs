//! The blame for an OOM kill in words, and its remedy.

use super::{kubernetes, retention, wording::remedy};
use crate::{
    domain::{
        text::{counted, or_blank},
        units::{Total, size},
    },
    explain::{
        blame::{Blame, Holder, Party, Share, bytes_of},
        causes::{Account, Place},
        model::PostMortem,
    },
};

const POOL: &str =
    "Make the pool smaller, or put a pooler such as PgBouncer in front, so that fewer run at once.";

/// What a process's memory was for, as the end of a sentence, and what to do about it.
#[derive(Default)]
pub(super) struct Diagnosis {
    pub holder: String,
    pub remedy: String,
    pub cause: Option<&'static str>,
    pub setting: Option<&'static str>,
}

impl Diagnosis {
    pub fn of(account: &Account) -> Self {
        let Some(main) = account.parts.first() else {
            return Self {
                remedy: "Too little is known of its memory to give a remedy.".to_owned(),
                ..Self::default()
            };
        };
        let (advice, (_, holds)) = (main.advice(&account.evidence), main.kind());
        let context = main.largest().context().filter(|name| !holds.contains(name));
        let context = or_blank(context.map(|name| format!(" in {name}")));
        let is_retained = main.largest().place == Place::Retained;
        Self {
            holder: format!(", with {}{context} for {holds}{}", size(main.touched), advice.standing),
            remedy: if is_retained { retention::REMEDY.to_owned() } else { remedy(main, &advice) },
            cause: main.cause.map(|cause| cause.name),
            setting: advice.setting,
        }
    }
}

#[derive(Default)]
pub struct Verdict {
    /// One sentence, without its full stop.
    pub summary: String,
    pub remedy: String,
    pub cause: Option<&'static str>,
    pub setting: Option<&'static str>,
}

fn outsider_remedy(holder: &Holder) -> &'static str {
    match holder {
        Holder::Files => "Find them with `df -t tmpfs` and `ipcs -m`, and keep such files on a disk.",
        Holder::HugePages => "Lower vm.nr_hugepages to what is used: huge pages serve nothing else.",
        Holder::Kernel => "`slabtop` and /proc/meminfo show what the kernel has it for.",
        _ => "Give that program a cgroup limit of its own, or move it to another host.",
    }
}

/// "16 runs of one statement", or "5 sessions" for several groups.
fn sessions(culprits: &[Share]) -> String {
    let count = |share: &Share| match &share.holder {
        Holder::Sessions(group) => group.count,
        Holder::SmallProcesses(count) => *count,
        _ => 0,
    };
    match culprits {
        [only] => only.holder.name(),
        _ => counted(culprits.iter().map(count).total(), "session"),
    }
}

impl Verdict {
    pub fn of(blame: &Blame, post_mortem: &PostMortem) -> Self {
        let victim = &post_mortem.death.victim;
        let Some(first) = blame.culprits.first() else {
            return Self {
                summary: "Too little is known to say what filled the memory".to_owned(),
                ..Self::default()
            };
        };
        let held = size(bytes_of(&blame.culprits));
        let plain =
            |summary: String, remedy: &str| Self { summary, remedy: remedy.to_owned(), ..Self::default() };
        let mut verdict = match (blame.party, blame.team()) {
            (Party::Backend | Party::AlikeBackends, Some(team)) => {
                let Diagnosis { holder, remedy, cause, setting } = Diagnosis::of(&team.account());
                let (pid, is_alone) = (team.state.pid, blame.party == Party::Backend);
                let workers = or_blank(
                    (team.workers > 0)
                        .then(|| format!(" and its {}", counted(team.workers, "parallel worker"))),
                );
                let subject = if !is_alone {
                    format!(
                        "No one backend was the cause: {} held {held}, and the largest{workers}",
                        sessions(&blame.culprits)
                    )
                } else if pid == victim.pid {
                    format!("It was the cause: it{workers} held")
                } else if Some(pid) == victim.session.leader {
                    format!("Its statement was the cause: backend {pid}{workers} held")
                } else {
                    format!("It was not the cause: backend {pid}{workers} held")
                };
                let fewer =
                    or_blank((!is_alone && team.state.is_active()).then_some(" Or run fewer at once."));
                Self {
                    summary: format!("{subject} {}{holder}", size(team.bytes)),
                    remedy: remedy + &fewer,
                    cause,
                    setting,
                }
            }
            (Party::Backend | Party::AlikeBackends, None) => plain(
                format!(
                    "No one backend was the cause: {} held {held} between them",
                    sessions(&blame.culprits)
                ),
                POOL,
            ),
            (Party::VariousBackends, _) => plain(
                format!(
                    "No one backend was the cause: {} held {held}, for different things",
                    sessions(&blame.culprits)
                ),
                POOL,
            ),
            (Party::PageTables, _) => plain(
                format!("No one backend was the cause: the cluster's page tables took {held}"),
                "Use huge pages, or pool connections.",
            ),
            (Party::SharedMemory, _) => Self {
                setting: Some("shared_buffers"),
                ..plain(
                    format!("No one backend was the cause: shared memory took {held}, and left too little"),
                    "Lower shared_buffers to about a quarter of the limit, or raise the limit.",
                )
            },
            (Party::UnknownSharedMemory, _) => plain(
                format!(
                    "The cause is not known: {held} was a parallel statement's dynamic shared memory, or files in tmpfs"
                ),
                "`df -t tmpfs` shows such files if they are still there. With BPF, a recording tells the two apart.",
            ),
            (Party::Outsiders, _) => {
                let rest = bytes_of(&blame.culprits[1..]);
                let rest = or_blank(
                    (rest > first.bytes / 4).then(|| format!(", and others outside it {}", size(rest))),
                );
                plain(
                    format!(
                        "PostgreSQL was not the cause: {} held {}{rest}",
                        first.holder.name(),
                        size(first.bytes)
                    ),
                    outsider_remedy(&first.holder),
                )
            }
        };
        // The culprit is named by size, so a close second is worth a word.
        let is_blamed =
            |share: &Share| blame.culprits.iter().any(|culprit| culprit.holder.name() == share.holder.name());
        let second = blame.shares.iter().find(|share| !is_blamed(share));
        if let Some(second) = second.filter(|second| second.bytes >= bytes_of(&blame.shares) / 4) {
            verdict.summary += &format!(". Besides, {} had {}", second.holder.name(), size(second.bytes));
        }
        if post_mortem.death.in_pod {
            verdict.remedy = kubernetes::kill_remedy(post_mortem, blame, verdict.remedy);
        }
        verdict
    }
}
