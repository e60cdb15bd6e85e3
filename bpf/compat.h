/* Every difference between kernels and architectures, behind one accessor each. */
#pragma once

#include <linux/bpf.h>

#include "vmlinux.h"

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "events.h"

#define MAX_CPUS 4096
#define PF_EXITING 0x4
#define SEND_SIG_PRIV 1

enum { RSS_FILE, RSS_ANON, RSS_SWAP, RSS_SHMEM };

/* Found once by user space, so that the verifier drops the code that does not apply. */
const volatile __u32 page_shift = 12;
const volatile __u32 possible_cpus = 1;
const volatile bool has_task_pt_regs = true;
const volatile bool victim_is_task = true;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct pt_regs___x86 {
	unsigned long bp, ip, sp, ax, di, si, dx, cx, r8, r10, orig_ax;
};
struct pt_regs___aarch64 {
	__u64 regs[31], sp, pc, orig_x0;
	__s32 syscallno;
};
struct mm_rss_stat___atomic {
	atomic_long_t count[4];
};
struct mm_struct___atomic {
	struct mm_rss_stat___atomic rss_stat;
};
struct percpu_counter___rss {
	__s64 count;
	__s32 *counters;
};
struct mm_struct___percpu {
	struct percpu_counter___rss rss_stat[4];
};
struct mm_struct___x86 {
	struct {
		atomic64_t tlb_gen;
	} context;
};
#pragma clang attribute pop

/* Registers. Only a uprobe's own may be loaded directly, as PROBED_REGISTER does. */

#if defined(__TARGET_ARCH_x86)
#define REGISTER(regs, x86, arm64) BPF_CORE_READ((struct pt_regs___x86 *)(regs), x86)
#define PROBED_REGISTER(regs, x86, arm64) (((struct pt_regs___x86 *)(regs))->x86)
#define PT_REGS_SIZE bpf_core_type_size(struct pt_regs___x86)
#define RETURN_ADDRESS(regs, on_stack) (on_stack)
#define RETURN_POPS 8
#define SYSCALL_PREFIX "__x64_sys_"
enum { NR_MMAP = 9, NR_MUNMAP = 11, NR_BRK = 12, NR_MREMAP = 25, NR_EXIT_GROUP = 231, NR_FALLOCATE = 285 };
#elif defined(__TARGET_ARCH_arm64)
#define REGISTER(from, x86, arm64) BPF_CORE_READ((struct pt_regs___aarch64 *)(from), arm64)
#define PROBED_REGISTER(from, x86, arm64) (((struct pt_regs___aarch64 *)(from))->arm64)
#define PT_REGS_SIZE bpf_core_type_size(struct pt_regs___aarch64)
#define RETURN_ADDRESS(from, on_stack) PROBED_REGISTER(from, ip, regs[30])
#define RETURN_POPS 0
#define SYSCALL_PREFIX "__arm64_sys_"
enum { NR_MMAP = 222, NR_MUNMAP = 215, NR_BRK = 214, NR_MREMAP = 216, NR_EXIT_GROUP = 94, NR_FALLOCATE = 47 };
#else
#error "pgmemtrace supports x86-64 and arm64"
#endif

#define SYSCALL_NUMBER(r) REGISTER(r, orig_ax, syscallno)
#define SYSCALL_ARG1(r) REGISTER(r, di, orig_x0)
#define SYSCALL_ARG2(r) REGISTER(r, si, regs[1])
#define SYSCALL_ARG3(r) REGISTER(r, dx, regs[2])
#define SYSCALL_ARG4(r) REGISTER(r, r10, regs[3])
#define SYSCALL_ARG5(r) REGISTER(r, r8, regs[4])

static __always_inline bool is_mapping_call(long number)
{
	return number == NR_BRK || number == NR_MMAP || number == NR_MUNMAP || number == NR_MREMAP;
}

/* The call that ends a process is the last chance to look at its mappings. */
static __always_inline bool is_watched_call(long number)
{
	return is_mapping_call(number) || number == NR_EXIT_GROUP;
}

static __always_inline struct task_struct *current_task()
{
	return (struct task_struct *)bpf_get_current_task();
}

static __always_inline int current_tgid()
{
	return bpf_get_current_pid_tgid() >> 32;
}

/* The registers that the current task entered the kernel with. */
static __always_inline void *user_registers()
{
	if (has_task_pt_regs)
		return (void *)bpf_task_pt_regs(bpf_get_current_task_btf());
	/* They end the kernel stack, which is 16 kB, or one page where pages are larger. */
	__u64 size = page_shift > 14 ? 1 << page_shift : 16384;
	struct task_struct *task = current_task();
	return (char *)BPF_CORE_READ(task, stack) + size - PT_REGS_SIZE;
}

static __always_inline void read_registers(struct registers *out, void *from)
{
	out->pc = REGISTER(from, ip, pc);
	out->sp = REGISTER(from, sp, sp);
	out->fp = REGISTER(from, bp, regs[29]);
	out->lr = REGISTER(from, ip, regs[30]);
}

/* How often the address space's TLB entries were flushed. Only x86 counts it. */
static __always_inline __u64 tlb_flushes(struct mm_struct *mm)
{
#if defined(__TARGET_ARCH_x86)
	return BPF_CORE_READ((struct mm_struct___x86 *)mm, context.tlb_gen.counter);
#else
	(void)mm;
	return 0;
#endif
}

/* The process that `mark_victim` names, in the initial PID namespace. */
static __always_inline __u32 victim_tgid(__u64 argument)
{
	return victim_is_task ? BPF_CORE_READ((struct task_struct *)argument, tgid) : argument;
}
