//! The clusters in the service's directory, each with its latest deaths. It reads key frames, not whole recordings.

use std::{
    cmp::Reverse,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    playback::Player,
    present::{Column, Document, Table, Tone},
    report::json::{identity, with_fields},
};
use crate::{
    domain::{
        records::Cluster,
        text::{Text, counted, or_blank},
        units::{Time, TypedTime},
    },
    explain::model::PostMortem,
    store::recording::Recording,
};

/// Of one cluster, and of all together in the table.
const MOST_DEATHS: usize = 100;
const MOST_LISTED: usize = 20;

pub struct RecordedCluster {
    directory: PathBuf,
    cluster: Cluster,
    range: RangeInclusive<Time>,
    /// The latest first.
    deaths: Vec<PostMortem>,
}

impl RecordedCluster {
    pub fn read(directory: &Path, from: Option<TypedTime>, to: Option<TypedTime>) -> Result<Self> {
        let mut player = Player::open(Recording::open(directory)?, |_| Ok(Time::MAX))?;
        let (cluster, range) = (player.model.state.cluster.clone(), player.range());
        let times = TypedTime::between(from, to, &range)?;
        let (first, mut last) = (*times.start().max(range.start()), *times.end().min(range.end()));
        let mut deaths: Vec<PostMortem> = Vec::new();
        // Each state has the last few deaths since its recorder started, so the next to read is from before those.
        while first <= last && deaths.len() < MOST_DEATHS {
            if last < player.model.state.at {
                player.seek(last)?;
            }
            let past = &player.model.state.past;
            deaths.extend(
                past.post_mortems.iter().rev().filter(|death| (first..=last).contains(&death.at)).cloned(),
            );
            let covered_from = past.post_mortems.first().map(|earliest| earliest.at).or(past.since);
            last = covered_from.unwrap_or(first).min(last) - Duration::from_nanos(1);
        }
        deaths.truncate(MOST_DEATHS);
        Ok(Self { directory: directory.to_owned(), cluster, range, deaths })
    }

    fn name(&self) -> String {
        let own =
            || Text::from(&*self.directory.file_name().unwrap_or_default().to_string_lossy()).to_string();
        self.cluster.pod.as_ref().map_or_else(own, ToString::to_string)
    }
}

pub fn document(root: &Path, clusters: &[RecordedCluster]) -> Document {
    let root = Text::from(root.display().to_string());
    let rows = clusters.iter().map(|recorded| {
        let (cluster, count) = (&recorded.cluster, recorded.deaths.len());
        [
            recorded.name(),
            format!("{count}{}", if count == MOST_DEATHS { "+" } else { "" }),
            or_blank(cluster.version.as_ref()),
            recorded.range.start().to_string(),
            recorded.range.end().to_string(),
            or_blank(cluster.data_directory.as_ref()),
        ]
    });
    let columns = [
        Column::text("CLUSTER", 200, 0),
        Column::figure("DEATHS", 0),
        Column::text("VERSION", 8, 3),
        Column::text("FROM", 30, 2),
        Column::text("TO", 30, 1),
        Column { rank: 4, ..Column::rest("DATA DIRECTORY") },
    ];
    let mut document = Document::default();
    document.table(&format!("{} in {root}", counted(clusters.len(), "cluster")), Table::new(columns, rows));

    let deaths =
        clusters.iter().flat_map(|recorded| recorded.deaths.iter().map(move |death| (recorded, death)));
    let deaths = deaths.sorted_by_key(|(_, death)| Reverse(death.at)).collect_vec();
    for (recorded, death) in deaths.iter().take(MOST_LISTED) {
        document.heading(format!("{}  {}", death.at, recorded.name()));
        document.text(Tone::Plain, format!("{}.", death.finding().summary));
    }
    document.and_more(deaths.len().saturating_sub(MOST_LISTED) as u64, "death");
    if let Some(example) = deaths.first().map(|(recorded, _)| *recorded).or(clusters.first()) {
        let choice = if example.cluster.pod.is_some() { " --pod " } else { "/" };
        document.gap();
        document.text(
            Tone::Code,
            format!(
                "To open one: pgmemtrace report {}{choice}{}",
                root.trim_end_matches('/'),
                example.name()
            ),
        );
    }
    document
}

pub fn json(clusters: &[RecordedCluster]) -> Value {
    let death = |post_mortem: &PostMortem| {
        let death = &post_mortem.death;
        json!({ "at": post_mortem.at, "pid": death.victim.pid, "cause": death.cause, "summary": post_mortem.finding().summary })
    };
    let cluster = |recorded: &RecordedCluster| {
        let fields = json!({
            "directory": recorded.directory.to_string_lossy(),
            "since": recorded.range.start(),
            "at": recorded.range.end(),
            "deaths": Value::from_iter(recorded.deaths.iter().rev().map(death)),
        });
        with_fields(identity(&recorded.cluster), fields)
    };
    json!({ "clusters": Value::from_iter(clusters.iter().map(cluster)) })
}
