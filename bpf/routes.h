/* Which cluster each process of the host belongs to. The router and every cluster's hooks share this table. */
#pragma once

#include "compat.h"

/* The kernel's PID_MAX_LIMIT. */
#define MOST_PIDS (4 << 20)

/* A cluster's route is from 1 to 255, and other processes have 0. An array's elements have 8 bytes at least. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MOST_PIDS / 8);
	__type(key, __u32);
	__type(value, __u8[8]);
} routes SEC(".maps");

static __always_inline __u8 *route_of(__u32 tgid)
{
	__u32 key = tgid / 8;
	__u8 *eight = bpf_map_lookup_elem(&routes, &key);
	return eight ? eight + tgid % 8 : nullptr;
}
