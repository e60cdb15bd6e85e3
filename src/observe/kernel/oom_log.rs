//! The kernel's own reports of OOM kills.

use anyhow::Result;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::kernel_log::{KernelLog, Line};
use crate::{
    domain::{
        records::{KernelFigures, OomReport, OomTask, UNNAMED_CGROUP, pod_uid},
        text::Text,
        units::KB,
    },
    observe::process::PAGE_SIZE,
};

const MOST_TASKS: usize = 8;
/// When a whole cgroup is killed, one report is followed by many kills, all within this many microseconds.
const REPORT_LASTS: u64 = 2_000_000;

#[derive(Clone, Debug, Default)]
pub struct LoggedKill {
    pub nanoseconds_since_boot: u64,
    /// The kills that `memory.oom.group` adds have the number of the one that they follow.
    pub incident: u64,
    pub uid: Option<u32>,
    /// Whether a cgroup's limit was hit. A rate-limited report says that much, and not which.
    pub in_cgroup: bool,
    /// How far above the victim's own cgroup that one is.
    pub levels_up: Option<usize>,
    /// The victim's pod. A rate-limited report does not say.
    pub pod_uid: Option<String>,
    pub report: OomReport,
    /// Every candidate. Only the first kill of an incident has them, and the figures.
    pub candidates: Vec<OomTask>,
    /// The report's figures by their names, in bytes.
    figures: FxHashMap<String, u64>,
}

#[derive(Default)]
struct Parser {
    /// The next kill, as far as its report has come.
    next: LoggedKill,
    is_in_group: bool,
    last_line: u64,
    columns: Vec<String>,
}

pub struct OomLog {
    log: KernelLog,
    parser: Parser,
}

fn between<'a>(line: &'a str, before: &str, after: char) -> Option<&'a str> {
    line.split_once(before)?.1.split(after).next()
}

fn kilobytes(line: &str, label: &str) -> Option<u64> {
    Some(between(line, label, 'k')?.parse::<u64>().ok()? * KB)
}

impl LoggedKill {
    /// The report by itself, where nothing else can say which cgroup it was.
    pub fn into_report(self) -> OomReport {
        let cgroup = self.report.cgroup.or_else(|| self.in_cgroup.then(|| UNNAMED_CGROUP.into()));
        OomReport { cgroup, ..self.report }
    }

    /// `ram` is the host's. A report that was rate-limited has no figures.
    pub fn figures(&self, ram: u64) -> Option<KernelFigures> {
        let first = |names: &[&str]| names.iter().find_map(|name| self.figures.get(*name).copied());
        let all = |names: &[&str]| names.iter().filter_map(|name| self.figures.get(*name)).sum::<u64>();
        let shmem = first(&["total_shmem", "shmem"])?;
        let (used, anon, cache, swap) = if self.in_cgroup {
            let used = first(&["memory: usage"])?;
            let swap = first(&["swap: usage"]).unwrap_or(all(&["memory+swap: usage"]).saturating_sub(used));
            (
                used,
                first(&["total_rss", "anon"])?,
                first(&["total_cache", "file"])?.saturating_sub(shmem),
                swap,
            )
        } else {
            // Shared memory is on the lists of anonymous pages.
            let anon =
                all(&["active_anon", "inactive_anon", "isolated_anon", "unevictable"]).saturating_sub(shmem);
            let cache = all(&["active_file", "inactive_file", "isolated_file"]);
            (
                ram.saturating_sub(first(&["free"])?),
                anon,
                cache,
                all(&["Total swap"]).saturating_sub(all(&["Free swap"])),
            )
        };
        let swap = swap.saturating_sub(first(&["total_swapcached", "swapcached"]).unwrap_or(0));
        Some(KernelFigures { used, anon, shmem, cache, swap })
    }

    /// Notes the totals in one line of a report, whichever of its four forms they have.
    fn note_figures(&mut self, line: &str) {
        let mut note = |name: &str, number: &str, unit: u64| {
            self.figures.extend(
                number.parse::<u64>().ok().map(|number| (name.to_owned(), number.saturating_mul(unit))),
            );
        };
        match line.split_whitespace().collect_vec()[..] {
            [counter, "usage", number, ..] => {
                note(&format!("{counter} usage"), number.trim_end_matches("kB,"), KB)
            }
            [which, "swap", "=", number] => note(&format!("{which} swap"), number.trim_end_matches("kB"), KB),
            [number, "pages", "in", "swap", "cache"] => note("swapcached", number, *PAGE_SIZE),
            [name, number] if !name.contains(':') => note(name, number, 1),
            // The figures of each node and zone end in kB, and so are no numbers.
            ref words => words
                .iter()
                .filter_map(|word| word.split_once(':'))
                .for_each(|(name, pages)| note(name, pages, *PAGE_SIZE)),
        }
    }
}

impl Parser {
    /// A row of the table of candidates, whose columns differ between kernels.
    fn task(&self, row: &str) -> Option<OomTask> {
        let (pid, rest) = row.strip_prefix('[')?.split_once(']')?;
        let cells: Vec<&str> = rest.split_whitespace().collect();
        let place = |column: &str| self.columns.iter().position(|name| name == column);
        let number = |column| cells.get(place(column)?)?.parse::<u64>().ok();
        let swap = number("swapents")? * *PAGE_SIZE;
        Some(OomTask {
            pid: pid.trim().parse().ok()?,
            name: cells.get(place("name")?..)?.join(" ").into(),
            weight: number("rss")? * *PAGE_SIZE + swap + number("pgtables_bytes")?,
            private: number("rss_anon").map(|pages| pages * *PAGE_SIZE + swap),
            oom_score_adj: cells.get(place("oom_score_adj")?)?.parse().ok()?,
            ours: false,
        })
    }

