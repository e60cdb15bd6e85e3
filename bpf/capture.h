/* Reads PostgreSQL's own structures from inside the current backend, while they cannot change. */
#pragma once

#include "members.h"
#include "postgres.h"

#define MILLISECOND 1000000LL
#define WALK_BUDGET MILLISECOND
#define INDEX_SIZE 256

struct scratch {
	__u64 node;   /* the next context to read */
	__u64 parent; /* what its parent must be, or 0 on the way back up */
	__u64 is_in_use;
	struct context_header context;
	__u8 index[INDEX_SIZE]; /* by hash of the name: 1 + its place in capture.contexts */
	struct capture capture;
};

/* One slot for each program: another may run on the same CPU before it has finished. */
enum slot { SLOT_GROWTH, SLOT_MAPPING, SLOT_SIGNAL, SLOT_EXIT, SLOT_COUNT };

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, SLOT_COUNT);
	__type(key, __u32);
	__type(value, struct scratch);
} scratches SEC(".maps");

/* The address of the backend's status entry. It is cached, because PostgreSQL clears its index before exit. */
static __always_inline __u64 find_status(struct member *member)
{
	__s32 index;
	if (!member->status && cluster.status_array && !READ_USER(index, cluster.status_index) &&
	    index >= cluster.first_status_index)
		member->status = cluster.status_array +
				 (__u64)(index - cluster.first_status_index) * cluster.offsets.status_size;
	return member->status;
}

static __always_inline void read_usage(struct usage *usage)
{
	const struct offsets *offsets = &cluster.offsets;
	usage->blocks_read = user_word(cluster.buffer_usage + offsets->usage_blocks_read);
	usage->blocks_dirtied = user_word(cluster.buffer_usage + offsets->usage_blocks_dirtied);
	usage->temp_bytes =
		user_word(cluster.buffer_usage + offsets->usage_temp_blocks_written) * offsets->block_size;
	usage->wal_images = user_word(cluster.wal_usage + offsets->usage_wal_images);
	usage->wal_bytes = user_word(cluster.wal_usage + offsets->usage_wal_bytes);
}

/* Adds the context that was just read to the total for its name. */
static __always_inline void count_context(struct scratch *scratch)
{
	struct capture *capture = &scratch->capture;
	__u64 name = context_field(&scratch->context, cluster.offsets.context_name);
	__u64 ident = context_field(&scratch->context, cluster.offsets.context_ident);
	/* Like PostgreSQL, call a hash table by its own name. */
	if (name == cluster.dynahash_name && ident)
		name = ident;
	__u32 hash = name * 0x9e3779b97f4a7c15ULL >> 56;
	struct context_total *total = &capture->contexts[0]; /* takes what finds no room */

	for (__u32 probe = 0; probe < 8; probe++) {
		__u8 *entry = &scratch->index[(hash + probe) % INDEX_SIZE];
		__u64 place = *entry ? *entry : capture->context_count;
		barrier_var(place);
		if (place >= CONTEXT_NAMES)
			break;
		struct context_total *candidate = &capture->contexts[place];
		if (!*entry) {
			*entry = capture->context_count++;
			candidate->name = name;
			candidate->bytes = candidate->count = 0;
			READ_USER_TEXT(candidate->text, name);
		} else if (candidate->name != name) {
			continue;
		}
		total = candidate;
		break;
	}
	total->bytes += context_field(&scratch->context, cluster.offsets.context_allocated);
	total->count++;
}

/* Moves one context along the tree, depth first. Returns whether the walk goes on. */
__noinline int walk_step(__u32 slot)
{
	struct scratch *scratch = bpf_map_lookup_elem(&scratches, &slot);
	if (!scratch || read_context(&scratch->context, scratch->node, cluster.offsets.context_ident))
		return 0;
	__u64 parent = context_field(&scratch->context, cluster.offsets.context_parent);
	__u64 first_child = context_field(&scratch->context, cluster.offsets.context_first_child);
	__u64 next = context_field(&scratch->context, cluster.offsets.context_next);

	if (scratch->parent) {
		if (parent && parent != scratch->parent)
			return 0;
		count_context(scratch);
		if (first_child) {
			scratch->parent = scratch->node;
			scratch->node = first_child;
			return 1;
		}
	}
	if (!parent) {
		scratch->capture.walk = WALK_COMPLETE;
		return 0;
	}
	scratch->node = next ? next : parent;
	scratch->parent = next ? parent : 0;
	return 1;
}

