//! Each backend's status entry in shared memory: what pg_stat_activity shows, without logging in.

use std::{
    mem::offset_of,
    net::{Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use rustc_hash::FxHashMap;

use super::{Layout, Offsets, Server, SharedMemory};
use crate::{
    domain::{
        records::{Activity, Pid, Task},
        sql::Disclosure,
        text::{Text, until_nul},
        units::Time,
    },
    observe::process::{Fault, Fields, Memory, retry},
};

/// `NAMEDATALEN`.
pub const NAME_LENGTH: usize = 64;
/// However large `track_activity_query_size` is, no more of a statement than this is kept.
const LONGEST_QUERY: usize = 4096;
/// However small it is, a statement shorter than this is whole.
const SHORTEST_CUT: usize = 99;
/// From the size that 13 has, to far more than any fork adds.
const ENTRY_SIZES: Range<u64> = 424..8192;
/// PostgreSQL allows 2^18 backends, and a few other processes.
const MOST_ENTRIES: u64 = 1 << 19;
const ENTRIES_PER_READ: usize = 128;
const ATTEMPTS: u32 = 8;

/// The start of a `sockaddr`, with room for an IPv6 address.
type SocketAddress = [u8; 24];

/// One `PgBackendStatus`, with the strings that it points to. A number that the layout lacks is 0.
#[derive(Default)]
pub struct Status {
    /// Inside the backend's own PID namespace. It is zero once the backend is exiting.
    pub pid: Pid,
    pub kind: Option<&'static str>,
    pub application: Text,
    pub database_oid: u32,
    pub user_oid: u32,
    client: SocketAddress,
    pub activity: Activity,
    /// When the statement began, in PostgreSQL's clock. It tells one statement from the next.
    pub statement_id: u64,
    /// The time by which every statement but a running one had ended.
    pub settled: Option<Time>,
    /// How often the current or last vacuum has been through the indexes.
    pub index_passes: u64,
    /// The command whose progress it reports.
    pub task: Option<Task>,
    /// Its text ends as that of an autovacuum against wraparound does, or its end may have been cut off.
    pub may_prevent_wraparound: bool,
}

impl Status {
    pub fn parse(
        entry: &[u8],
        layout: &Layout,
        application: &[u8],
        query: &[u8],
        disclosure: &Disclosure,
    ) -> Self {
        let offsets = &layout.offsets;
        let from = |offset: u64| entry.get(offset as usize..).unwrap_or_default();
        let int = |offset| from(offset).first_chunk().map(|bytes| u32::from_ne_bytes(*bytes));
        let word = |offset| from(offset).first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes));

        let statement_id = word(offsets.status_query_start);
        let activity = Activity {
            state: int(offsets.status_state).and_then(|state| layout.state(state)).map(Text::from),
            query: disclosure.literals.admit(query).non_empty(),
            tags: disclosure.tags(query),
            query_id: Some(word(offsets.status_query_id) as i64)
                .filter(|id| *id != 0)
                .map(crate::domain::records::QueryId),
            started: Time::from_postgres(statement_id as i64),
        };
        let settled = if activity.is_active() { statement_id } else { word(offsets.status_state_start) };
        // A vacuum's count stays in place after its final phase, until another command reports progress.
        let is_vacuum = match int(offsets.status_command) {
            Some(0) => word(offsets.status_vacuum_phase) == offsets.phase_final_cleanup,
            command => command.map(u64::from) == Some(offsets.command_vacuum),
        };
        let tasks = [
            (offsets.command_vacuum, Task::Vacuuming),
            (offsets.command_analyze, Task::Analyzing),
            (offsets.command_create_index, Task::BuildingIndex),
            (offsets.command_rewrite, Task::Rewriting),
        ];
        let (command, text) = (int(offsets.status_command).map(u64::from), until_nul(query));
        Self {
            task: tasks.into_iter().find(|(known, _)| Some(*known) == command).map(|(_, task)| task),
            may_prevent_wraparound: text.ends_with(b"(to prevent wraparound)") || text.len() >= SHORTEST_CUT,
            pid: int(offsets.status_pid).unwrap_or(0),
            kind: int(offsets.status_kind).and_then(|kind| layout.kind(kind)),
            application: Text::from_c(application),
            database_oid: int(offsets.status_database).unwrap_or(0),
            user_oid: int(offsets.status_user).unwrap_or(0),
            client: from(offsets.status_client).first_chunk().copied().unwrap_or_default(),
            activity,
            statement_id,
            settled: Time::from_postgres(settled as i64),
            index_passes: if is_vacuum { word(offsets.status_index_passes) } else { 0 },
        }
    }

    /// Accepts a copy only if no write overlapped it: torn text could turn its quoting inside out.
    pub fn read(
        memory: &mut impl Memory,
        layout: &Layout,
        address: u64,
        disclosure: &Disclosure,
    ) -> Result<Self, Fault> {
        retry(memory, ATTEMPTS, |memory| {
            let changes = memory.int(address)?;
            let mut entry = vec![0; layout.offsets.status_size as usize];
            memory.read(address, &mut entry)?;
            let application = memory.c_string(entry.word(layout.offsets.status_application), NAME_LENGTH)?;
            let query = memory.c_string(entry.word(layout.offsets.status_activity), LONGEST_QUERY)?;
            memory.refresh();
            Fault::unless(
                changes % 2 == 0 && memory.int(address)? == changes,
                "a status entry holds still while it is read",
            )?;
            Ok(Self::parse(&entry, layout, &application, &query, disclosure))
        })
    }

    /// A backend's entry, through the backend's own memory. The entries start at `array`.
    pub fn read_own(
        server: &Server,
        backend: &mut impl Memory,
        array: u64,
        disclosure: &Disclosure,
    ) -> Result<Self, Fault> {
        let (variable, first) = server.status_index();
        let index = backend.int(variable)?.wrapping_sub(first);
        Fault::unless(array != 0 && u64::from(index) < MOST_ENTRIES, "a backend has a status entry")?;
        backend.refresh();
        let address = array + u64::from(index) * server.layout.offsets.status_size;
        Self::read(backend, &server.layout, address, disclosure)
    }

    pub fn client(&self) -> Option<Text> {
        let ipv4 = &self.client[offset_of!(libc::sockaddr_in, sin_addr)..];
        let ipv6 = &self.client[offset_of!(libc::sockaddr_in6, sin6_addr)..];
        match u16::from_ne_bytes(*self.client.first_chunk()?).into() {
            libc::AF_UNIX => Some("[local]".into()),
            libc::AF_INET => Some(Ipv4Addr::from(*ipv4.first_chunk::<4>()?).to_string().into()),
            libc::AF_INET6 => Some(Ipv6Addr::from(*ipv6.first_chunk::<16>()?).to_string().into()),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct StatusArray {
    pub address: u64,
    pub entry_size: u64,
    entries: u64,
}

impl StatusArray {
    /// The entries point into the buffer of application names, one after another. That proves
    /// their size and the place of their strings, whatever the major.
    pub fn find(shared: &SharedMemory, offsets: &Offsets) -> Result<Self, Fault> {
        let locate = |name| shared.locate(name).ok_or(Fault::Torn("shared memory lists the status entries"));
        let (array, names) = (locate("Backend Status Array")?, locate("Backend Application Name Buffer")?);
        let entries = (names.end - names.start) / NAME_LENGTH as u64;
        Fault::unless((1..MOST_ENTRIES).contains(&entries), "the number of status entries is plausible")?;
        let entry_size = (array.end - array.start) / entries;
        Fault::unless(ENTRY_SIZES.contains(&entry_size), "the size of a status entry is plausible")?;
        let (mut segment, last) = (shared.open().ok_or(Fault::Gone)?, array.end - entry_size);
        let consistent = segment.word(last + offsets.status_application)? == names.end - NAME_LENGTH as u64
            && locate("Backend Activity Buffer")?.contains(&segment.word(last + offsets.status_activity)?);
        Fault::unless(consistent, "the last status entry points to the last of its strings")?;
        Ok(Self { address: array.start, entry_size, entries })
    }

    /// The address of each entry in use, by the pid that its backend knows itself by.
    pub fn entries_by_pid(&self, segment: &mut impl Memory, offsets: &Offsets) -> FxHashMap<Pid, u64> {
        let mut found = FxHashMap::default();
        let end = self.address + self.entries * self.entry_size;
        let mut run = vec![0; ENTRIES_PER_READ * self.entry_size as usize];
        for start in (self.address..end).step_by(run.len()) {
            run.truncate((end - start) as usize);
            if segment.read(start, &mut run).is_ok() {
                let pids =
                    run.chunks_exact(self.entry_size as usize).map(|entry| entry.int(offsets.status_pid));
                let addresses = (start..).step_by(self.entry_size as usize);
                found.extend(pids.zip(addresses).filter(|(pid, _)| *pid != 0));
            }
        }
        found
    }

    /// When the statement began, for those of the backends at these entries that run one.
    pub fn running(
        &self,
        segment: &mut impl Memory,
        offsets: &Offsets,
        mut entries: Vec<(u64, Pid)>,
    ) -> FxHashMap<Pid, Time> {
        let (mut running, mut bytes) = (FxHashMap::default(), Vec::new());
        entries.sort_unstable();
        let window = |(address, _): &(u64, Pid)| address / (ENTRIES_PER_READ as u64 * self.entry_size);
        for close in entries.chunk_by(|one, next| window(one) == window(next)) {
            let ((first, _), (last, _)) = (close[0], close[close.len() - 1]);
            bytes.resize((last - first + self.entry_size) as usize, 0);
            if offsets.status_state > self.entry_size || segment.read(first, &mut bytes).is_err() {
                continue;
            }
            running.extend(close.iter().filter_map(|(address, pid)| {
                let entry = &bytes[(address - first) as usize..];
                let started = Time::from_postgres(entry.word(offsets.status_query_start) as i64)?;
                (u64::from(entry.int(offsets.status_state)) == offsets.state_running)
                    .then_some((*pid, started))
            }));
        }
        running
    }
}
