/* Ties a backend's growth to the statement that it is running. */
#pragma once

#include "capture.h"

#define MEGABYTE (1ULL << 20)

/* Once a statement has grown by this much, user space reads its plan. */
#define WORTH_A_LOOK (4 * MEGABYTE)

#define SECOND (1000 * MILLISECOND)
#define BRIEF (50 * MILLISECOND)

/* Context walks may take this fraction of a backend's time, and save it up for this long. */
#define WALK_SHARE 1000
#define WALK_SAVINGS (20 * SECOND)

/*
 * Returns how much of a budget is left, up to `most`. The budget is kept as a clock that runs behind the
 * real one: time passing earns credit, and spending moves the clock forward.
 */
static __always_inline __s64 credit(__u64 *clock, __u64 now, __s64 most)
{
	if ((__s64)(now - *clock) > most || !*clock)
		*clock = now - most;
	return now - *clock;
}

static __always_inline void end_statement(struct member *member, __u64 ended)
{
	struct statement_end *event = reserve(sizeof(*event));
	if (!event)
		return;
	stamp(&event->header, EVENT_STATEMENT_END, member, member->checked);
	event->statement = member->statement;
	member->previous_growth = member->statement.peak - member->statement.base;
	event->ended = ended;
	read_usage(&event->usage);
	bpf_ringbuf_submit(event, wakeup(0));
}

static __always_inline void count_index_passes(struct member *member, __u64 status)
{
	__u64 passes = user_word(status + cluster.offsets.status_index_passes);
	member->statement.is_vacuum = 1;
	if (passes > member->statement.index_passes)
		member->statement.index_passes = passes;
	/* A vacuum with more than one pass is reported, however little memory it takes. */
	if (passes > 1 && !member->announced)
		member->next_mark = 0;
}

/* Notices that the statement has changed. Its start time tells one from the next. */
__noinline int follow_statement()
{
	struct member *member = find_member(current_tgid());
	if (!member)
		return 0;
	const struct offsets *offsets = &cluster.offsets;
	__u64 status = find_status(member);
	__u32 changes;
	if (READ_USER(changes, status) || changes % 2 || changes == member->status_changes)
		return 0;

	/* Without a state, as on an unknown major, there is no statement or vacuum to follow. */
	if (offsets->status_state > offsets->status_size)
		member->may_be_autovacuum = 0;
	/* An entry can straddle two pages, of which only the first is mapped so far. */
	__u32 state, command;
	if (READ_USER(state, status + offsets->status_state) || READ_USER(command, status + offsets->status_command))
		return 0;
	member->status_changes = changes;

	bool is_ours = user_int(status + offsets->status_pid) == member->inner_pid;
	bool running = is_ours && state == offsets->state_running;
	__u64 id = running ? user_word(status + offsets->status_query_start) : 0;
	if (is_ours)
		member->may_be_autovacuum = user_int(status + offsets->status_kind) == offsets->kind_autovacuum;

	/* A vacuum's last count stays in place after it has ended, until the next command starts. */
	if (member->statement.is_vacuum && !command &&
	    user_word(status + offsets->status_vacuum_phase) == offsets->phase_final_cleanup)
		count_index_passes(member, status);

	if (id != member->statement.id) {
		if (member->announced)
			end_statement(member, running || !is_ours ? id : user_word(status + offsets->status_state_start));
		/* A backend reads a long message while it still counts as idle, so that growth is carried over. */
		__u64 base = member->checked;
		if (!member->statement.id && base >= member->statement.base + WORTH_A_LOOK)
			base = member->statement.base;
		member->statement = (struct statement){
			.id = id,
			.base = base,
			.peak = member->checked,
		};
		member->announced = member->failed = member->dsm = 0;
		/* Every autovacuum run is of interest, whether or not it grows. */
		member->next_mark = member->may_be_autovacuum ? 0 : MEGABYTE;
		read_usage(&member->usage_at_start);
	}
	if (command == offsets->command_vacuum)
		count_index_passes(member, status);
	return 0;
}

/*
 * The walk budget that a capture must leave unspent. Early growth leaves half, growth near the last
 * statement's peak leaves a quarter, and growth far beyond that peak may overdraw it by half.
 * Later statements repay that, so the share holds.
 */
static __always_inline __s64 credit_to_keep(struct member *member, __u64 grown)
{
	if (grown >= 16 * MEGABYTE && grown > 2 * member->previous_growth)
		return -WALK_SAVINGS / 2;
	return grown >= member->previous_growth / 4 * 3 ? WALK_SAVINGS / 4 : WALK_SAVINGS / 2;
}

/* A backend that runs one brief statement after another is spared the looks at those that show nothing new. */
static __always_inline bool is_worth_a_look(struct member *member, __u64 grown, __s64 walk_credit, __u64 now)
{
	bool is_routine = walk_credit < WALK_SAVINGS / 4 * 3 && now < member->announced_at + BRIEF &&
			   grown < member->previous_growth + member->previous_growth / 8;
	return grown >= WORTH_A_LOOK && !is_routine;
}

/* A twelfth of what it has grown so far. After a slow walk it is more, up to as much again after the slowest. */
static __always_inline __u64 growth_until_next_walk(__u64 grown, __u64 cost)
{
	__u64 percent = cost < WALK_BUDGET ? cost * 100 / WALK_BUDGET : 100;
	__u64 step = grown / 100 * percent / 100 * percent;
	return step > grown / 12 ? step : grown / 12;
}

/* Captures the backend as its statement grows. */
static __always_inline void mark_high_water(struct member *member, enum slot slot)
{
	struct statement *statement = &member->statement;
	__u64 grown = statement->peak - statement->base + statement->dsm_peak;
	if (!statement->id || grown < member->next_mark)
		return;

	__u64 now = bpf_ktime_get_ns();
	__s64 walk_credit = credit(&member->walk_clock, now, WALK_SAVINGS);
	bool may_walk = walk_credit > credit_to_keep(member, grown);
	if (member->announced && !may_walk) {
		member->next_mark = grown + MEGABYTE;
		return;
	}
	if (!member->announced)
		member->announced_at = now;
	send_capture(slot, EVENT_GROWTH, is_worth_a_look(member, grown, walk_credit, now), may_walk ? WALK_BUDGET : 0);
	member->announced = 1;
	if (may_walk) {
		__u64 cost = bpf_ktime_get_ns() - now;
		__u64 step = growth_until_next_walk(grown, cost);
		member->walk_clock += cost * WALK_SHARE;
		member->next_mark = grown + (step > MEGABYTE ? step : MEGABYTE);
	}
}