/* Two nested loops stand in for bpf_loop, which Linux 5.10 lacks. */
__noinline int walk_steps(__u32 slot)
{
	for (int step = 0; step < 256; step++)
		if (!walk_step(slot))
			return 0;
	return 1;
}

__noinline int walk_contexts(__u32 slot, __u64 budget)
{
	struct scratch *scratch = bpf_map_lookup_elem(&scratches, &slot);
	if (!scratch)
		return 0;
	__builtin_memset(scratch->index, 0, sizeof(scratch->index));
	__builtin_memset(&scratch->capture.contexts[0], 0, sizeof(struct context_total));
	scratch->capture.context_count = 1;
	scratch->capture.walk = WALK_CUT_SHORT;
	scratch->node = scratch->parent = user_word(cluster.top_context);

	__u64 deadline = bpf_ktime_get_ns() + budget;
	for (int round = 0; round < 512; round++)
		if (!walk_steps(slot) || bpf_ktime_get_ns() > deadline)
			break;
	return 0;
}

static __always_inline void read_session(struct capture *capture, struct member *member)
{
	const struct offsets *offsets = &cluster.offsets;
	__u64 status = find_status(member);

	read_at_most(capture->status, sizeof(capture->status), offsets->status_size, status);
	READ_USER_TEXT(capture->application, user_word(status + offsets->status_application));
	READ_USER_TEXT(capture->activity, user_word(status + offsets->status_activity));
	__u64 process_start = user_word(status + offsets->status_process_start);
	/*
	 * An exiting backend has given its entry up, and the next may be writing to it. The text is
	 * whole and ours only if the entry is still unchanged after the copy.
	 */
	__u32 change_count;
	capture->has_status = !READ_USER(change_count, status) && change_count % 2 == 0 &&
			      change_count == *(__u32 *)capture->status &&
			      process_start == user_word(cluster.start_timestamp);

	__u64 port = user_word(cluster.port);
	READ_USER_TEXT(capture->database, user_word(port + offsets->port_database));
	READ_USER_TEXT(capture->user, user_word(port + offsets->port_user));
	READ_USER_TEXT(capture->role, user_word(cluster.role));
	capture->leader = user_int(user_word(user_word(cluster.proc) + offsets->proc_leader) + offsets->proc_pid);
	if (member->inner_pid != member->pid) {
		__u32 *leader = bpf_map_lookup_elem(&pids_by_inner, &capture->leader);
		capture->leader = leader ? *leader : 0;
	}
	for (int setting = 0; setting < SETTING_COUNT; setting++)
		READ_USER(capture->settings[setting], cluster.settings[setting]);
	capture->usage_at_start = member->usage_at_start;
	read_usage(&capture->usage);
}

/* Sends the current backend's state, with its contexts if `budget` allows any time for them. */
__noinline int send_capture(__u32 slot, __u32 kind, __u64 detail, __u64 budget)
{
	struct member *member = find_member(current_tgid());
	struct scratch *scratch = bpf_map_lookup_elem(&scratches, &slot);
	if (!member || !scratch)
		return 0;
	/* An fentry program can be preempted by another backend, which must not mix its figures in. */
	if (scratch->is_in_use) {
		__sync_fetch_and_add(&lost_events, 1);
		return 0;
	}
	scratch->is_in_use = 1;
	struct capture *capture = &scratch->capture;

	stamp(&capture->header, kind, member, detail);
	read_process(&capture->process, current_task(), member);
	read_session(capture, member);
	capture->walk = WALK_SKIPPED;
	capture->context_count = 0;
	if (budget && cluster.top_context)
		walk_contexts(slot, budget);

	__u64 count = capture->context_count;
	barrier_var(count);
	if (count > CONTEXT_NAMES)
		count = CONTEXT_NAMES;
	/* User space has to hurry to finish a walk that was cut short, or to read a growing statement's plan. */
	bool urgent = kind != EVENT_LAST_LOOK;
	if (kind == EVENT_GROWTH)
		urgent = capture->walk == WALK_CUT_SHORT || (budget && detail);
	__u64 size = __builtin_offsetof(struct capture, contexts) + count * sizeof(struct context_total);
	if (bpf_ringbuf_output(&events, capture, size, wakeup(urgent)))
		__sync_fetch_and_add(&lost_events, 1);
	scratch->is_in_use = 0;
	return 0;
}

/* Sends a last capture while the backend still has its memory, so that even a brief one gets its names. */
static __always_inline void last_look(struct member *member, enum slot slot)
{
	if (member->looked_last)
		return;
	member->looked_last = 1;
	send_capture(slot, EVENT_LAST_LOOK, 0, 0);
}
