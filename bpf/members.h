/* The cluster's processes, and the ring buffer that reports on them. */
#pragma once

#include "pids.h"
#include "routes.h"
#include "rss.h"

#define MAX_MEMBERS 16384
#define RING_BYTES (4 << 20)

struct member {
	/* Read at every page fault. */
	__u64 mm;
	__u64 peak;
	__u64 checked; /* private bytes when the statement was last looked up */
	long drift;    /* pages that other CPUs have not yet folded into the shared count */
	__u32 drift_cpu;
	__u32 may_be_autovacuum; /* until its status entry says otherwise */

	__u32 pid;
	__u32 inner_pid;
	__u64 started;
	__u64 inherited;
	__u64 fingerprint; /* of the figures that were last reported */
	__u64 status;      /* the address of its PgBackendStatus */
	__u64 unsampled;   /* growth since the last stack sample */
	__u64 stack_clock; /* this and the next are budgets: see credit() */
	__u64 walk_clock;
	__u64 previous_growth; /* of the last statement that was announced */
	__u32 status_changes;  /* its change count, when it was last read */
	__u32 stacks_sent;
	__u32 looked_last;

	struct statement statement;
	struct usage usage_at_start;
	__u32 announced; /* user space has heard of this statement */
	__u32 failed;    /* and that one of its allocations failed */
	__u64 announced_at;
	__u64 next_mark;
	__u64 creep_base; /* its lowest size since user space last heard of its growth */
	__u64 dsm;

	__u64 map_calls, unmap_calls, mapped, unmapped;
	/* The previous mapping call, whose outcome shows only at the next. */
	__u64 asked, total_vm_before, nondata_vm_before;
	__u8 was_brk;
	__u8 is_retry; /* it followed a call that failed */
	__u8 in_doubt; /* and that failure has been reported */
	__u32 recoveries;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_MEMBERS);
	__type(key, __u32); /* tgid in the initial PID namespace */
	__type(value, struct member);
} members SEC(".maps");

/* In a container: each member's pid in the tracer's namespace, by the one that PostgreSQL knows. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_MEMBERS);
	__type(key, __u32);
	__type(value, __u32);
} pids_by_inner SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, RING_BYTES);
} events SEC(".maps");

const volatile __u8 own_route;

struct cluster cluster;
int postmaster_tgid;
__u64 postmaster_task;
__u32 tracer_level;
__u64 lost_events;
/* The most of a new member's memory that is taken to be shared with the postmaster. */
#define USUALLY_INHERITED (4ULL << 20)

/* The sum of every member's `checked` less its `inherited`; and what the dynamic segments last had. */
__s64 all_private, all_dynamic;
/* The highest of both together since user space last set that back. */
__s64 most_held;

static const struct member blank_member = { .drift_cpu = -1, .may_be_autovacuum = 1 };

static __always_inline struct member *find_member(__u32 tgid)
{
	return bpf_map_lookup_elem(&members, &tgid);
}

static __always_inline __u64 private_bytes(struct mm_struct *mm)
{
	return pages_to_bytes(RSS_EXACT(mm, RSS_ANON)) + pages_to_bytes(RSS_EXACT(mm, RSS_SWAP));
}

/* Has the router pass the events of this process on to this cluster's programs. */
static __always_inline void claim_route(__u32 tgid)
{
	__u8 *route = route_of(tgid);
	if (route && *route != own_route)
		*route = own_route;
}

static __always_inline struct member *adopt(struct task_struct *task)
{
	__u32 tgid = task->tgid;
	bpf_map_update_elem(&members, &tgid, &blank_member, BPF_ANY);
	struct member *member = find_member(tgid);
	if (!member) {
		__sync_fetch_and_add(&lost_events, 1);
		return nullptr;
	}
	struct mm_struct *mm = BPF_CORE_READ(task, mm);
	member->pid = pid_at_level(task, tracer_level);
	member->inner_pid = pid_at_level(task, namespace_level(task));
	if (member->inner_pid != member->pid)
		bpf_map_update_elem(&pids_by_inner, &member->inner_pid, &member->pid, BPF_ANY);
	member->started = task->start_boottime;
	member->peak = member->checked = member->creep_base = member->statement.base = private_bytes(mm);
	member->inherited = member->checked < USUALLY_INHERITED ? member->checked : USUALLY_INHERITED;
	__sync_fetch_and_add(&all_private, member->checked - member->inherited);
	member->mm = (__u64)mm; /* last: the fault hook ignores the member until this is set */
	claim_route(tgid);
	return member;
}

