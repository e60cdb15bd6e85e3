//! Follows every cluster on the host, up to a limit that no one owner can use up.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
    rc::Rc,
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools;
use tokio::{
    sync::{oneshot, watch},
    task::{JoinHandle, spawn_blocking, spawn_local},
    time::{Instant, sleep, timeout},
};

use super::recorder::Recorder;
use crate::{
    commands::{
        cli::Record,
        live::{Live, Output},
    },
    domain::records::Pid,
    observe::{
        collect::Options,
        target::{Identity, Owner, Postmaster, Target, pids},
    },
    store::archive::{Archive, cluster_names},
    view::{export::metrics::Metrics, present::cluster::title},
};

const BETWEEN_SEARCHES: Duration = Duration::from_secs(2);
/// A cluster that has been down this long is let go until it is seen again.
const LONGEST_DOWN: Duration = Duration::from_secs(600);
/// A process that was refused, or whose recorder failed, is looked at again after this long.
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(30);
/// How long the first line of the log waits for the clusters that are running already.
const LONGEST_START: Duration = Duration::from_secs(60);

struct Followed {
    name: String,
    identity: Identity,
    owner: Owner,
    /// The pid of its postmaster, while that is up.
    pid: Rc<Cell<Option<Pid>>>,
    /// Dropping this stops the recorder.
    stop: Option<oneshot::Sender<()>>,
    recorder: JoinHandle<Result<()>>,
}

pub struct Fleet<'a> {
    arguments: &'a Record,
    archive: Option<Archive>,
    metrics: Option<Metrics>,
    /// In the order that they were found.
    followed: Vec<Followed>,
    /// The processes that are not being recorded: when each was last looked at, and what was said of it.
    refused: HashMap<Pid, (Instant, String)>,
    /// Turns true after the log's first line, which everything else waits for.
    has_begun: watch::Sender<bool>,
    unsaid: Vec<String>,
}

/// Which of the `followed`, each an owner and whether its cluster is up, gives way to a `newcomer`.
fn giving_way(followed: &[(&Owner, bool)], newcomer: &Owner) -> Option<usize> {
    let count = |owner: &Owner| followed.iter().filter(|(other, _)| *other == owner).count();
    let may_go = |(owner, is_up): (&Owner, bool)| match is_up {
        true => count(owner) > count(newcomer) + 1,
        false => count(owner) > count(newcomer) || owner == newcomer,
    };
    let candidates = followed.iter().copied().enumerate().filter(|(_, cluster)| may_go(*cluster));
    candidates.max_by_key(|(_, (owner, is_up))| (!is_up, count(owner))).map(|(at, _)| at)
}

impl<'a> Fleet<'a> {
    pub fn new(arguments: &'a Record, archive: Option<Archive>, metrics: Option<Metrics>) -> Self {
        let has_begun = watch::Sender::new(false);
        Self {
            arguments,
            archive,
            metrics,
            followed: Vec::new(),
            refused: HashMap::new(),
            has_begun,
            unsaid: Vec::new(),
        }
    }

    /// Queues a message about a process that is not recorded, unless the same was said of it last time.
    fn refuse(&mut self, pid: Pid, message: String) {
        let before = self.refused.insert(pid, (Instant::now(), message.clone()));
        if before.is_none_or(|(_, said)| said != message) {
            self.unsaid.push(message);
        }
    }

    /// The postmasters that nothing records yet, each after the outcome of its checks.
    async fn search(&mut self) -> Vec<(Result<()>, Postmaster)> {
        self.refused.retain(|_, (at, _)| at.elapsed() < 2 * BETWEEN_ATTEMPTS);
        let resting =
            self.refused.iter().filter(|(_, (at, _))| at.elapsed() < BETWEEN_ATTEMPTS).map(|(pid, _)| *pid);
        let known = self.followed.iter().filter_map(|cluster| cluster.pid.get());
        let skipped: HashSet<Pid> = resting.chain(known).collect();
        let most = self.arguments.max_clusters;
        // A data directory may be on a file system that hangs.
        let search = spawn_blocking(move || {
            let claims = pids().filter(|pid| !skipped.contains(pid)).filter_map(Postmaster::at);
            // However many look-alikes one owner starts, the others' turn comes in this search.
            let by_owner = claims.into_group_map_by(|claim| claim.owner.clone()).into_values();
            let claims = by_owner
                .flat_map(|claims| claims.into_iter().take(most.into()))
                .sorted_by_key(|claim| claim.pid);
            claims.map(|claim| (claim.verify().map(drop), claim)).collect()
        });
        search.await.unwrap_or_default()
    }

    fn make_room(&mut self, newcomer: &Owner) -> bool {
        let mut active = self.followed.iter_mut().filter(|cluster| cluster.stop.is_some()).collect_vec();
        if active.len() < self.arguments.max_clusters.into() {
            return true;
        }
        let owners = active.iter().map(|cluster| (&cluster.owner, cluster.pid.get().is_some())).collect_vec();
        let Some(leaving) = giving_way(&owners, newcomer) else { return false };
        active[leaving].stop = None;
        self.unsaid.push(format!(
            "{}: no longer recorded, to make room within --max-clusters",
            active[leaving].name
        ));
        true
    }

