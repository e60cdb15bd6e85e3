//! The blame for an OOM kill, as JSON.

use serde_json::{Value, json};

use super::json::last_state;
use crate::explain::{
    blame::{Blame, Holder, Party, Share, bytes_of},
    findings::Verdict,
    model::PostMortem,
};

fn part(share: &Share) -> Value {
    let (count, pids) = match &share.holder {
        Holder::Sessions(group) => (Some(group.count), group.pids.clone()),
        Holder::Program(program) => {
            (Some(program.count), Vec::from_iter(Some(program.largest_pid).filter(|pid| *pid != 0)))
        }
        Holder::SmallProcesses(count) => (Some(*count), Vec::new()),
        _ => (None, Vec::new()),
    };
    json!({
        "kind": share.holder.kind(),
        "name": share.holder.name(),
        "bytes": share.bytes,
        "count": count,
        "pids": pids,
        "dynamic_shared_bytes": if let Holder::Sessions(group) = &share.holder { group.dynamic_shared } else { 0 },
        "holds": share.holds(),
        "query": share.team().map(|team| &team.state.query),
    })
}

pub(super) fn blame(post_mortem: &PostMortem) -> Value {
    let blame = Blame::of(post_mortem);
    let verdict = Verdict::of(&blame, post_mortem);
    json!({
        "kind": match blame.party {
            Party::Backend => "backend",
            Party::AlikeBackends | Party::VariousBackends => "many_backends",
            Party::SharedMemory | Party::UnknownSharedMemory => "shared_memory",
            Party::PageTables => "page_tables",
            Party::Outsiders => "other_program",
        },
        "pid": blame.pid(),
        "bytes": bytes_of(&blame.culprits),
        "summary": verdict.summary,
        "cause": verdict.cause,
        "setting": verdict.setting,
        "remedy": verdict.remedy,
        "largest": blame.team().map(|team| last_state(&team.state)),
        "limit_bytes": post_mortem.limit(),
        "parts": Value::from_iter(blame.shares.iter().map(part)),
    })
}
