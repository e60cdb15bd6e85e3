//! Events, and the post-mortem of a death.

use itertools::Itertools;

use super::{Column, Document, Table, Tone, bar, cluster::ledger_table, contexts, execution, guard};
use crate::{
    domain::{
        records::{Cause, Event, EventKind, LastState, OomReport, describe_cgroup},
        text::{Text, counted, or_blank},
        units::{Time, signed_size, size, size_or_unknown, span},
    },
    explain::{
        blame::{Blame, bytes_of},
        causes::task_of,
        findings::{Severity, Verdict},
        model::{Past, PostMortem},
    },
};

#[derive(Clone, Copy)]
pub enum Item<'a> {
    Event(&'a Event),
    Death(&'a PostMortem),
}

fn limit_hit(cgroup: Option<&Text>, limit: Option<u64>) -> String {
    match cgroup {
        Some(cgroup) => {
            format!(
                "{}{}",
                describe_cgroup(cgroup),
                or_blank(limit.map(|limit| format!(", of {}", size(limit))))
            )
        }
        None => "the host's memory".to_owned(),
    }
}

impl Item<'_> {
    /// The latest first.
    pub fn all(past: &Past) -> Vec<Item<'_>> {
        Self::among(&past.events, &past.post_mortems)
    }

    /// The latest first. A death is there only as its post-mortem.
    pub fn among<'a>(events: &'a [Event], post_mortems: &'a [PostMortem]) -> Vec<Item<'a>> {
        let others = events.iter().filter(|event| !matches!(event.what, EventKind::Death(_)));
        let items = others.map(Item::Event).chain(post_mortems.iter().map(Item::Death));
        items.sorted_by_key(|item| item.at()).rev().collect()
    }

    pub fn at(self) -> Time {
        match self {
            Self::Event(event) => event.at,
            Self::Death(post_mortem) => post_mortem.at,
        }
    }

    pub fn summary(self) -> String {
        let event = match self {
            Self::Event(event) => event,
            Self::Death(post_mortem) => {
                return format!(
                    "{}, which held {}",
                    post_mortem.headline(),
                    size(post_mortem.death.victim.counters.private())
                );
            }
        };
        match &event.what {
            EventKind::Attached { postmaster } => format!("Attached to postmaster {postmaster}"),
            EventKind::PostmasterExited { postmaster } => format!("Postmaster {postmaster} exited"),
            EventKind::Recovered { since } => {
                format!("The cluster is open again, {} after the crash", span(event.at.since(*since)))
            }
            EventKind::Death(death) => format!("Process {} died", death.victim.pid),
            EventKind::EarlierKill(report) => {
                let victim = &report.victim;
                format!(
                    "Before tracing, the OOM killer took {} {}, which held {}, under {}",
                    victim.name,
                    victim.pid,
                    size_or_unknown(victim.private),
                    limit_hit(report.cgroup.as_ref(), report.limit)
                )
            }
            EventKind::FailedAllocation { bytes, backend } => {
                format!("Backend {} was refused {}", backend.pid, size(*bytes))
            }
            EventKind::Alarm(alarm) => guard::alarm(alarm),
            EventKind::Intervention(intervention) => guard::intervention(intervention),
            EventKind::Freed { pid, bytes } => {
                format!("The signal to backend {pid} freed {}", size(*bytes))
            }
            EventKind::ContainerStop(stop) => stop.summary(),
            EventKind::Notice(text) => text.to_string(),
        }
    }

    pub fn has_details(self) -> bool {
        match self {
            Self::Event(event) => {
                let is_refusal = matches!(event.what, EventKind::FailedAllocation { .. });
                is_refusal || matches!(event.what, EventKind::EarlierKill(_)) || event.what.team().is_some()
            }
            Self::Death(_) => true,
        }
    }

    pub fn document(self) -> Document {
        let mut document = Document::default();
        if let Self::Event(event) = self
            && let Some(team) = event.what.team()
        {
            guard::add_page(event, team, &mut document);
            last_state("The session", &team.state, &mut document);
            return document;
        }
        document.heading(format!("{}: {}", self.at(), self.summary()));
        match self {
            Self::Death(death) => post_mortem(death, &mut document),
            Self::Event(Event { what: EventKind::FailedAllocation { backend, .. }, .. }) => {
                last_state("The backend", backend, &mut document)
            }
            Self::Event(Event { what: EventKind::EarlierKill(report), .. }) => {
                candidates(report, &mut document)
            }
            Self::Event(_) => {}
        }
        document
    }
}