    /// Starts a recorder. The receiver resolves once it has attached, or failed to.
    fn follow(&mut self, postmaster: &Postmaster, name: String) -> oneshot::Receiver<()> {
        let identity = Identity::of(postmaster);
        let options =
            Options { target: Target::Known(identity.clone()), ..self.arguments.sampling.options() };
        let on_alert = self.arguments.sampling.guard.on_alert.clone();
        let rotation = self.archive.as_ref().map(|archive| archive.rotation(Some(&name)));
        let (metrics, mut has_begun, label) =
            (self.metrics.clone(), self.has_begun.subscribe(), name.clone());
        let ((stop, mut stopped), (attached, has_attached)) = (oneshot::channel(), oneshot::channel());
        let pid = Rc::new(Cell::new(Some(postmaster.pid)));
        let current_pid = pid.clone();
        let recorder = spawn_local(async move {
            let started = tokio::select! {
                started = Live::start(options, on_alert, rotation.map(Output::directory).transpose()?, false) => started,
                _ = &mut stopped => return Ok(()),
            };
            drop(attached);
            let _ = has_begun.wait_for(|has_begun| *has_begun).await;
            let (live, first) = started?;
            log::info!("{label}: {}", title(&live.model));
            let mut last_up = Instant::now();
            let goes_on = |live: &Live| {
                let cluster = &live.model.state.cluster;
                current_pid.set(cluster.running_pid());
                if cluster.up {
                    last_up = Instant::now();
                }
                last_up.elapsed() < LONGEST_DOWN
            };
            Recorder::new(live, &first, metrics, Some(label))
                .run(async { drop(stopped.await) }, goes_on)
                .await
        });
        let owner = postmaster.owner.clone();
        self.followed.push(Followed { name, identity, owner, pid, stop: Some(stop), recorder });
        has_attached
    }

    async fn forget_ended(&mut self) {
        for cluster in self.followed.extract_if(.., |cluster| cluster.recorder.is_finished()).collect_vec() {
            // A failure of one cluster's recorder must not stop the others.
            if let Err(error) = cluster.recorder.await.unwrap_or_else(|panic| Err(panic.into())) {
                self.refuse(cluster.pid.get().unwrap_or(0), format!("{}: {error:#}", cluster.name));
            }
        }
    }

    async fn take_in_newcomers(&mut self) -> Vec<oneshot::Receiver<()>> {
        self.forget_ended().await;
        let mut attachments = Vec::new();
        for (checks, postmaster) in self.search().await {
            let pid = postmaster.pid;
            // A cluster that has restarted is found again by the recorder that it already has.
            if let Some(cluster) =
                self.followed.iter_mut().find(|cluster| cluster.identity.matches(&postmaster))
            {
                cluster.identity = Identity::of(&postmaster);
                continue;
            }
            let names = cluster_names(postmaster.pod.as_ref(), postmaster.port, postmaster.data_id);
            let name =
                names.into_iter().find(|name| self.followed.iter().all(|cluster| cluster.name != *name));
            match (checks, name) {
                (Err(error), _) => self.refuse(
                    pid,
                    format!("Process {pid} has a postmaster.pid, and is not recorded: {error:#}"),
                ),
                (Ok(()), Some(name)) if self.make_room(&postmaster.owner) => {
                    attachments.push(self.follow(&postmaster, name))
                }
                (Ok(()), _) => self.refuse(
                    pid,
                    format!(
                        "Postmaster {pid} is not recorded: --max-clusters is {}",
                        self.arguments.max_clusters
                    ),
                ),
            }
        }
        attachments
    }

    /// Attaches to the clusters that are running now, and counts them.
    pub async fn start(&mut self) -> usize {
        let attaching = async {
            for has_attached in self.take_in_newcomers().await {
                let _ = has_attached.await;
            }
        };
        let _ = timeout(LONGEST_START, attaching).await;
        self.followed.iter().filter(|cluster| cluster.stop.is_some()).count()
    }

    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        self.has_begun.send_replace(true);
        let searching = async {
            loop {
                self.unsaid.drain(..).for_each(|message| log::warn!("{message}"));
                sleep(BETWEEN_SEARCHES).await;
                self.take_in_newcomers().await;
            }
        };
        tokio::select! {
            () = searching => {}
            () = stop => {}
        }
        let recorders = self.followed.into_iter().map(|cluster| cluster.recorder).collect_vec();
        let mut outcome = Ok(());
        for recorder in recorders {
            outcome = outcome.and(recorder.await?);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_with_more_than_its_share_gives_way() {
        let [real, greedy, third] = [26, 1000, 1001].map(Owner::User);
        for (followed, newcomer, expected) in [
            (vec![(&greedy, true), (&greedy, true), (&real, true)], &third, Some(1)),
            (vec![(&greedy, true), (&greedy, true), (&real, true)], &real, None),
            (vec![(&greedy, true), (&real, true)], &greedy, None),
            // One that is restarting keeps its place, except against its own owner or one with none.
            (vec![(&greedy, true), (&real, false)], &greedy, None),
            (vec![(&greedy, true), (&real, false)], &real, Some(1)),
            (vec![(&real, false), (&greedy, true), (&greedy, true)], &third, Some(0)),
        ] {
            assert_eq!(giving_way(&followed, newcomer), expected, "{followed:?}, {newcomer:?}");
        }
    }
}
