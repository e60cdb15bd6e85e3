//! The kernel's own report of a kill, as dmesg prints it: the truth that post-mortems are compared with.

use super::*;

pub struct Report(String);

/// One row of its table of processes. Sizes are bytes.
pub struct Task {
    pub pid: u32,
    pub name: String,
    pub page_tables: u64,
    /// Anonymous memory and swap. Older kernels do not list it.
    pub private: Option<u64>,
}

impl Report {
    pub fn clear() {
        only_in_a_guest();
        shell("dmesg -C");
    }

    /// The one that ends with the kill of `pid`.
    pub fn of(pid: u32) -> Self {
        let log = kernel_messages();
        let reports = log.split(" invoked oom-killer");
        Self(
            reports
                .into_iter()
                .find(|report| report.contains(&format!("Killed process {pid} ")))
                .unwrap()
                .to_owned(),
        )
    }

    fn after(&self, label: &str) -> Option<u64> {
        let digits = self.0.split_once(label)?.1.trim_start().split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse().ok()
    }

    /// Anonymous and shared memory, and what of either is only in swap.
    pub fn totals(&self) -> [u64; 3] {
        let figure = |label| self.after(label).unwrap_or_else(|| panic!("no {label} in {}", self.0));
        if self.0.contains("Memory cgroup stats") {
            let swap = figure("swap: usage") * 1024 - self.after("\nswapcached ").unwrap_or(0);
            return [figure("\nanon "), figure("\nshmem "), swap];
        }
        let (listed, shmem) = (
            figure("\nactive_anon:") + figure(" inactive_anon:") + figure(" unevictable:"),
            figure(" shmem:"),
        );
        [(listed - shmem) * 4096, shmem * 4096, 0]
    }

    pub fn tasks(&self) -> Vec<Task> {
        let mut rows = self.0.lines().filter_map(|line| line.strip_prefix('[')?.split_once(']'));
        let columns = Vec::from_iter(rows.next().unwrap().1.split_whitespace());
        let task = |(pid, row): (&str, &str)| {
            let cell = |name| row.split_whitespace().nth(columns.iter().position(|column| *column == name)?);
            let number = |name| cell(name)?.parse::<u64>().ok();
            Some(Task {
                pid: pid.trim().parse().ok()?,
                name: cell("name")?.to_owned(),
                page_tables: number("pgtables_bytes")?,
                private: number("rss_anon").zip(number("swapents")).map(|(anon, swap)| (anon + swap) * 4096),
            })
        };
        rows.filter_map(task).collect()
    }
}