pub fn table(items: &[Item]) -> Table {
    Table::new(
        [Column::text("TIME", 30, 0), Column::rest("EVENT")],
        items.iter().map(|item| [item.at().to_string(), item.summary()]),
    )
}

fn last_state(role: &str, state: &LastState, document: &mut Document) {
    let (session, counters) = (&state.session, &state.counters);
    let who = [&session.kind, &session.user, &session.role, &session.database, &session.application]
        .into_iter()
        .flatten()
        .filter(|name| !name.is_empty());
    document.heading(format!("{role}: {} ({})", state.pid, who.into_iter().join(", ")));
    let seen = state.execution.as_deref();
    let facts = [
        (
            "Statement",
            state.query.as_ref().map(|query| {
                format!(
                    "{query}{}",
                    state.state.as_ref().map_or_else(String::new, |state| format!(" ({state})"))
                )
            }),
        ),
        ("Query id", state.query_id.map(|id| id.to_string())),
        (
            "Memory",
            Some(format!(
                "{} private, {} of shared memory touched, {} of page tables",
                size(counters.private()),
                size(counters.shmem),
                size(counters.page_tables)
            )),
        ),
        ("Doing", task_of(None, seen, state.profile.as_ref()).map(|task| task.name().to_owned())),
    ];
    document.facts(facts.into_iter().chain(execution::inside(seen)));
    execution::add_plans(document, seen, state.query.as_ref());
    let heading = match state.contexts_from {
        None => "Its contexts at that instant".to_owned(),
        Some(time) => format!(
            "Its contexts, at least: there is no whole reading from that instant, and this is from {}",
            time.clock()
        ),
    };
    document.table(&heading, contexts::totals(&state.contexts));
}

fn candidates(report: &OomReport, document: &mut Document) {
    let rows = report.tasks.iter().map(|task| {
        [
            task.pid.to_string(),
            size(task.weight),
            size_or_unknown(task.private),
            task.oom_score_adj.to_string(),
            task.name.to_string(),
        ]
    });
    let columns = [
        Column::figure("PID", 0),
        Column::figure("COUNTED", 0),
        Column::figure("PRIVATE", 0),
        Column::figure("ADJ", 1),
        Column::rest("NAME"),
    ];
    document.table("The largest in the kernel's own list", Table::new(columns, rows));
}

fn why_chosen(post_mortem: &PostMortem) -> String {
    let victim = &post_mortem.death.victim;
    let counters = &victim.counters;
    let adjusted = if victim.oom_score_adj == 0 {
        String::new()
    } else {
        format!(", with oom_score_adj {}", victim.oom_score_adj)
    };
    format!(
        "{}: {} private, {} shared and files, {} page tables{adjusted}. The highest goes, and shared \
         buffers count against each backend that has touched them.",
        size(post_mortem.points(victim).max(0) as u64),
        size(counters.private()),
        size(counters.shmem.saturating_add(counters.file)),
        size(counters.page_tables)
    )
}

fn shares(blame: &Blame) -> Table {
    let whole = bytes_of(&blame.shares);
    let rows = blame.shares.iter().filter(|share| share.bytes >= whole / 200).map(|share| {
        let running =
            share.team().filter(|team| team.state.is_active()).and_then(|team| team.state.query.as_ref());
        let purpose = [share.holds(), running.map(ToString::to_string)].into_iter().flatten().join(": ");
        [share.holder.name(), size(share.bytes), bar(share.bytes, whole, 20), purpose]
    });
    Table::new(
        [
            Column::text("WHO", 40, 0),
            Column::figure("SIZE", 0),
            Column::text("SHARE", 20, 1),
            Column::rest("FOR"),
        ],
        rows,
    )
}

