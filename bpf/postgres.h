/* PostgreSQL's structures that are the same in every supported major: see scripts/layouts.c. */
#pragma once

#include "compat.h"

struct pg_context {
	__u64 tag, allocated, methods, parent, first_child, previous, next, name, ident;
};

struct pg_status_head {
	__u32 change_count, pid, kind;
	__u64 process_start, transaction_start, query_start, state_start;
};

struct pg_status_tail {
	__u32 state;
	__u64 application, activity;
	__u32 command, target;
	__u64 progress[5];
};

#define STATUS_TAIL 232
#define COMMAND_VACUUM 1
#define PROGRESS_PHASE 0
#define PROGRESS_INDEX_PASSES 4
#define PHASE_FINAL_CLEANUP 6

/* A read that fails leaves zeroes. */
#define READ_USER(destination, address) \
	bpf_probe_read_user(&(destination), sizeof(destination), (void *)(address))

#define READ_USER_TEXT(destination, address) \
	bpf_probe_read_user_str(destination, sizeof(destination), (void *)(address))

static __always_inline __u64 user_word(__u64 address)
{
	__u64 word;
	READ_USER(word, address);
	return word;
}
