/* Page faults and frees: each backend's peak, and a stack for every megabyte that it grows. */
#include "guard.h"
#include "stack.h"
#include "statement.h"

#define CHECK_STEP (128 << 10)
#define LEAST_CREEP (8 * MEGABYTE)

/* A backend gets a stack for every megabyte this many times in a row, and then once in each period. */
#define STACK_BURST 256
#define STACK_PERIOD (100 * MILLISECOND)

/* Up to here the shared counts alone are right to within half a megabyte. */
#define FEW_CPUS 4

/*
 * The current task's private bytes, without visiting every CPU at every fault: while it stays on
 * one CPU, only that CPU's share and the shared count can move.
 */
static __always_inline __u64 current_private(struct mm_struct *mm, struct member *member)
{
	long pages = RSS_ROUGH(mm, RSS_ANON) + RSS_ROUGH(mm, RSS_SWAP);
	if (!rss_is_percpu() || possible_cpus <= FEW_CPUS)
		return pages_to_bytes(pages);

	__u32 cpu = bpf_get_smp_processor_id();
	pages += cpu_share(RSS_COUNTERS(mm, RSS_ANON), cpu) + cpu_share(RSS_COUNTERS(mm, RSS_SWAP), cpu);
	if (member->drift_cpu != cpu) {
		member->drift = (private_bytes(mm) >> page_shift) - pages;
		member->drift_cpu = cpu;
	}
	return pages_to_bytes(pages + member->drift);
}

static __always_inline void sample_stack(struct member *member)
{
	if (member->unsampled < MEGABYTE)
		return;
	/*
	 * Without credit, samples are further apart. The distance varies, so that a repeated statement is
	 * sampled at different points.
	 */
	bool has_credit = credit(&member->stack_clock, bpf_ktime_get_ns(), STACK_BURST * STACK_PERIOD) > 0;
	if (!has_credit && member->unsampled < (16 + member->stacks_sent % 32) * MEGABYTE)
		return;
	/* Stacks leave room for events that matter more. The growth goes to the next sample. */
	if (ring_backlog() > RING_BYTES / 2)
		return;

	struct stack head = { .statement = member->statement.id };
	stamp(&head.header, EVENT_STACK, member, member->unsampled);
	if (!send_stack(&events, &head, user_registers(), wakeup(0)))
		return;
	member->unsampled = 0;
	member->stacks_sent++;
	if (has_credit)
		member->stack_clock += STACK_PERIOD;
}

/* Asks for an inspection whenever statements too small to be captured have added a sixth to the backend. */
static __always_inline void mark_creep(struct member *member, __u64 now)
{
	if (member->announced || now < member->creep_base)
		member->creep_base = now;
	if (now < member->creep_base + LEAST_CREEP || now < member->creep_base + member->creep_base / 6)
		return;
	member->creep_base = now;
	struct header *event = reserve(sizeof(*event));
	if (!event)
		return;
	stamp(event, EVENT_CREEP, member, now);
	bpf_ringbuf_submit(event, wakeup(1));
}

/* Unlike a fault tracepoint, this sees growth inside system calls, and exists on arm64. The router calls it. */
SEC("tp_btf/rss_stat")
int BPF_PROG(on_rss_change, struct mm_struct *mm, int counter)
{
	struct member *member = find_member(current_tgid());
	if (!member || member->mm != (__u64)mm)
		return 0;
	/* A small vacuum allocates nothing, but it does touch shared buffers. */
	if (counter != RSS_ANON && !member->may_be_autovacuum)
		return 0;

	__u64 now = current_private(mm, member);
	if (now > member->peak)
		member->peak = now;
	if (now < member->checked + CHECK_STEP && now + CHECK_STEP > member->checked &&
	    !member->may_be_autovacuum)
		return 0;

	follow_statement();
	if (now > member->checked)
		member->unsampled += now - member->checked;
	__sync_fetch_and_add(&all_private, now - member->checked);
	note_most_held();
	wake_guard(member, session_step && now / session_step > member->checked / session_step);
	member->checked = now;
	if (!member->statement.id && now < member->statement.base)
		member->statement.base = now;
	if (now > member->statement.peak)
		member->statement.peak = now;
	mark_high_water(member, SLOT_GROWTH);
	mark_creep(member, now);
	sample_stack(member);
	return 0;
}
