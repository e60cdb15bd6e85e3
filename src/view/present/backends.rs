//! The list of backends: filtered, grouped and sorted.

use itertools::Itertools;

use super::{Column, Table};
use crate::{
    domain::{
        records::{Backend, Pid},
        text::{Text, counted},
    },
    explain::model::Model,
    view::present::{
        figures::{COLUMNS, Kind, position},
        value::Value,
    },
};

/// The columns that backends can be grouped by.
pub const GROUPINGS: [&str; 4] = ["user", "database", "application", "kind"];

#[derive(Clone, Debug)]
pub struct Arrangement {
    /// This and `group` are indexes into `COLUMNS`.
    pub sort: usize,
    pub group: Option<usize>,
    pub reversed: bool,
    pub filter: String,
}

impl Default for Arrangement {
    fn default() -> Self {
        Self { sort: position("private_bytes"), group: None, reversed: false, filter: String::new() }
    }
}

pub struct Row<'a> {
    /// What its members share, if it is a group.
    pub label: Option<Text>,
    pub members: Vec<&'a Backend>,
    under_leader: bool,
}

fn merged<'a>(model: &Model, members: impl IntoIterator<Item = &'a Backend>, column: usize) -> Value {
    members
        .into_iter()
        .map(|backend| (COLUMNS[column].value)(model, backend))
        .reduce(Value::merge)
        .unwrap_or(Value::Unknown)
}

impl Arrangement {
    pub fn matches(&self, text: &str) -> bool {
        self.filter.is_empty() || text.to_lowercase().contains(&self.filter.to_lowercase())
    }

    fn admits(&self, backend: &Backend) -> bool {
        let (session, activity) = (&backend.session, &backend.activity);
        let texts = [
            &session.kind,
            &session.user,
            &session.database,
            &session.application,
            &session.client,
            &activity.state,
            &activity.query,
        ];
        self.filter.is_empty()
            || texts.into_iter().flatten().any(|text| self.matches(text))
            || self.matches(&backend.pid.to_string())
    }

    /// `backends` need not be the model's current ones.
    pub fn rows<'a>(&self, model: &Model, backends: impl Iterator<Item = &'a Backend>) -> Vec<Row<'a>> {
        let backends = backends.filter(|backend| self.admits(backend)).collect_vec();
        let families: Vec<Vec<&Backend>> = match self.group {
            Some(column) => backends
                .into_iter()
                .into_group_map_by(|backend| (COLUMNS[column].value)(model, backend).show())
                .into_values()
                .collect(),
            None => {
                let (workers, leaders): (Vec<&Backend>, Vec<&Backend>) =
                    backends.into_iter().partition(|backend| backend.session.leader.is_some());
                let mut workers = workers.into_iter().into_group_map_by(|worker| worker.session.leader);
                let led = leaders
                    .into_iter()
                    .map(|leader| {
                        [vec![leader], workers.remove(&Some(leader.pid)).unwrap_or_default()].concat()
                    })
                    .collect_vec();
                led.into_iter().chain(workers.into_values()).collect()
            }
        };
        // A leader is placed by its figures together with its workers'.
        let sort_value =
            |members: &[&Backend]| match (merged(model, members.iter().copied(), self.sort), self.group) {
                (Value::Text(_) | Value::Absent(_), None) => merged(model, [members[0]], self.sort),
                (value, _) => value,
            };
        let ordered = families.into_iter().map(|members| (sort_value(&members), members)).sorted_by(
            |(a, first), (b, second)| {
                let order = a.rank(b).then(first[0].pid.cmp(&second[0].pid));
                if self.reversed { order.reverse() } else { order }
            },
        );
        let rows = ordered.flat_map(|(_, members)| match self.group {
            Some(column) => vec![Row {
                label: Some(merged(model, [members[0]], column).show().into()),
                members,
                under_leader: false,
            }],
            None => {
                let leader: Pid = members[0].pid;
                let row = |backend: &'a Backend| Row {
                    label: None,
                    members: vec![backend],
                    under_leader: backend.session.leader == Some(leader),
                };
                members.into_iter().map(row).collect()
            }
        });
        rows.collect()
    }

    pub fn table(&self, model: &Model, rows: &[Row], columns: &[usize]) -> Table {
        let heads = columns.iter().map(|at| {
            let column = &COLUMNS[*at];
            let arrow = if *at != self.sort {
                ""
            } else if self.reversed {
                "▲"
            } else {
                "▼"
            };
            let is_figure = matches!(column.kind, Kind::Number | Kind::Rate);
            let title = format!(
                "{}{arrow}",
                if column.name == "pid" && self.group.is_some() { "COUNT" } else { column.title }
            );
            let width = column.width.max(if column.width > 0 { title.chars().count() } else { 0 });
            let rank = if *at == self.sort || Some(*at) == self.group { 0 } else { column.rank };
            Column { title, least: if width == 0 { usize::MAX } else { width }, most: width, is_figure, rank }
        });
        let cell = |row: &Row, at: usize| match COLUMNS[at].name {
            "pid" if row.label.is_some() => row.members.len().to_string(),
            "query" if row.label.is_some() => counted(
                row.members.iter().filter(|backend| backend.activity.is_active()).count(),
                "active statement",
            ),
            _ if self.group == Some(at) && row.label.as_deref() == Some("") => "(none)".to_owned(),
            "user" if row.under_leader => " └ worker".to_owned(),
            "state" => match merged(model, row.members.iter().copied(), at).show() {
                state if state.starts_with("idle in") => "idle tx".to_owned(),
                state => state,
            },
            _ => merged(model, row.members.iter().copied(), at).show(),
        };
        Table {
            columns: heads.collect(),
            rows: rows.iter().map(|row| columns.iter().map(|at| cell(row, *at)).collect()).collect(),
            ..Table::default()
        }
    }
}

/// The columns that need no history.
pub fn still_columns() -> Vec<usize> {
    (0..COLUMNS.len()).filter(|at| matches!(COLUMNS[*at].kind, Kind::Text | Kind::Number)).collect()
}

pub fn all_columns() -> Vec<usize> {
    (0..COLUMNS.len()).collect()
}
