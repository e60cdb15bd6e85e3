/* Wakes the guard when growth may have reached one of its lines. User space decides whether it has. */
#pragma once

#include "members.h"

/* Compared with `all_private + all_dynamic`. It fires once, and is 0 until user space sets it again. */
__s64 wake_above;
/* The limit for one session, or 0. Parallel workers add up, so each wakes the guard at every step towards it. */
__u64 session_limit, session_step;

static __always_inline void wake_guard(struct member *member, bool has_made_a_step)
{
	__s64 held = all_private + all_dynamic;
	bool is_above = wake_above && held > wake_above;
	if (!is_above && !(has_made_a_step && held + USUALLY_INHERITED >= session_limit))
		return;
	if (is_above)
		wake_above = 0;
	struct header *event = reserve(sizeof(*event));
	if (!event)
		return;
	stamp(event, EVENT_PRESSURE, member, 0);
	bpf_ringbuf_submit(event, wakeup(1));
}
