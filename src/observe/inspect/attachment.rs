//! All that is known of one run of a postmaster, and holds for each of its backends.

use std::sync::{Arc, atomic::Ordering};

use anyhow::{Context, Result};

use super::inspection::Inspector;
use crate::{
    domain::{
        records::{Cluster, ContextTotal, Pid},
        sql::Disclosure,
        text::Text,
        units::{KB, MB},
    },
    observe::{
        heap::Allocator,
        kernel::bpf,
        postgres::{
            Layout, Names, Offsets, SETTINGS, Segment, Server, SharedMemory, Status, StatusArray,
            contexts::Constants, read_title,
        },
        process::{Fault, Maps, Memory, Remote, read_proc},
        target::Postmaster,
    },
};

/// The size of the allocation that holds TopMemoryContext and its first block.
const ROOT_CONTEXT_SIZE: u64 = 8 * KB;

pub struct Attachment {
    pub postmaster: Postmaster,
    pub inspector: Arc<Inspector>,
    pub shared: Option<SharedMemory>,
    statuses: Option<StatusArray>,
    name: Option<Text>,
    /// The address of the name that every hash table's context has.
    dynahash: u64,
    /// Set if the postmaster's own contexts failed their checks, so that no backend's can be expected to pass.
    walk_fault: Option<Fault>,
}

fn find_shared(
    postmaster: Pid,
    maps: &Maps,
    offsets: &Offsets,
) -> (Option<SharedMemory>, Option<StatusArray>) {
    let Some(shared) = SharedMemory::find(postmaster, maps) else {
        log::debug!("postmaster {postmaster}: no shared mapping starts with PostgreSQL's magic number");
        return (None, None);
    };
    let statuses = StatusArray::find(&shared, offsets);
    match &statuses {
        Ok(array) => {
            log::debug!("postmaster {postmaster}: found its status entries, of {} bytes", array.entry_size)
        }
        Err(fault) => log::debug!("postmaster {postmaster}: no status entries: {fault}"),
    }
    (Some(shared), statuses.ok())
}

impl Attachment {
    pub fn new(postmaster: Postmaster, disclosure: Disclosure) -> Result<Self> {
        let pid = postmaster.pid;
        log::debug!("postmaster {pid}: attaching; its data directory is {}", postmaster.data_directory);
        let open = || -> Result<_> { Ok((postmaster.verify()?, Maps::read(pid)?)) };
        let ((mut server, mut memory), maps) =
            open().with_context(|| format!("cannot read the postmaster, {pid}"))?;
        log::debug!(
            "postmaster {pid}: {} is version {}, and is read with the layout of {}",
            server.file_name,
            server.version.as_deref().unwrap_or("unknown"),
            server.layout.major
        );

        server.calibrate(pid, &mut memory);
        let (shared, statuses) = find_shared(pid, &maps, &server.layout.offsets);
        if let Some(array) = statuses.filter(|array| array.entry_size != server.layout.offsets.status_size) {
            log::debug!("postmaster {pid}: failed check: a status entry has that layout's size");
            server.layout.keep_only_checked();
            server.layout.offsets.status_size = array.entry_size;
        }
        let name = server.cluster_name(&mut memory);
        let root = server.pointer(&mut memory, "TopMemoryContext").unwrap_or(0);
        let known = root..root.saturating_add(ROOT_CONTEXT_SIZE);
        let allocator = Allocator::find(pid, &mut memory, &maps, &server.image, &known);
        let status_array = statuses.map_or(0, |array| array.address).into();
        let inspector = Arc::new(Inspector { server, allocator, disclosure, status_array });
        let trial = inspector.inspect(pid, 0);
        let walk_fault = match (trial.contexts, trial.ledger) {
            (None, Err(fault @ Fault::Torn(_))) => Some(fault),
            _ => None,
        };
        Ok(Self {
            postmaster,
            inspector,
            shared,
            statuses,
            name,
            dynahash: trial.dynahash.unwrap_or(0),
            walk_fault,
        })
    }

    pub fn server(&self) -> &Server {
        &self.inspector.server
    }

    pub fn layout(&self) -> &Layout {
        &self.server().layout
    }

    pub fn open_statuses(&self) -> Option<(StatusArray, Segment)> {
        self.statuses.zip(self.shared.as_ref()?.open())
    }

    /// Finds the status entries if those that it knew are gone: after a crash, the postmaster makes them anew.
    pub fn renew_statuses(&mut self) {
        if self.open_statuses().is_some() {
            return;
        }
        let pid = self.postmaster.pid;
        let Ok(maps) = Maps::read(pid) else { return };
        (self.shared, self.statuses) = find_shared(pid, &maps, &self.layout().offsets);
        let Some(array) = self.statuses else { return };
        // A postmaster that was still starting had no entries yet to check the layout against.
        if array.entry_size != self.layout().offsets.status_size {
            self.statuses = None;
            let Ok(checked) = Self::new(self.postmaster.clone(), self.inspector.disclosure.clone()) else {
                return;
            };
            *self = checked;
        }
        self.inspector.status_array.store(self.status_address(), Ordering::Relaxed);
    }

