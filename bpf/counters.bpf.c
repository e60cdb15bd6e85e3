/* The task iterator that each tick reads. It also adopts processes that predate the fork hook. */
#include "segments.h"

__u32 wanted_postmaster; /* in the tracer's PID namespace; cleared once it is found */
__u32 report_all;        /* otherwise, only the processes whose figures have moved */
int main_segment_fd;     /* the reader's, if it has the main segment open; cleared once it is noted */

static __always_inline void find_postmaster(struct task_struct *task)
{
	/* An iterator runs in the process that reads it. */
	tracer_level = namespace_level(current_task());
	if (pid_at_level(task, tracer_level) != wanted_postmaster)
		return;
	learn_cpu_offsets();
	postmaster_tgid = task->tgid;
	postmaster_task = (__u64)task;
	wanted_postmaster = 0;
}

static __always_inline __u64 fingerprint(struct task_struct *task, struct mm_struct *mm)
{
	/* Reclaim changes the counts of a process that does not run. */
	return task->se.sum_exec_runtime + ((__u64)RSS_ROUGH(mm, RSS_ANON) << 40) +
	       ((__u64)RSS_ROUGH(mm, RSS_SHMEM) << 20) + RSS_ROUGH(mm, RSS_FILE);
}

SEC("iter/task")
int read_counters(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	if (!task || task->pid != task->tgid || task->flags & PF_EXITING)
		return 0;
	struct mm_struct *mm = task->mm;
	if (!mm)
		return 0;
	if (wanted_postmaster)
		find_postmaster(task);
	if (main_segment_fd) {
		main_segment = open_segment(current_task(), main_segment_fd, 0);
		main_segment_fd = 0;
		sum_dynamic_segments();
	}

	int tgid = task->tgid;
	struct member *member = find_member(tgid);
	if (member && member->started != task->start_boottime) {
		disown(tgid, member);
		member = nullptr;
	}
	if (!member && postmaster_tgid &&
	    (tgid == postmaster_tgid || task->real_parent->tgid == postmaster_tgid))
		member = adopt(task);
	if (!member)
		return 0;
	/* A recorder that was being replaced may have claimed it last. */
	claim_route(tgid);

	__u64 print = fingerprint(task, mm);
	if (print == member->fingerprint && !report_all)
		return 0;
	struct process process;
	read_process(&process, task, member);
	member->drift_cpu = -1;
	/* When the reader's buffer is full, the kernel runs this again for the same task. */
	if (!bpf_seq_write(context->meta->seq, &process, sizeof(process)))
		member->fingerprint = print;
	return 0;
}