    fn kill(&mut self, microseconds: u64, line: &str) -> Option<LoggedKill> {
        let pid = between(line, "Killed process ", ' ')?.parse().ok()?;
        let resident =
            ["anon-rss:", "file-rss:", "shmem-rss:", "pgtables:"].map(|label| kilobytes(line, label));
        let listed = self.next.candidates.iter().find(|task| task.pid == pid);
        let victim = OomTask {
            pid,
            name: line.split_once('(')?.1.rsplit_once(')')?.0.into(),
            weight: listed.map_or(resident.iter().flatten().sum(), |task| task.weight),
            private: listed.and_then(|task| task.private).or(resident[0]),
            oom_score_adj: between(line, "oom_score_adj:", ' ')
                .and_then(|value| value.parse().ok())
                .unwrap_or(0),
            ours: false,
        };
        let (report, incident) =
            (self.next.report.clone(), self.next.incident + u64::from(!self.is_in_group));
        let next =
            LoggedKill { report, incident, pod_uid: self.next.pod_uid.clone(), ..LoggedKill::default() };
        let kill = std::mem::replace(&mut self.next, next);
        let largest =
            kill.candidates.iter().k_largest_by_key(MOST_TASKS, |task| task.private.unwrap_or(task.weight));
        Some(LoggedKill {
            nanoseconds_since_boot: microseconds * 1000,
            incident,
            uid: between(line, "UID:", ' ').and_then(|uid| uid.parse().ok()),
            in_cgroup: line.starts_with("Memory cgroup"),
            report: OomReport { victim, tasks: largest.cloned().collect(), ..kill.report },
            ..kill
        })
    }

    fn start_report(&mut self, invoked_by: Option<Text>) {
        let report = OomReport { invoked_by, ..OomReport::default() };
        self.next = LoggedKill { report, incident: self.next.incident, ..LoggedKill::default() };
        self.is_in_group = false;
    }

    fn feed(&mut self, &Line { microseconds, ref message }: &Line) -> Option<LoggedKill> {
        if microseconds.saturating_sub(std::mem::replace(&mut self.last_line, microseconds)) > REPORT_LASTS {
            self.start_report(None);
        }

        if let Some((name, _)) = message.split_once(" invoked oom-killer") {
            self.start_report(Some(name.into()));
        } else if let Some(columns) = message.strip_prefix("[  pid  ]") {
            self.columns = columns.split_whitespace().map(str::to_owned).collect();
        } else if message.starts_with("oom-kill:") {
            let [limit, victim] = ["oom_memcg=", "task_memcg="].map(|label| between(message, label, ','));
            let depth = |path: &str| path.split('/').filter(|name| !name.is_empty()).count();
            self.next.report.cgroup = limit.map(Text::from);
            self.next.pod_uid = victim.and_then(pod_uid);
            self.next.levels_up =
                limit.zip(victim).and_then(|(limit, victim)| depth(victim).checked_sub(depth(limit)));
        } else if message.ends_with("due to memory.oom.group set") {
            self.is_in_group = true;
        } else if let Some(task) = self.task(message) {
            self.next.candidates.push(task);
        } else if let Some(kill) = self.kill(microseconds, message) {
            return Some(kill);
        } else if self.next.report.invoked_by.is_some() {
            if message.starts_with("memory: usage") {
                self.next.report.limit = kilobytes(message, "limit ");
            }
            // Several lines can come as one record.
            message.split("\\x0a").for_each(|line| self.next.note_figures(line));
        }
        None
    }
}

impl OomLog {
    pub fn open() -> Result<Self> {
        Ok(Self { log: KernelLog::open()?, parser: Parser::default() })
    }

    /// The kills since the last call; at first, all that the log still holds.
    pub fn read(&mut self) -> Vec<LoggedKill> {
        self.log.read().iter().filter_map(|line| self.parser.feed(line)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KILLED: &str = "Memory cgroup out of memory: Killed process 812 (postgres) total-vm:900kB, \
                          anon-rss:400kB, file-rss:40kB, shmem-rss:8kB, UID:26 pgtables:4kB oom_score_adj:5";

    fn logged(message: &str) -> Line {
        Line { microseconds: 5_000_000, message: message.to_owned() }
    }

    #[test]
    fn a_rate_limited_report_still_gives_the_victim() {
        let kill = Parser::default().feed(&logged(KILLED)).unwrap();
        let victim = kill.report.victim;
        assert_eq!((kill.in_cgroup, kill.uid, kill.report.cgroup), (true, Some(26), None));
        assert_eq!(
            (victim.pid, &*victim.name, victim.weight, victim.private, victim.oom_score_adj),
            (812, "postgres", 452 * KB, Some(400 * KB), 5)
        );
    }

    #[test]
    fn a_rate_limited_report_tells_a_cgroup_from_the_host() {
        let cgroup = |line: &str| Parser::default().feed(&logged(line)).unwrap().into_report().cgroup;
        assert_eq!(cgroup(KILLED).as_deref(), Some(UNNAMED_CGROUP));
        assert_eq!(cgroup(&KILLED.replace("Memory cgroup out", "Out")), None);
    }

    #[test]
    fn the_kills_of_one_group_are_one_incident() {
        let group = "Tasks in /db are going to be killed due to memory.oom.group set";
        let lines = [KILLED, group, KILLED, KILLED, "postgres invoked oom-killer: order=0", KILLED, KILLED];
        let mut parser = Parser::default();
        let kills = lines.iter().filter_map(|line| parser.feed(&logged(line)));
        assert_eq!(kills.map(|kill| kill.incident).collect_vec(), [1, 1, 1, 2, 3]);
    }
}