    /// The address of the status entries. What `for_hooks` returns changes only when this does.
    pub fn status_address(&self) -> u64 {
        self.statuses.map_or(0, |array| array.address)
    }

    pub fn names(&self, pid: Pid) -> Names {
        let title = || read_title(&read_proc(pid, "cmdline", MB).ok()?, self.name.as_ref());
        Remote::open(pid).map(|mut memory| Names::read(self.server(), &mut memory, title)).unwrap_or_default()
    }

    pub fn status_in(&self, capture: &bpf::capture) -> Option<Status> {
        (capture.has_status != 0).then(|| {
            let disclosure = &self.inspector.disclosure;
            Status::parse(&capture.status, self.layout(), &capture.application, &capture.activity, disclosure)
        })
    }

    pub fn contexts_in(&self, capture: &bpf::capture) -> Vec<ContextTotal> {
        let walked =
            capture.contexts.iter().take(capture.context_count as usize).filter(|total| total.count > 0);
        let mut memory = None;
        ContextTotal::by_name(walked.map(|total| {
            // BPF can read a name only if its page is mapped, and a library's seldom is.
            let in_library = || {
                let memory = memory.get_or_insert_with(|| Remote::open(capture.header.pid)).as_mut().ok()?;
                Some(Text::from_c(&memory.constant(total.name)?))
            };
            let name = self.server().constant(total.name).map(Text::from_c);
            let name = name.or_else(|| Text::from_c(&total.text).non_empty()).or_else(in_library);
            ContextTotal {
                name: name.unwrap_or_else(|| "(other names)".into()),
                count: total.count.into(),
                total_bytes: total.bytes,
                free_bytes: None,
            }
        }))
    }

    pub fn for_hooks(&self) -> bpf::cluster {
        let (server, layout) = (self.server(), self.layout());
        let (status_index, first_status_index) = server.status_index();
        bpf::cluster {
            top_context: if self.walk_fault.is_none() { server.address("TopMemoryContext") } else { 0 },
            dynahash_name: self.dynahash,
            status_array: self.status_address(),
            status_index,
            first_status_index: first_status_index.into(),
            start_timestamp: server.address("MyStartTimestamp"),
            is_exiting: server.address("proc_exit_inprogress"),
            // BPF cannot check these names against the process's title.
            port: if layout.is_trusted() { server.address("MyProcPort") } else { 0 },
            role: server.address("role_string"),
            proc: server.address("MyProc"),
            buffer_usage: server.address("pgBufferUsage"),
            wal_usage: server.address("pgWalUsage"),
            settings: SETTINGS.map(|variable| server.address(variable)),
            offsets: layout.offsets,
        }
    }

    fn missing(&self, memory: Option<&mut Remote>) -> Vec<Text> {
        let (server, allocator) = (self.server(), &self.inspector.allocator);
        let untracked =
            memory.is_some_and(|memory| memory.bytes(server.address("pgstat_track_activities")) == Ok([0]));
        let gaps = [
            (!server.layout.is_trusted()).then(|| {
                format!(
                    "States, query ids, parallel leaders, plans and statement peaks are missing: this is not a \
                     stock PostgreSQL {}",
                    Layout::supported()
                )
            }),
            (self.shared.is_some() && self.statuses.is_none()).then(|| {
                "Applications and statements are missing: the status array failed its checks".to_owned()
            }),
            self.walk_fault.map(|fault| format!("Memory contexts and ledgers are missing: {fault}")),
            untracked.then(|| "Statements are missing: track_activities is off".to_owned()),
            allocator.books.is_none().then(|| {
                format!(
                    "Retained memory is an estimate, by difference: the books of {} cannot be read",
                    allocator.name
                )
            }),
        ];
        gaps.into_iter().flatten().map(Text::from).collect()
    }

    /// Returns `base`, updated with what the postmaster says now.
    pub fn describe(&self, base: Cluster) -> Cluster {
        let mut memory = Remote::open(self.postmaster.pid).ok();
        Cluster {
            pid: Some(self.postmaster.pid),
            up: true,
            version: self.server().version.clone(),
            data_directory: Some(self.postmaster.data_directory.clone()),
            port: self.postmaster.port,
            name: self.name.clone(),
            container: self.postmaster.container.clone(),
            pod: self.postmaster.pod.clone(),
            allocator: Some(self.inspector.allocator.name.into()),
            configuration: memory
                .as_mut()
                .and_then(|memory| self.server().configuration(memory))
                .or(base.configuration),
            missing: [base.missing.clone(), self.missing(memory.as_mut())].concat(),
            ..base
        }
    }
}
