/* Page faults and frees: each backend's peak, and a stack for every megabyte that it grows. */
#include "stack.h"
#include "statement.h"

#define CHECK_STEP (128 << 10)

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

static __always_inline void sample_stack(struct member *member, __u64 now)
{
	if (now < member->sampled)
		member->sampled = now;
	__u64 bytes = now - member->sampled;
	/* Stacks leave room for events that matter more. The growth goes to the next sample. */
	if (bytes < MEGABYTE || ring_backlog() > RING_BYTES / 2)
		return;

	struct stack head = { .statement = member->statement.id };
	stamp(&head.header, EVENT_STACK, member, bytes);
	if (send_stack(&events, &head, user_registers(), wakeup(0)))
		member->sampled = now;
}

/* Unlike a fault tracepoint, this sees growth inside system calls, and exists on arm64. */
SEC("tp_btf/rss_stat")
int BPF_PROG(on_rss_change, struct mm_struct *mm, int counter)
{
	struct member *member = find_member(current_tgid());
	if (!member || member->mm != (__u64)mm)
		return 0;
	/* A small vacuum allocates nothing, but it does touch shared buffers. */
	if (counter != RSS_ANON && !member->is_autovacuum)
		return 0;

	__u64 now = current_private(mm, member);
	if (now > member->peak)
		member->peak = now;
	if (now < member->checked + CHECK_STEP && now + CHECK_STEP > member->checked &&
	    !member->is_autovacuum)
		return 0;

	follow_statement();
	member->checked = now;
	if (now > member->statement.peak)
		member->statement.peak = now;
	mark_high_water(member, SLOT_GROWTH);
	sample_stack(member, now);
	return 0;
}
