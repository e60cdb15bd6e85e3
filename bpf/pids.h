/* Process ids. BPF sees the initial PID namespace's; user space wants its own. */
#pragma once

#include "compat.h"

static __always_inline __u32 namespace_level(struct task_struct *task)
{
	return BPF_CORE_READ(task, thread_pid, level);
}

/* The id of the task's process in the namespace at `level`, or 0 where it has none. */
static __always_inline __u32 pid_at_level(struct task_struct *task, __u32 level)
{
	struct pid *pid = BPF_CORE_READ(task, group_leader, thread_pid);
	if (level > BPF_CORE_READ(pid, level))
		return 0;
	__u32 number = 0;
	char *numbers = (char *)pid + bpf_core_field_offset(struct pid, numbers);
	bpf_probe_read_kernel(&number, sizeof(number),
			      numbers + level * bpf_core_type_size(struct upid) +
				      bpf_core_field_offset(struct upid, nr));
	return number;
}
