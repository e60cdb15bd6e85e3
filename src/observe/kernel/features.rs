//! What this kernel offers, as its BTF tells: a version number says little where features are backported.

use anyhow::{Context, Result, bail};
use libbpf_rs::btf::{
    Btf, BtfType, ReferencesType,
    types::{Enum, FuncProto, Ptr, Struct, Typedef},
};

#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub task_pt_regs: bool,
    /// `mark_victim` is given a task, not a pid.
    pub victim_is_task: bool,
    /// The `mmap_lock` tracepoints exist, and do not build a cgroup's path each time they fire.
    pub cheap_mmap_lock: bool,
    pub uprobe_multi: bool,
    /// They can be set through `perf_event_open`, and so go when pgmemtrace does.
    pub kprobes: bool,
}

/// The arguments of a tracepoint, after the context that each starts with.
fn tracepoint<'a>(btf: &'a Btf<'a>, name: &str) -> Option<Vec<BtfType<'a>>> {
    let pointer: Typedef = btf.type_by_name(&format!("btf_trace_{name}"))?;
    let prototype =
        FuncProto::try_from(Ptr::try_from(pointer.referenced_type()).ok()?.referenced_type()).ok()?;
    prototype.iter().skip(1).map(|parameter| btf.type_by_id(parameter.ty)).collect()
}

impl Features {
    pub fn detect() -> Result<Self> {
        super::tracer::quieten_libbpf();
        let btf = Btf::from_vmlinux().ok().context(
            "this kernel has no BTF at /sys/kernel/btf/vmlinux: use one built with CONFIG_DEBUG_INFO_BTF, \
             as distributions' are",
        )?;
        let has_enumerator = |name: &str, enumerator: &str| {
            let values = btf.type_by_name::<Enum>(name);
            values.is_some_and(|values| {
                values.iter().any(|value| value.name.is_some_and(|name| name == enumerator))
            })
        };
        if btf.type_by_name::<Struct>("bpf_iter__task").is_none()
            || !has_enumerator("bpf_map_type", "BPF_MAP_TYPE_RINGBUF")
        {
            bail!("this kernel has no BPF task iterator or ring buffer: use Linux 5.10 or later");
        }
        let victim = tracepoint(&btf, "mark_victim").unwrap_or_default();
        Ok(Self {
            task_pt_regs: has_enumerator("bpf_func_id", "BPF_FUNC_task_pt_regs"),
            victim_is_task: victim.first().is_some_and(|argument| Ptr::try_from(*argument).is_ok()),
            cheap_mmap_lock: tracepoint(&btf, "mmap_lock_start_locking")
                .is_some_and(|arguments| arguments.len() == 2),
            kprobes: std::path::Path::new("/sys/bus/event_source/devices/kprobe/type").exists(),
            uprobe_multi: has_enumerator("bpf_attach_type", "BPF_TRACE_UPROBE_MULTI"),
        })
    }
}
