/* What passes between BPF and user space. The Rust types are generated from these. */
#pragma once

#include "offsets.h"

#define NAME_LEN 64
#define ACTIVITY_LEN 1024
#define STATUS_LEN 512
#define SETTING_COUNT 6
#define CONTEXT_NAMES 96
#define STACK_PAGE 4096

/* The addresses of the traced cluster's variables, and its offsets. An address of 0 means "not known". */
struct cluster {
	__u64 top_context;
	__u64 dynahash_name;
	__u64 status_array;
	__u64 status_index; /* &MyProcNumber, or &MyBackendId before 17 */
	__u64 start_timestamp;
	__u64 is_exiting;
	__u64 port;
	__u64 role;
	__u64 proc;
	__u64 buffer_usage;
	__u64 wal_usage;
	__u64 settings[SETTING_COUNT];
	__s64 first_status_index;
	struct offsets offsets;
};

/* PostgreSQL's running totals of the work that a backend has done. */
struct usage {
	__u64 blocks_read;
	__u64 blocks_dirtied;
	__u64 temp_bytes;
	__u64 wal_images;
	__u64 wal_bytes;
};

/* The statement under which a backend's memory last moved. Sizes are bytes. */
struct statement {
	__u64 id; /* its start, in PostgreSQL's clock; 0 between statements */
	__u64 base;
	__u64 peak;
	__u64 dsm_peak;
	__u64 large_block; /* the largest that it has taken at one stroke, unless it then enlarged that */
	__u32 is_vacuum;
	__u32 index_passes;
};

/* One process's figures. Sizes are bytes. */
struct process {
	__u32 pid;       /* in the tracer's PID namespace */
	__u32 inner_pid; /* in its own */
	__u64 started;   /* nanoseconds since boot */
	__u32 has_memory;
	__s32 oom_score_adj;
	__u64 anon;
	__u64 file;
	__u64 shmem;
	__u64 swap;
	__u64 hugetlb;
	__u64 page_tables;
	__u64 virtual_size;
	__u64 peak_private;
	__s64 counted; /* its part of the sum from which the cluster's peak is taken */
	__u64 cpu_ns;
	__u64 minor_faults;
	__u64 major_faults;
	__u64 tlb_flushes;
	__u64 read_chars;
	__u64 read_bytes;
	__u64 write_bytes;
	__u64 map_calls;
	__u64 unmap_calls;
	__u64 mapped;
	__u64 unmapped;
	__u64 recoveries; /* calls that were reported as failed, and that the allocator made up for */
	struct statement statement;
};

enum event_kind {
	EVENT_GROWTH,        /* struct capture: a statement reached a new high; detail is set if that is worth a look */
	EVENT_CREEP,         /* struct header: a backend has grown much, over many small statements; detail is its size */
	EVENT_PRESSURE,      /* struct header: the guard should look */
	EVENT_LAST_LOOK,     /* struct capture: the process is exiting */
	EVENT_FATAL_SIGNAL,  /* struct capture; detail is the signal */
	EVENT_FAILED_ALLOC,  /* struct capture; detail is the size asked for */
	EVENT_STATEMENT_END, /* struct statement_end */
	EVENT_STACK,         /* struct stack, then its bytes; detail is the growth it stands for */
	EVENT_KILL,          /* struct kill; detail is the signal */
	EVENT_STOP,          /* struct header: a runtime signals the container; pid is the target's, detail the signal */
	EVENT_OOM_VICTIM,    /* struct header */
	EVENT_RESIDENT,      /* struct resident: one process in a census */
	EVENT_SEGMENT,       /* struct segment: one file of shared memory in a census; detail is its size */
	EVENT_CENSUS,        /* struct header: a census is over; pid is the victim's */
	EVENT_EXIT,          /* struct exit; detail is the wait status */
};

struct header {
	__u32 kind;
	__u32 pid;
	__u64 at; /* nanoseconds since boot */
	__u64 detail;
};

/* All the memory contexts that share one name. */
struct context_total {
	__u64 name; /* the address of the name */
	__u64 bytes;
	__u32 count;
	__u8 text[44]; /* the name itself, if its page was mapped */
};

enum walk_result { WALK_SKIPPED, WALK_COMPLETE, WALK_CUT_SHORT };

/* A backend as seen from inside itself. Only the used part of `contexts` is sent. */
struct capture {
	struct header header;
	struct process process;
	struct usage usage_at_start;
	struct usage usage;
	__u64 settings[SETTING_COUNT];
	__u32 leader; /* in the tracer's PID namespace */
	__u32 has_status;
	__u8 status[STATUS_LEN];
	__u8 database[NAME_LEN];
	__u8 user[NAME_LEN];
	__u8 role[NAME_LEN];
	__u8 application[NAME_LEN];
	__u8 activity[ACTIVITY_LEN];
	__u32 walk;
	__u32 context_count;
	struct context_total contexts[CONTEXT_NAMES];
};

struct statement_end {
	struct header header; /* detail is the private memory that it ended with */
	struct statement statement;
	struct usage usage;
	__u64 ended; /* at the latest, in PostgreSQL's clock; 0 if the process is exiting */
};

struct registers {
	__u64 pc;
	__u64 sp;
	__u64 fp;
	__u64 lr;
};

struct stack {
	struct header header;
	__u64 statement;
	struct registers registers; /* the bytes that follow start at sp's page */
};

#define COMMAND_LEN 16

struct kill {
	struct header header;
	struct process process;
	__u32 sender;
	__u8 from_kernel;
	__u8 from_oom_daemon;
	__u8 sender_name[COMMAND_LEN];
};

struct resident {
	struct header header;
	struct process process; /* of another program, only the pid and the sizes */
	__u32 is_member;
	__u32 levels_up; /* from the postmaster's memory cgroup, to the first that has this process too */
	__u8 name[COMMAND_LEN];
};

struct segment {
	struct header header;
	__u64 inode_number;
	__u64 statement; /* the one that made it */
	__u32 is_main;
};

struct exit {
	struct header header;
	struct process process;
};
