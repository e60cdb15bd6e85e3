/* Uprobes on the allocators. They are loaded only for a trace, and count every call in the kernel. */
#include "pids.h"
#include "postgres.h"
#include "stack.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define NO_REGISTER 0xffff
#define SIZE_CLASSES 48
#define MOST_PATH_WORDS 64
/* A call from no further down the stack than this is the allocator calling itself. */
#define OWN_FRAMES 512

enum action { ACTION_COUNT, ACTION_ALLOCATE, ACTION_ALLOCATE_INTO, ACTION_RELEASE };

/* Where to find the memory context that a call is for. */
enum owner { OWNER_NONE, OWNER_CURRENT, OWNER_ARGUMENT, OWNER_OF_CHUNK };

/* One probed instruction. Arguments are given as offsets into the saved registers. */
struct site {
	__u64 calls;
	__u32 cost_ns;
	__u16 action, owner;
	__u16 size, count, pointer;
	__u16 return_offset; /* of the return address, from the stack pointer */
	__u16 returns;       /* it has a return probe too */
	__u16 by_caller;     /* the caller tells which function this call was made through */
};

/* Calls that agree in their site, their depth and their innermost return addresses. */
struct call_path {
	__u64 site, caller, calls, bytes;
	__u64 stack_sent;
};

struct context_calls {
	__u64 calls, bytes;
	__u8 text[48];
};

struct block_key {
	__u64 address, pid;
};

struct live_block {
	__u64 bytes, path, at;
};

struct thread {
	__u64 pid; /* of its process, in the tracer's PID namespace */
	__u64 cost_ns;
	/* The allocation that is under way. */
	__u64 sp, bytes, path, old, into;
	/* The one before, which has by now been given to its context. */
	__u64 last, last_bytes;
};

#define HASH(name, entries, key_type, value_type) \
	struct {                                  \
		__uint(type, BPF_MAP_TYPE_HASH);  \
		__uint(max_entries, entries);     \
		__type(key, key_type);            \
		__type(value, value_type);        \
	} name SEC(".maps")

HASH(sites, 64, __u64, struct site);
HASH(paths, 32768, __u64, struct call_path);
HASH(contexts, 1024, __u64, struct context_calls);
HASH(blocks, 131072, struct block_key, struct live_block);
HASH(threads, 1024, __u32, struct thread);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4 << 20);
} stacks SEC(".maps");

const volatile __u64 code_start, code_end; /* of the server's binary */
/* The methods that resize a chunk. They call the others, which is no call of the program's. */
const volatile __u64 resizer_start[2], resizer_size[2];
const volatile __u64 current_context;
const volatile __u32 alloc_set_tag, major;
const volatile __u32 path_words = MOST_PATH_WORDS;
const volatile __u32 levels_below_tracer; /* how deep the cluster's PID namespace is nested in ours */

__u32 enabled;
__u64 sizes[SIZE_CLASSES];
__u64 total_bytes;
__u64 untracked_blocks;

static __always_inline __u32 traced_pid(void)
{
	struct task_struct *task = current_task();
	return pid_at_level(task, namespace_level(task) - levels_below_tracer);
}

static __always_inline void *find_or_add(void *map, void *key, const void *blank)
{
	void *value = bpf_map_lookup_elem(map, key);
	if (value)
		return value;
	bpf_map_update_elem(map, key, blank, BPF_NOEXIST);
	return bpf_map_lookup_elem(map, key);
}

static __always_inline __u64 argument(void *registers, __u16 offset, __u64 otherwise)
{
	__u64 value = otherwise;
	if (offset != NO_REGISTER)
		bpf_probe_read_kernel(&value, sizeof(value), (char *)registers + offset);
	return value;
}

/* Finds the AllocSet that a chunk is in. Until 15 its header pointed there; now it locates its block. */
static __always_inline __u64 chunk_owner(__u64 pointer)
{
	__u64 header = user_word(pointer - 8);
	if (major < 16)
		return header;
	_Bool has_own_block = header >> (major == 16 ? 3 : 4) & 1;
	return user_word(pointer - 8 - (has_own_block ? 40 : header >> 34 & ~1ULL));
}

/* A block starts with a pointer to its AllocSet, unless it starts with the AllocSet itself. */
static __always_inline __u64 block_owner(__u64 block)
{
	__u64 first = user_word(block);
	__u64 context = (__u32)first == alloc_set_tag ? block : first;
	return (__u32)user_word(context) == alloc_set_tag ? context : 0;
}

static __always_inline void count_for_context(__u64 context, __u64 bytes)
{
	static const struct context_calls blank;
	__u64 name = context ? user_word(context + __builtin_offsetof(struct pg_context, name)) : 0;
	struct context_calls *total = find_or_add(&contexts, &name, &blank);
	if (!total)
		return;
	if (!total->calls)
		READ_USER_TEXT(total->text, name);
	__sync_fetch_and_add(&total->calls, 1);
	__sync_fetch_and_add(&total->bytes, bytes);
}

static __always_inline void count_size(__u64 bytes)
{
	__u64 class = 0, rest = bytes ? bytes - 1 : 0;
	for (int shift = 32; shift; shift /= 2) {
		/* Whether the upper part has any bit set, without a branch for the verifier to follow. */
		__u64 step = (-(rest >> shift) >> 63) * shift;
		rest >>= step;
		class += step;
	}
	class += rest;
	barrier_var(class);
	if (class < SIZE_CLASSES)
		__sync_fetch_and_add(&sizes[class], 1);
	__sync_fetch_and_add(&total_bytes, bytes);
}

