/*
 * The hooks that the whole host runs into all the time. They are attached once, however many clusters are followed,
 * and pass each event on to the one cluster whose process it is.
 */
#include "routes.h"
#include "rss.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Each cluster's program for one hook, by its route. */
struct handlers {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 256);
	__type(key, __u32);
	__type(value, __u32);
} rss_handlers SEC(".maps"), mmap_lock_handlers SEC(".maps"), syscall_handlers SEC(".maps");

static __always_inline int pass_on(void *context, struct handlers *handlers)
{
	__u8 *route = route_of(current_tgid());
	if (route && *route)
		bpf_tail_call(context, handlers, *route);
	return 0;
}

/* Up to here a CPU folds its share into the shared count at least every 256 kB. */
#define SMALL_BATCH_CPUS 32

/* For each CPU, on a cache line of its own: the address space that it looked at last, and its shared counts then. */
struct last_seen {
	__u64 mm, counts, padding[6];
} last_seen[SMALL_BATCH_CPUS] __attribute__((aligned(64)));

/* Most faults on the host leave the shared counts as they were, and need no lookup at all. */
static __always_inline bool counts_have_moved(struct mm_struct *mm)
{
	if (!rss_is_percpu() || possible_cpus > SMALL_BATCH_CPUS)
		return 1;
	__u64 counts = RSS_ROUGH(mm, RSS_ANON) + ((__u64)RSS_ROUGH(mm, RSS_SHMEM) << 32);
	struct last_seen *last = &last_seen[bpf_get_smp_processor_id() % SMALL_BATCH_CPUS];
	if (last->counts == counts && last->mm == (__u64)mm)
		return 0;
	last->counts = counts;
	last->mm = (__u64)mm;
	return 1;
}

SEC("tp_btf/rss_stat")
int BPF_PROG(route_rss_change, struct mm_struct *mm)
{
	return counts_have_moved(mm) ? pass_on(ctx, &rss_handlers) : 0;
}

SEC("tp_btf/mmap_lock_start_locking")
int route_mmap_lock(void *context)
{
	return pass_on(context, &mmap_lock_handlers);
}

SEC("tp_btf/sys_enter")
int BPF_PROG(route_syscall, void *registers, long number)
{
	return is_watched_call(number) ? pass_on(ctx, &syscall_handlers) : 0;
}