static __always_inline void note_most_held()
{
	if (all_private + all_dynamic > most_held)
		most_held = all_private + all_dynamic;
}

static __always_inline void disown(int tgid, struct member *member)
{
	__sync_fetch_and_add(&all_private, member->inherited - member->checked);
	__u8 *route = route_of(tgid);
	if (route && *route == own_route)
		*route = 0;
	bpf_map_delete_elem(&pids_by_inner, &member->inner_pid);
	bpf_map_delete_elem(&members, &tgid);
}

static __always_inline void read_process(struct process *out, struct task_struct *task,
					 struct member *member)
{
	struct mm_struct *mm = BPF_CORE_READ(task, mm);

	out->pid = member->pid;
	out->inner_pid = member->inner_pid;
	out->started = member->started;
	out->has_memory = mm != nullptr;
	out->oom_score_adj = BPF_CORE_READ(task, signal, oom_score_adj);
	out->anon = pages_to_bytes(RSS_EXACT(mm, RSS_ANON));
	out->file = pages_to_bytes(RSS_EXACT(mm, RSS_FILE));
	out->shmem = pages_to_bytes(RSS_EXACT(mm, RSS_SHMEM));
	out->swap = pages_to_bytes(RSS_EXACT(mm, RSS_SWAP));
	out->hugetlb = 0;
	if (bpf_core_field_exists(mm->hugetlb_usage))
		out->hugetlb = pages_to_bytes(BPF_CORE_READ(mm, hugetlb_usage.counter));
	out->page_tables = BPF_CORE_READ(mm, pgtables_bytes.counter);
	out->virtual_size = pages_to_bytes(BPF_CORE_READ(mm, total_vm));
	if (mm && out->anon + out->swap > member->peak)
		member->peak = out->anon + out->swap;
	out->peak_private = member->peak;
	out->counted = member->checked - member->inherited;
	out->cpu_ns = BPF_CORE_READ(task, se.sum_exec_runtime);
	out->minor_faults = BPF_CORE_READ(task, min_flt);
	out->major_faults = BPF_CORE_READ(task, maj_flt);
	out->tlb_flushes = tlb_flushes(mm);
	out->read_chars = out->read_bytes = out->write_bytes = 0;
	if (bpf_core_field_exists(task->ioac.rchar) && bpf_core_field_exists(task->ioac.read_bytes)) {
		out->read_chars = BPF_CORE_READ(task, ioac.rchar);
		out->read_bytes = BPF_CORE_READ(task, ioac.read_bytes);
		out->write_bytes = BPF_CORE_READ(task, ioac.write_bytes);
	}
	out->map_calls = member->map_calls;
	out->unmap_calls = member->unmap_calls;
	out->mapped = member->mapped;
	out->unmapped = member->unmapped;
	/* A retry that succeeds may be the last call for a long time. */
	out->recoveries = member->recoveries + (mm && member->in_doubt && member->asked &&
						BPF_CORE_READ(mm, total_vm) != member->total_vm_before);
	out->statement = member->statement;
}

static __always_inline void stamp(struct header *header, enum event_kind kind,
				  struct member *member, __u64 detail)
{
	header->kind = kind;
	header->pid = member->pid;
	header->at = bpf_ktime_get_boot_ns();
	header->detail = detail;
}

static __always_inline __u64 ring_backlog()
{
	return bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA);
}

/* Waking the tracer costs the backend an interrupt, so most events wait for the next tick. */
static __always_inline __u64 wakeup(bool urgent)
{
	return urgent || ring_backlog() > RING_BYTES / 8 ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
}

static __always_inline void *reserve(__u64 size)
{
	void *event = bpf_ringbuf_reserve(&events, size, 0);
	if (!event)
		__sync_fetch_and_add(&lost_events, 1);
	return event;
}
