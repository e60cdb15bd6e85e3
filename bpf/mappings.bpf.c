/* brk, mmap, munmap and mremap: their volume, dynamic shared memory, and allocations that fail. */
#include "guard.h"
#include "segments.h"
#include "statement.h"

#define MAP_SHARED 0x1
#define MAP_FIXED 0x10
#define MAP_ANONYMOUS 0x20

/* A context's own blocks have at most 8 MB, so this much is one value or one table. */
#define LARGE_BLOCK (9L << 20)

static __always_inline __u64 nondata_pages(struct mm_struct *mm)
{
	return BPF_CORE_READ(mm, total_vm) - BPF_CORE_READ(mm, data_vm) - BPF_CORE_READ(mm, stack_vm);
}

/*
 * Calls are seen as they start, which spares every process a second hook. One that asked for
 * memory and left the address space as it was has failed. malloc tries another call before it gives
 * up, so the contexts are still whole when that shows. If that call succeeds, the report is taken back.
 */
static __always_inline void settle_allocation(struct member *member, struct mm_struct *mm)
{
	bool has_failed = member->asked && BPF_CORE_READ(mm, total_vm) == member->total_vm_before;
	if (has_failed) {
		member->mapped -= member->asked;
		follow_statement();
		if (!member->failed) {
			/* Once the heap has run into another mapping, every brk fails: too often for a walk. */
			bool is_usual = member->was_brk && member->recoveries;
			send_capture(SLOT_MAPPING, EVENT_FAILED_ALLOC, member->asked, is_usual ? 0 : 10 * WALK_BUDGET);
			member->failed = member->in_doubt = 1;
		}
	} else if (member->asked && member->in_doubt) {
		member->recoveries++;
		member->failed = 0;
	}
	/* glibc's last resort is the mmap after a brk. */
	member->is_retry = has_failed && (member->was_brk || !member->is_retry);
	member->in_doubt &= member->is_retry;
}

static __always_inline void settle_previous_call(struct member *member, struct mm_struct *mm)
{
	settle_allocation(member, mm);
	if (member->nondata_vm_before) {
		__u64 detached = pages_to_bytes(member->nondata_vm_before - nondata_pages(mm));
		member->dsm -= detached < member->dsm ? detached : member->dsm;
		if (detached)
			sum_dynamic_segments();
	}
	member->asked = member->nondata_vm_before = 0;
}

static __always_inline void attach_dsm(struct member *member, __u64 bytes, __u32 fd)
{
	follow_statement();
	note_segment(current_task(), fd, member->statement.id);
	member->dsm += bytes;
	if (member->dsm > member->statement.dsm_peak)
		member->statement.dsm_peak = member->dsm;
	mark_high_water(member, SLOT_MAPPING);
	wake_guard(member, session_limit);
}

/* `old_size` is 0 unless a block is being enlarged. */
static __always_inline void note_large_block(struct member *member, __u64 size, __u64 old_size)
{
	follow_statement();
	__u64 largest = member->statement.large_block;
	if (!old_size && size > largest)
		member->statement.large_block = size;
	else if (old_size >= largest)
		member->statement.large_block = 0;
}

static __always_inline void count_call(struct member *member, long number, void *registers)
{
	struct task_struct *task = current_task();
	struct mm_struct *mm = BPF_CORE_READ(task, mm);
	/* Another thread's call may still be under way, so only the main thread's are settled. */
	bool main_thread = (int)bpf_get_current_pid_tgid() == current_tgid();
	bool allocates = true;
	long change;

	if (main_thread)
		settle_previous_call(member, mm);
	if (number == NR_BRK) {
		__u64 end = SYSCALL_ARG1(registers);
		change = end ? end - BPF_CORE_READ(mm, brk) : 0;
	} else if (number == NR_MREMAP) {
		change = SYSCALL_ARG3(registers) - SYSCALL_ARG2(registers);
	} else if (number == NR_MUNMAP) {
		change = -SYSCALL_ARG2(registers);
		if (member->dsm)
			member->nondata_vm_before = nondata_pages(mm);
		/* Since 15, an exiting backend unmaps its statistics before it gives up its status entry. */
		__u8 is_exiting;
		if (main_thread && !READ_USER(is_exiting, cluster.is_exiting) && is_exiting)
			last_look(member, SLOT_MAPPING);
	} else {
		__u64 flags = SYSCALL_ARG4(registers) & (MAP_SHARED | MAP_FIXED | MAP_ANONYMOUS);
		change = SYSCALL_ARG2(registers);
		allocates = flags == MAP_ANONYMOUS;
		if (flags == MAP_SHARED)
			attach_dsm(member, change, SYSCALL_ARG5(registers));
	}

	if (change < 0) {
		member->unmap_calls++;
		member->unmapped -= change;
	} else if (change > 0) {
		member->map_calls++;
		member->mapped += change;
		if (allocates && main_thread && change >> page_shift) {
			member->asked = change;
			member->was_brk = number == NR_BRK;
			member->total_vm_before = BPF_CORE_READ(mm, total_vm);
			if (change >= LARGE_BLOCK)
				note_large_block(member, change, number == NR_MREMAP ? SYSCALL_ARG2(registers) : 0);
		}
	}
	if (member->may_be_autovacuum)
		follow_statement();
}

/* Each of the four calls takes the lock for writing once. No other system call pays for this. */
SEC("tp_btf/mmap_lock_start_locking")
int BPF_PROG(on_mmap_lock, struct mm_struct *mm, bool write)
{
	struct member *member = find_member(current_tgid());
	if (!member || member->mm != (__u64)mm)
		return 0;
	if (write) {
		void *registers = user_registers();
		long number = SYSCALL_NUMBER(registers);
		if (is_mapping_call(number))
			count_call(member, number, registers);
		return 0;
	}
	struct task_struct *task = current_task();
	if (BPF_CORE_READ(task, flags) & PF_EXITING && BPF_CORE_READ(task, pid) == current_tgid())
		last_look(member, SLOT_MAPPING);
	return 0;
}

static __always_inline void note_syscall(void *registers, long number)
{
	if (!is_watched_call(number))
		return;
	struct member *member = find_member(current_tgid());
	if (!member)
		return;
	if (number == NR_EXIT_GROUP)
		last_look(member, SLOT_MAPPING);
	else
		count_call(member, number, registers);
}

/* The rest are for kernels that lack that tracepoint, or that build a cgroup's path each time it fires. */
#define ON_ENTRY(call, number)                          \
	SEC("fentry/" SYSCALL_PREFIX #call)             \
	int enter_##call(void *context)                 \
	{                                               \
		note_syscall(user_registers(), number); \
		return 0;                               \
	}
ON_ENTRY(brk, NR_BRK)
ON_ENTRY(mmap, NR_MMAP)
ON_ENTRY(munmap, NR_MUNMAP)
ON_ENTRY(mremap, NR_MREMAP)
ON_ENTRY(exit_group, NR_EXIT_GROUP)

/* On the same five functions, where there is no fentry: as on arm64 with Linux 6.1. */
SEC("kprobe")
int on_syscall_entry(void *context)
{
	void *registers = user_registers();
	note_syscall(registers, SYSCALL_NUMBER(registers));
	return 0;
}

/* The last resort, where both are refused. Every system call on the host pays for it. */
SEC("tp_btf/sys_enter")
int BPF_PROG(on_syscall, void *registers, long number)
{
	note_syscall(registers, number);
	return 0;
}