fn post_mortem(post_mortem: &PostMortem, document: &mut Document) {
    let (death, is_oom) = (&post_mortem.death, post_mortem.death.cause == Cause::OomKill);
    let blame = is_oom.then(|| Blame::of(post_mortem));
    let (largest, is_kernels) = (post_mortem.largest(), is_oom && !death.is_by_oom_daemon());
    if let Some(blame) = &blame {
        let Verdict { summary, remedy, .. } = Verdict::of(blame, post_mortem);
        document.text(Tone::Alert(Severity::Critical), format!("{summary}."));
        document.text(Tone::Plain, remedy);
        document.table("The whole limit at that instant", shares(blame));
        document.gap();
    } else {
        document.text(Tone::Plain, post_mortem.finding().remedy);
    }
    let sender = death.sender.as_ref().map(|sender| format!("{} (pid {})", sender.name, sender.pid));
    let invoker =
        death.kernel.as_ref().and_then(|report| report.invoked_by.as_ref()).map(ToString::to_string);
    let logged = death.kernel.as_ref().map(|report| limit_hit(report.cgroup.as_ref(), report.limit));
    let counted_under =
        death.census.as_ref().map(|census| limit_hit(census.cgroup.as_ref(), Some(census.limit)));
    let limit = logged
        .or(counted_under)
        .or(post_mortem.limit().map(|limit| format!("the nearest was {}", size(limit))));
    document.facts([
        (if is_kernels { "Limit hit" } else { "Nearest limit" }, limit.filter(|_| is_oom)),
        (if is_kernels { "Set off by" } else { "Sent by" }, sender.or(invoker)),
        ("Victim's score", is_kernels.then(|| why_chosen(post_mortem))),
        ("Largest holder", Some(format!("{}, with {}", largest.pid, size(largest.counters.private())))),
        (
            "Fastest grower",
            post_mortem.fastest_grower.map(|(pid, rate)| format!("{pid}, at {}/s", signed_size(rate as i64))),
        ),
        (
            "Also killed",
            (post_mortem.further_deaths > 0).then(|| counted(post_mortem.further_deaths, "process")),
        ),
        (
            "Recovery",
            Some(post_mortem.recovered.map_or_else(
                || "not seen".to_owned(),
                |at| format!("took {}", span(at.since(post_mortem.at))),
            )),
        ),
    ]);
    document
        .chart("memory that could not be reclaimed, in the minute before", post_mortem.last_minute.clone());
    let culprit = blame.as_ref().and_then(Blame::team);
    let culprit = culprit.map_or(("The largest holder", largest), |team| {
        (if team.workers > 0 { "The culprit, with its workers" } else { "The culprit" }, &team.state)
    });
    if culprit.1 != &death.victim {
        last_state(culprit.0, culprit.1, document);
    }
    last_state("The victim", &death.victim, document);
    let rows = death.others.iter().flatten().map(|state| {
        let top = state.contexts.first().map(|top| format!("{} {}", top.name, size(top.total_bytes)));
        [
            state.pid.to_string(),
            size(state.counters.private()),
            size(post_mortem.points(state).max(0) as u64),
            or_blank(top),
            or_blank(state.query.as_ref().or(state.session.kind.as_ref())),
        ]
    });
    let columns = [
        Column::figure("PID", 0),
        Column::figure("PRIVATE", 0),
        Column::figure("SCORE", 2),
        Column::text("TOP CONTEXT", 30, 1),
        Column::rest("QUERY"),
    ];
    document.table("The largest of the others", Table::new(columns, rows));
    if let Some(ledger) = post_mortem.ledger.filter(|_| !is_oom) {
        document.table("The cluster's ledger at the tick before", ledger_table(&ledger));
    }
    death.kernel.iter().for_each(|report| candidates(report, document));
}
