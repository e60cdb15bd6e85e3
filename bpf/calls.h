/* What the uprobes of calls.bpf.c are told by user space, and the tables that they fill for it. */
#pragma once

#include "postgres.h"

#define REGISTERS 16
#define NO_REGISTER 0xff
#define MOST_SITES 32
#define MOST_SITE_SLOTS 512
#define SIZE_CLASSES 48
#define MOST_PATH_WORDS 48
#define CODE_SLOTS 65536
/* A call from no further down the stack than this is the allocator calling itself. */
#define OWN_FRAMES 512
/* So many of a thread's blocks keep their entries when they are freed: see forget_block(). */
#define KEPT_BLOCKS 256
/* No AllocSet asks malloc for less: a block's header, and the least chunk that gets one to itself. */
#define LEAST_SET_BLOCK (offsets.set_block_size + 128)

/* The entry of `contexts` that takes what finds no room. User space makes it. */
#define OTHER_NAMES 1

/* ACTION_RESULT is a place in glibc's malloc where the block that it will return is already known. */
enum action { ACTION_COUNT, ACTION_ALLOCATE, ACTION_ALLOCATE_INTO, ACTION_RELEASE, ACTION_RESULT };

/* Where to find the memory context that a call is for. */
enum owner { OWNER_NONE, OWNER_CURRENT, OWNER_ARGUMENT, OWNER_OF_CHUNK };

/* One probed instruction. Arguments are given as places among the saved registers. */
struct site {
	__u64 address;
	__u32 cost_ns;
	__u16 return_offset; /* of the return address, from the stack pointer */
	__u8 number;
	__u8 action, owner;
	__u8 size, count, pointer;
	__u8 returns;   /* it has a return probe too */
	__u8 by_caller; /* the caller tells which function this call was made through */
};

/* Calls that agree in their site, their depth and their innermost return addresses. */
struct call_path {
	__u64 site, caller, calls, bytes;
	__u64 stack_sent;
};

struct context_calls {
	__u64 calls, bytes;
};

struct heap_block {
	__u64 address, bytes, path, at;
	__u32 owner; /* the process, or 0 once it is freed */
	__u32 keeps_entry;
};

/* Each thread has its own counters, so that counting needs no atomic instruction. */
struct thread {
	__u32 pid; /* of its process, in the tracer's PID namespace */
	__u32 kept_blocks;
	__u64 cost_ns;
	__u64 calls[MOST_SITES];
	__u64 sizes[SIZE_CLASSES];
	__u64 total_bytes;
	/* The latest allocation. `sp` is set only while it is under way. */
	__u64 sp, bytes, path, old, into;
	/* What it returned, until the next call: by then that has been given to its context. */
	__u64 last;
	__u64 jiffy, clock; /* see coarse_time() */
	/* A copy, since the originals cannot be indexed by a variable. */
	__u64 registers[REGISTERS];
	/* The top of its stack, from the return address on. */
	__u64 words[MOST_PATH_WORDS];
	struct context_header context;
};

#define HASH(name, entries, key_type, value_type) \
	struct {                                  \
		__uint(type, BPF_MAP_TYPE_HASH);  \
		__uint(max_entries, entries);     \
		__type(key, key_type);            \
		__type(value, value_type);        \
	} name SEC(".maps")

HASH(paths, 32768, __u64, struct call_path);
HASH(contexts, 1024, __u64, struct context_calls);
HASH(blocks, 131072, __u64, struct heap_block);
HASH(threads, 1024, __u32, struct thread);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4 << 20);
} stacks SEC(".maps");

const volatile bool hunts_leaks;
/* The methods that resize a chunk. They call the others, which is no call of the program's. */
const volatile __u64 resizer_start[2], resizer_size[2];
const volatile __u64 current_context;
const volatile struct offsets offsets;
const volatile __u32 path_words = MOST_PATH_WORDS;
const volatile __u32 levels_below_tracer; /* how deep the cluster's PID namespace is nested in ours */

__u32 enabled;
__u32 site_slots; /* so many that each site's address leaves another remainder */
struct site sites[MOST_SITE_SLOTS];
/* For each 4 kB of code: at the low 16 bits of its number, the rest of that number plus one. */
__u32 code_pages[CODE_SLOTS];
__u64 added_blocks, untracked_blocks;
__u64 pathless_calls, pathless_bytes; /* those that found `paths` full */
