/* Who has what, at the instant that a process is killed for lack of memory. */
#pragma once

#include "segments.h"
#include "statement.h"

#define MOST_LEVELS 16
/*
 * Kills that follow each other this closely share a census. It must be less than SHORTEST_WAIT in deaths/mod.rs, so
 * that a kill without a census of its own is always a part of the crash before it.
 */
#define BETWEEN_CENSUSES (100 * MILLISECOND)

struct census {
	__u64 began, next_allowed;
	__u64 first_task, next_task;
	__u64 registers_offset;     /* in a task's kernel stack */
	__u64 cgroups[MOST_LEVELS]; /* the postmaster's memory cgroup, and its ancestors */
} census;

static __always_inline struct cgroup_subsys_state *memory_cgroup(struct task_struct *task)
{
	struct cgroup_subsys_state *cgroup = nullptr;
	if (!bpf_core_enum_value_exists(enum cgroup_subsys_id, memory_cgrp_id))
		return nullptr;
	char *controllers = (char *)BPF_CORE_READ(task, cgroups) + bpf_core_field_offset(struct css_set, subsys);
	bpf_probe_read_kernel(&cgroup, sizeof(cgroup),
			      controllers + sizeof(cgroup) * bpf_core_enum_value(enum cgroup_subsys_id, memory_cgrp_id));
	return cgroup;
}

/* Whether this task is in the postmaster's own memory cgroup. */
static __always_inline bool is_beside_postmaster(struct task_struct *task)
{
	struct cgroup_subsys_state *cgroup = memory_cgroup(task);
	return postmaster_tgid && cgroup && cgroup == memory_cgroup((struct task_struct *)postmaster_task);
}

/* Whether an OOM kill of this task takes the postmaster with it. */
static __always_inline bool is_in_oom_group(struct task_struct *task)
{
	struct mem_cgroup *cgroup = (struct mem_cgroup *)memory_cgroup(task);
	return is_beside_postmaster(task) && BPF_CORE_READ(cgroup, oom_group);
}

__noinline int levels_up(__u64 task)
{
	struct cgroup_subsys_state *cgroup = memory_cgroup((struct task_struct *)task);
	for (int step = 0; step < MOST_LEVELS && cgroup; step++) {
		for (int level = 0; level < MOST_LEVELS; level++)
			if (census.cgroups[level] == (__u64)cgroup)
				return level;
		cgroup = BPF_CORE_READ(cgroup, parent);
	}
	return MOST_LEVELS;
}

static __always_inline void count_segment(const struct known_segment *segment, bool is_main)
{
	__u64 bytes = segment_bytes(segment);
	struct segment *event = bytes ? reserve(sizeof(*event)) : nullptr;
	if (!event)
		return;
	event->header = (struct header){ .kind = EVENT_SEGMENT, .detail = bytes };
	event->inode_number = segment->inode_number;
	event->statement = segment->statement;
	event->is_main = is_main;
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
}

/* PostgreSQL allocates all of a segment before it maps it, so that is where a parallel statement runs out. */
static __always_inline void count_unmapped_segment(struct task_struct *task, struct member *member)
{
	void *registers = (char *)BPF_CORE_READ(task, stack) + census.registers_offset;
	if (SYSCALL_NUMBER(registers) != NR_FALLOCATE)
		return;
	struct known_segment segment = open_segment(task, SYSCALL_ARG1(registers), member->statement.id);
	if (is_in_tmpfs(&segment))
		count_segment(&segment, 0);
}

static __always_inline void count_process(struct task_struct *task, struct mm_struct *mm)
{
	struct member *member = find_member(BPF_CORE_READ(task, tgid));
	if (member)
		count_unmapped_segment(task, member);
	struct resident *event = reserve(sizeof(*event));
	if (!event)
		return;
	__builtin_memset(event, 0, sizeof(*event));
	event->header.kind = EVENT_RESIDENT;
	event->header.at = census.began;
	event->levels_up = levels_up((__u64)task);
	BPF_CORE_READ_STR_INTO(&event->name, task, comm);
	if (member) {
		event->is_member = 1;
		read_process(&event->process, task, member);
	} else {
		event->process.pid = pid_at_level(task, tracer_level);
		event->process.anon = private_bytes(mm);
		event->process.page_tables = BPF_CORE_READ(mm, pgtables_bytes.counter);
	}
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
}

/* Moves one process along the kernel's ring of them. Returns whether there are more. */
__noinline int count_next_process()
{
	struct task_struct *task = (struct task_struct *)census.next_task;
	struct mm_struct *mm = BPF_CORE_READ(task, mm);
	if (mm)
		count_process(task, mm);
	__u64 link = (__u64)BPF_CORE_READ(task, tasks.next);
	census.next_task = link - bpf_core_field_offset(struct task_struct, tasks);
	return link && census.next_task != census.first_task;
}

__noinline int count_some_processes()
{
	for (int step = 0; step < 128; step++)
		if (!count_next_process())
			return 0;
	return 1;
}

__noinline int count_dynamic_segment(__u32 slot)
{
	count_segment(&dynamic_segments[slot % SEGMENT_SLOTS], 0);
	return 0;
}

/* `budget` is in nanoseconds. The processes that there is no time for are left out. */
__noinline int take_census(__u64 victim, __u64 budget)
{
	__u64 now = bpf_ktime_get_boot_ns();
	if (now < census.next_allowed)
		return 0;
	census.began = now;
	/* This keeps other CPUs out while it runs. */
	census.next_allowed = now + budget + BETWEEN_CENSUSES;

	struct task_struct *task = (struct task_struct *)victim;
	struct cgroup_subsys_state *cgroup = memory_cgroup((struct task_struct *)postmaster_task);
	for (int level = 0; level < MOST_LEVELS; level++) {
		census.cgroups[level] = (__u64)cgroup;
		cgroup = BPF_CORE_READ(cgroup, parent);
	}
	/* A pointer comes back out of a global as a plain number, which may be computed with. */
	volatile __u64 *offset = &census.registers_offset;
	*offset = (__u64)user_registers();
	struct task_struct *running = current_task();
	*offset -= (__u64)BPF_CORE_READ(running, stack);

	census.first_task = census.next_task = (__u64)BPF_CORE_READ(task, group_leader);
	for (int round = 0; round < 256; round++)
		if (!count_some_processes() || bpf_ktime_get_boot_ns() > now + budget)
			break;
	count_segment(&main_segment, 1);
	for (__u32 slot = 0; slot < SEGMENT_SLOTS && slot < slots_in_use; slot++)
		count_dynamic_segment(slot);
	census.next_allowed = bpf_ktime_get_boot_ns() + BETWEEN_CENSUSES;

	struct header end = { .kind = EVENT_CENSUS, .pid = pid_at_level(task, tracer_level), .at = now };
	if (bpf_ringbuf_output(&events, &end, sizeof(end), BPF_RB_FORCE_WAKEUP))
		__sync_fetch_and_add(&lost_events, 1);
	return 0;
}