static __always_inline __u64 mix(__u64 hash, __u64 word)
{
	return (hash ^ word ^ hash >> 29) * 0x9e3779b97f4a7c15ULL;
}

/* Global, so that its loop is verified once. */
__noinline __u64 hash_return_addresses(__u64 hash, __u64 sp)
{
	__u64 words[16];
	for (__u32 read = 0; read < path_words && read < MOST_PATH_WORDS; read += 16) {
		READ_USER(words, sp + 8 * read);
		for (int at = 0; at < 16; at++) {
			__u64 offset = words[at] - code_start;
			/* All ones if it points into the code, again without a branch. */
			__u64 keep = (__s64)((offset - (code_end - code_start)) & ~offset) >> 63;
			barrier_var(keep);
			hash = mix(hash, words[at] & keep);
		}
	}
	return hash;
}

/* Unwinding every call would cost more than the trap. So only a path's first call sends its stack. */
static __always_inline __u64 count_path(void *registers, struct site *site, __u64 pc, __u64 sp,
					__u64 caller, __u64 bytes)
{
	__u64 id = hash_return_addresses(mix(mix(pc, caller), sp), sp + site->return_offset);

	struct call_path blank = { .site = pc, .caller = caller };
	struct call_path *path = find_or_add(&paths, &id, &blank);
	if (!path)
		return 0;
	__sync_fetch_and_add(&path->calls, 1);
	__sync_fetch_and_add(&path->bytes, bytes);
	if (!path->stack_sent) {
		struct stack head = { .header = { .pid = traced_pid(), .detail = id } };
		path->stack_sent = send_stack(&stacks, &head, registers, 0);
	}
	return id;
}

static __always_inline void forget_block(struct thread *thread, __u64 address)
{
	struct block_key key = { address, thread->pid };
	bpf_map_delete_elem(&blocks, &key);
}

static __always_inline struct thread *this_thread(void)
{
	static const struct thread blank;
	__u32 id = bpf_get_current_pid_tgid();
	struct thread *thread = find_or_add(&threads, &id, &blank);
	if (thread && !thread->pid)
		thread->pid = traced_pid();
	return thread;
}

SEC("uprobe")
int on_call(void *registers)
{
	__u64 pc = REGISTER(registers, ip, pc), sp = REGISTER(registers, sp, sp);
	struct site *site = bpf_map_lookup_elem(&sites, &pc);
	struct thread *thread = this_thread();
	if (!site || !thread)
		return 0;
	thread->cost_ns += site->cost_ns;
	if (!enabled || (thread->sp && thread->sp - sp <= OWN_FRAMES))
		return 0;
	__u64 pointer = argument(registers, site->pointer, 0);
	if (site->action == ACTION_RELEASE && !pointer)
		return 0;
	__u64 caller = 0;
	if (site->by_caller || site->size != NO_REGISTER)
		caller = RETURN_ADDRESS(registers, sp + site->return_offset);
	if (caller - resizer_start[0] < resizer_size[0] || caller - resizer_start[1] < resizer_size[1])
		return 0;
	__sync_fetch_and_add(&site->calls, 1);
	if (thread->last)
		count_for_context(block_owner(thread->last), thread->last_bytes);
	thread->last = 0;

	if (site->size == NO_REGISTER) {
		if (site->action == ACTION_RELEASE)
			forget_block(thread, pointer);
		return 0;
	}

	__u64 bytes = argument(registers, site->size, 0) * argument(registers, site->count, 1);
	__u64 path = count_path(registers, site, pc, sp, caller, bytes);
	count_size(bytes);
	if (site->owner == OWNER_CURRENT)
		count_for_context(user_word(current_context), bytes);
	else if (site->owner == OWNER_ARGUMENT)
		count_for_context(pointer, bytes);
	else if (site->owner == OWNER_OF_CHUNK)
		count_for_context(chunk_owner(pointer), bytes);
	if (site->returns) {
		thread->sp = sp;
		thread->bytes = bytes;
		thread->path = path;
		thread->old = site->action == ACTION_ALLOCATE ? pointer : 0;
		thread->into = site->action == ACTION_ALLOCATE_INTO ? pointer : 0;
	}
	return 0;
}

/* Only malloc and its kin have this. PostgreSQL's errors jump out of palloc, but never out of them. */
SEC("uretprobe")
int on_return(void *registers)
{
	struct thread *thread = this_thread();
	if (!thread || REGISTER(registers, sp, sp) != thread->sp + RETURN_POPS)
		return 0;
	thread->sp = 0;
	if (!enabled)
		return 0;

	__u64 result = REGISTER(registers, ax, regs[0]);
	__u64 address = !thread->into ? result : (int)result ? 0 : user_word(thread->into);
	if (thread->old && (address || !thread->bytes))
		forget_block(thread, thread->old);
	if (!address)
		return 0;
	struct block_key key = { address, thread->pid };
	struct live_block block = { thread->bytes, thread->path, bpf_ktime_get_boot_ns() };
	if (bpf_map_update_elem(&blocks, &key, &block, BPF_ANY))
		__sync_fetch_and_add(&untracked_blocks, 1);
	thread->last = address;
	thread->last_bytes = thread->bytes;
	return 0;
}

/* Brings into BTF, and so into Rust, the types that no map or global mentions. */
struct {
	enum action action;
	enum owner owner;
} exported_types;
