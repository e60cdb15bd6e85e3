/* Births and deaths: fork, fatal signals, OOM kills and exit. */
#include "census.h"

enum { SIGINT = 2, SIGQUIT = 3, SIGILL = 4, SIGABRT = 6, SIGBUS = 7, SIGKILL = 9, SIGSEGV = 11, SIGTERM = 15 };

SEC("tp_btf/sched_process_fork")
int BPF_PROG(on_fork, struct task_struct *parent, struct task_struct *child)
{
	if (postmaster_tgid && parent->tgid == postmaster_tgid && child->pid == child->tgid)
		adopt(child);
	return 0;
}

static __always_inline bool is_fatal(int signal)
{
	return signal == SIGKILL || signal == SIGSEGV || signal == SIGABRT || signal == SIGBUS ||
	       signal == SIGILL;
}

static __always_inline bool is_called(const char *command, const char *name)
{
	for (int at = 0; at < COMMAND_LEN && command[at] == name[at]; at++)
		if (!name[at])
			return 1;
	return 0;
}

static __always_inline bool is_oom_daemon(const char *command)
{
	return is_called(command, "systemd-oomd") || is_called(command, "oomd") ||
	       is_called(command, "earlyoom") || is_called(command, "nohang");
}

static __always_inline bool is_container_runtime(const char *command)
{
	return is_called(command, "runc") || is_called(command, "crun") || is_called(command, "youki") ||
	       is_called(command, "crio") || is_called(command, "containerd-shim");
}

/* A runtime stops a container by signalling its first process, which need not be the postmaster. */
static __always_inline void note_container_stop(int signal, struct task_struct *target)
{
	char sender[COMMAND_LEN];
	bpf_get_current_comm(sender, sizeof(sender));
	if (!is_container_runtime(sender) || !is_beside_postmaster(target))
		return;
	struct header stop = { .kind = EVENT_STOP, .at = bpf_ktime_get_boot_ns(), .detail = signal };
	stop.pid = pid_at_level(target, tracer_level);
	if (bpf_ringbuf_output(&events, &stop, sizeof(stop), BPF_RB_FORCE_WAKEUP))
		__sync_fetch_and_add(&lost_events, 1);
}

/* The last task that the kernel sent SIGKILL, of those whose death ends the cluster. */
__u64 doomed_task;

/* Runs in the sender, with interrupts off: for an OOM kill, the task whose allocation could not be met. */
SEC("tp_btf/signal_generate")
int BPF_PROG(on_signal_sent, int signal, void *info, struct task_struct *target)
{
	if (signal == SIGINT || signal == SIGTERM || signal == SIGQUIT || signal == SIGKILL)
		note_container_stop(signal, target);
	/*
	 * Skip a signal that the process raises itself: it has no sender, and an embedded JVM raises them
	 * on purpose.
	 */
	if (!is_fatal(signal) || (signal != SIGKILL && target->tgid == current_tgid()))
		return 0;
	struct member *member = find_member(target->tgid);
	bool from_kernel = (__u64)info == SEND_SIG_PRIV;
	if (signal == SIGKILL && from_kernel && (member || is_in_oom_group(target)))
		doomed_task = (__u64)target;
	if (!member)
		return 0;
	char sender[COMMAND_LEN];
	bpf_get_current_comm(sender, sizeof(sender));
	bool from_oom_daemon = signal == SIGKILL && !from_kernel && is_oom_daemon(sender);
	if (from_oom_daemon) {
		doomed_task = (__u64)target;
		take_census(*(volatile __u64 *)&doomed_task, 10 * MILLISECOND);
	}

	struct kill *event = reserve(sizeof(*event));
	if (!event)
		return 0;
	stamp(&event->header, EVENT_KILL, member, signal);
	read_process(&event->process, target, member);
	event->sender = pid_at_level(current_task(), tracer_level);
	event->from_kernel = from_kernel;
	event->from_oom_daemon = from_oom_daemon;
	__builtin_memcpy(event->sender_name, sender, sizeof(sender));
	bpf_ringbuf_submit(event, wakeup(1));
	return 0;
}

/*
 * This also fires for a task that was exiting anyway: it takes the kernel's SIGKILL as well. The victim
 * is locked here, and cannot yet have let go of its memory.
 */
SEC("tp_btf/mark_victim")
int on_oom_victim(__u64 *arguments)
{
	struct task_struct *doomed = (struct task_struct *)doomed_task;
	int victim = victim_tgid(arguments[0]);
	doomed_task = 0;
	if (doomed && BPF_CORE_READ(doomed, tgid) == victim)
		take_census((__u64)doomed, 250 * MILLISECOND);

	struct member *member = find_member(victim);
	struct header *event = member ? reserve(sizeof(*event)) : nullptr;
	if (!event)
		return 0;
	stamp(event, EVENT_OOM_VICTIM, member, 0);
	bpf_ringbuf_submit(event, wakeup(1));
	return 0;
}

/*
 * Runs in the dying process, with its memory intact and interrupts off. SIGQUIT is how the
 * postmaster ends every other backend after a crash.
 */
SEC("tp_btf/signal_deliver")
int BPF_PROG(on_signal_delivered, int signal, void *info, struct k_sigaction *action)
{
	if (!is_fatal(signal) && signal != SIGQUIT)
		return 0;
	struct member *member = find_member(current_tgid());
	if (!member || member->looked_last || (signal != SIGQUIT && action->sa.sa_handler))
		return 0;
	member->looked_last = 1;
	send_capture(SLOT_SIGNAL, EVENT_FATAL_SIGNAL, signal,
		     signal == SIGQUIT ? WALK_BUDGET : 10 * WALK_BUDGET);
	return 0;
}

/* Newer kernels fire this while the address space is still there, older ones after. */
SEC("tp_btf/sched_process_exit")
int BPF_PROG(on_exit, struct task_struct *task)
{
	int tgid = task->tgid;
	struct member *member = task->pid == tgid ? find_member(tgid) : nullptr;
	if (!member)
		return 0;
	if (task->mm)
		last_look(member, SLOT_EXIT);

	struct exit *event = reserve(sizeof(*event));
	if (event) {
		stamp(&event->header, EVENT_EXIT, member, task->exit_code);
		read_process(&event->process, task, member);
		bpf_ringbuf_submit(event, wakeup(tgid == postmaster_tgid || task->exit_code & 0x7f));
	}
	if (tgid == postmaster_tgid)
		postmaster_tgid = 0;
	if (member->dsm)
		sum_dynamic_segments();
	disown(tgid, member);
	return 0;
}
