/* Uprobes on the allocators. They are loaded only for a trace, and count every call in the kernel. */
#include "calls.h"
#include "pids.h"
#include "stack.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

static __always_inline __u32 traced_pid()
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

static __always_inline __u64 argument(struct thread *thread, __u8 place, __u64 otherwise)
{
	return place == NO_REGISTER ? otherwise : thread->registers[place % REGISTERS];
}

static __always_inline __u64 context_name(__u64 context)
{
	return context ? user_word(context + offsets.context_name) : 0;
}

/* Finds the AllocSet that a chunk is in. Until 15 its header pointed there; now it locates its block. */
static __always_inline __u64 chunk_owner(__u64 pointer)
{
	__u64 header = user_word(pointer - 8);
	if (offsets.chunk_header_size != sizeof(header))
		return header;
	bool has_own_block = header >> offsets.chunk_external_bit % 64 & 1;
	/* The lowest bit of the distance is shared with the field below, and is always 0. */
	__u64 distance = has_own_block ? offsets.set_block_size : header >> offsets.chunk_block_bit % 64 & ~1ULL;
	return user_word(pointer - sizeof(header) - distance);
}

/* A block starts with a pointer to its AllocSet, unless it starts with the AllocSet itself. */
static __always_inline __u64 block_owners_name(struct context_header *header, __u64 block)
{
	read_context(header, block, offsets.context_ident);
	if ((__u32)header->words[0] != offsets.tag_alloc_set)
		read_context(header, header->words[0], offsets.context_ident);
	return (__u32)header->words[0] == offsets.tag_alloc_set ? context_field(header, offsets.context_name) : 0;
}

static __always_inline void count_for_context(__u64 name, __u64 bytes)
{
	static const struct context_calls blank;
	struct context_calls *total = find_or_add(&contexts, &name, &blank);
	__u64 other_names = OTHER_NAMES;
	if (!total)
		total = bpf_map_lookup_elem(&contexts, &other_names);
	if (!total)
		return;
	__sync_fetch_and_add(&total->calls, 1);
	__sync_fetch_and_add(&total->bytes, bytes);
}

static __always_inline void count_size(struct thread *thread, __u64 bytes)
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
		thread->sizes[class]++;
	thread->total_bytes += bytes;
}

static __always_inline __u64 mix(__u64 hash, __u64 word)
{
	return (hash ^ word ^ hash >> 29) * 0x9e3779b97f4a7c15ULL;
}

/*
 * Reading user memory is slow, so this does it once. It reads again, less, if the next page was
 * never touched.
 */
static __always_inline void read_stack_top(struct thread *thread, __u64 from)
{
	__u64 size = 8 * path_words, in_page = STACK_PAGE - from % STACK_PAGE;
	barrier_var(in_page);
	if (bpf_probe_read_user(thread->words, size, (void *)from) && in_page < size)
		bpf_probe_read_user(thread->words, in_page, (void *)from);
}

static __always_inline __u64 hash_return_addresses(struct thread *thread, __u64 hash)
{
	__u32 words = path_words;
#pragma nounroll
	for (__u32 at = 0; at < words; at++) {
		__u64 word = thread->words[at];
		if (code_pages[(word >> 12) % CODE_SLOTS] == (word >> 28) + 1)
			hash = mix(hash + at, word);
	}
	return hash;
}

/* Unwinding every call would cost more than the trap. So only a path's first call sends its stack. */
static __always_inline __u64 count_path(void *registers, struct thread *thread, __u64 pc, __u64 sp,
					__u64 caller, __u64 bytes)
{
	__u64 id = hash_return_addresses(thread, mix(mix(pc, caller), sp));

	struct call_path blank = { .site = pc, .caller = caller };
	struct call_path *path = find_or_add(&paths, &id, &blank);
	if (!path) {
		__sync_fetch_and_add(&pathless_calls, 1);
		__sync_fetch_and_add(&pathless_bytes, bytes);
		return 0;
	}
	__sync_fetch_and_add(&path->calls, 1);
	__sync_fetch_and_add(&path->bytes, bytes);
	if (!path->stack_sent) {
		struct stack head = { .header = { .pid = traced_pid(), .detail = id } };
		path->stack_sent = send_stack(&stacks, &head, registers, 0);
	}
	return id;
}

static __always_inline __u64 block_key(struct thread *thread, __u64 address)
{
	return mix(0, thread->pid) + address;
}

/* Good to a jiffy, which is enough for a block's age. Probes may not use the kernel's own coarse clock. */
static __always_inline __u64 coarse_time(struct thread *thread)
{
	__u64 jiffy = bpf_jiffies64();
	if (thread->jiffy != jiffy) {
		thread->jiffy = jiffy;
		thread->clock = bpf_ktime_get_boot_ns();
	}
	return thread->clock;
}

