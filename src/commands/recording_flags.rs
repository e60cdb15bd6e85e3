//! The flags that say which recording is meant, and which times in it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use itertools::Itertools;

use crate::{
    domain::{
        records::Pod,
        units::{Time, TypedTime},
    },
    store::recording::Recording,
    view::playback::{Player, Reading},
};

#[derive(Args)]
pub struct RecordingChoice {
    /// A recording, a directory of them, or - for standard input
    #[arg(value_name = "FILE|DIR", default_value = "/var/lib/pgmemtrace")]
    pub path: PathBuf,
    /// The cluster in this Kubernetes pod; add /CONTAINER if it has several
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Option<Pod>,
}

#[derive(Args)]
pub struct RecordingRange {
    #[command(flatten)]
    pub recording: RecordingChoice,
    /// Start here, such as at 14:03, "10m ago" or a timestamp from the log
    #[arg(long, value_name = "TIME")]
    pub from: Option<TypedTime>,
    /// End here
    #[arg(long, value_name = "TIME")]
    pub to: Option<TypedTime>,
}

fn pod_in(recording: &Recording) -> Result<Option<Pod>> {
    // One that began while its cluster was down has the pod only later.
    let pod_at = |time| anyhow::Ok(Player::open(recording.clone(), |_| Ok(time))?.model.state.cluster.pod);
    pod_at(Time::MIN)?.map_or_else(|| pod_at(Time::MAX), |pod| Ok(Some(pod)))
}

impl RecordingChoice {
    /// The clusters' directories, if there are several and none has been chosen.
    pub fn undecided(&self) -> Result<Option<Vec<PathBuf>>> {
        Ok(Some(Recording::clusters_in(&self.path)?)
            .filter(|clusters| clusters.len() > 1 && self.pod.is_none()))
    }

    pub fn open(&self) -> Result<Recording> {
        let mut places = Recording::clusters_in(&self.path)?;
        let Some(wanted) = &self.pod else {
            return Recording::open(if let [only] = &places[..] { only } else { &self.path });
        };
        let is_alone = places.is_empty();
        places.extend(is_alone.then(|| self.path.clone()));
        let (mut found, mut others) = (Vec::<(&Path, Recording)>::new(), String::new());
        for place in &places {
            match Recording::open(place).and_then(|recording| Ok((pod_in(&recording)?, recording))) {
                Ok((Some(pod), recording)) if pod.is(wanted) => found.push((place, recording)),
                Ok((pod, _)) => others.extend(pod.map(|pod| format!("\n  --pod {pod}"))),
                Err(error) if is_alone => return Err(error),
                Err(error) => log::warn!("pgmemtrace: {error:#}"),
            }
        }
        let names = found.iter().map(|(place, _)| place.display()).join(", ");
        ensure!(found.len() < 2, "the pod {wanted} has several clusters: name one of {names}");
        match found.pop() {
            Some((_, recording)) => Ok(recording),
            None => bail!(
                "{} has no recording of the pod {wanted}: was that on another node?{others}",
                self.path.display()
            ),
        }
    }
}

impl RecordingRange {
    pub fn reading(&self) -> Result<Reading> {
        Reading::open(&self.recording.open()?, self.from, self.to)
    }
}