static __always_inline void remember_block(struct thread *thread, __u64 address)
{
	__u64 key = block_key(thread, address);
	struct heap_block block = { address, thread->bytes, thread->path, 0, thread->pid, 1 };
	if (hunts_leaks) {
		/* User space empties the table as it fills, and tells by the time which block has replaced which. */
		block.at = bpf_ktime_get_boot_ns();
		block.keeps_entry = 0;
		if (bpf_map_update_elem(&blocks, &key, &block, BPF_EXIST))
			__sync_fetch_and_add(bpf_map_update_elem(&blocks, &key, &block, BPF_ANY) ? &untracked_blocks : &added_blocks, 1);
		return;
	}
	block.at = coarse_time(thread);
	struct heap_block *entry = bpf_map_lookup_elem(&blocks, &key);
	if (entry) {
		*entry = block;
		return;
	}
	block.keeps_entry = thread->kept_blocks < KEPT_BLOCKS;
	thread->kept_blocks += block.keeps_entry;
	if (bpf_map_update_elem(&blocks, &key, &block, BPF_ANY))
		__sync_fetch_and_add(&untracked_blocks, 1);
}

/* malloc hands the same few addresses out again and again, and an entry that stays needs no lock. */
static __always_inline void forget_block(struct thread *thread, __u64 address)
{
	__u64 key = block_key(thread, address);
	struct heap_block *entry = bpf_map_lookup_elem(&blocks, &key);
	if (entry && entry->keeps_entry)
		entry->owner = 0;
	else if (entry)
		bpf_map_delete_elem(&blocks, &key);
}

static __always_inline struct thread *this_thread()
{
	static const struct thread blank;
	__u32 id = bpf_get_current_pid_tgid();
	struct thread *thread = find_or_add(&threads, &id, &blank);
	if (thread && !thread->pid)
		thread->pid = traced_pid();
	return thread;
}

/* glibc has the size of a block's chunk in the word before it, above three bits of flags. */
static __always_inline void note_result(void *registers, struct thread *thread, __u64 pc, __u64 frame, __u64 address)
{
	__u64 chunk = user_word(address - 8) & ~7ULL;
	if (!chunk)
		return;
	thread->bytes = chunk - 8;
	read_stack_top(thread, frame);
	thread->path = count_path(registers, thread, pc, frame, thread->words[0], thread->bytes);
	count_size(thread, thread->bytes);
	remember_block(thread, address);
}

SEC("uprobe")
int on_call(void *registers)
{
	__u64 pc = PROBED_REGISTER(registers, ip, pc), sp = PROBED_REGISTER(registers, sp, sp);
	struct site *site = &sites[(__u32)pc % site_slots % MOST_SITE_SLOTS];
	struct thread *thread = this_thread();
	if (site->address != pc || !thread)
		return 0;
	thread->cost_ns += site->cost_ns;
	if (!enabled || (thread->sp && thread->sp - sp <= OWN_FRAMES))
		return 0;
#pragma unroll
	for (int place = 0; place < REGISTERS; place++)
		thread->registers[place] = ((volatile __u64 *)registers)[place];
	__u64 pointer = argument(thread, site->pointer, 0);
	if (site->action >= ACTION_RELEASE && !pointer)
		return 0;
	if (hunts_leaks && site->action == ACTION_RESULT) {
		thread->calls[site->number % MOST_SITES]++;
		note_result(registers, thread, pc, sp + site->return_offset, pointer);
		return 0;
	}
	__u64 caller = 0;
	if (site->by_caller || site->size != NO_REGISTER) {
		read_stack_top(thread, sp + site->return_offset);
		caller = RETURN_ADDRESS(registers, thread->words[0]);
	}
	if (caller - resizer_start[0] < resizer_size[0] || caller - resizer_start[1] < resizer_size[1])
		return 0;
	thread->calls[site->number % MOST_SITES]++;
	/* Following a library's data as if it were a pointer can cost a fault. realloc may shrink any block. */
	bool may_be_owned = thread->bytes >= LEAST_SET_BLOCK || thread->old;
	if (thread->last)
		count_for_context(may_be_owned ? block_owners_name(&thread->context, thread->last) : 0, thread->bytes);
	thread->last = 0;

	if (site->size == NO_REGISTER) {
		if (site->action == ACTION_RELEASE)
			forget_block(thread, pointer);
		return 0;
	}

	__u64 bytes = argument(thread, site->size, 0) * argument(thread, site->count, 1);
	__u64 path = count_path(registers, thread, pc, sp, caller, bytes);
	count_size(thread, bytes);
	if (site->owner == OWNER_CURRENT)
		count_for_context(context_name(user_word(current_context)), bytes);
	else if (site->owner == OWNER_ARGUMENT)
		count_for_context(context_name(pointer), bytes);
	else if (site->owner == OWNER_OF_CHUNK)
		count_for_context(context_name(chunk_owner(pointer)), bytes);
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
	if (!thread || PROBED_REGISTER(registers, sp, sp) != thread->sp + RETURN_POPS)
		return 0;
	thread->sp = 0;
	if (!enabled)
		return 0;

	__u64 result = PROBED_REGISTER(registers, ax, regs[0]);
	__u64 address = !thread->into ? result : (int)result ? 0 : user_word(thread->into);
	if (thread->old && (address || !thread->bytes))
		forget_block(thread, thread->old);
	if (!address)
		return 0;
	remember_block(thread, address);
	thread->last = hunts_leaks ? 0 : address;
	return 0;
}

/* Brings into BTF, and so into Rust, the types that no map or global mentions. */
struct {
	enum action action;
	enum owner owner;
} exported_types;
