/* What ends a wait other than its answer: a signal, or the daemon's death. */
#include "operation.h"

enum { SIGQUIT = 3, SIGTERM = 15, SIGCHLD = 17, SIGURG = 23, SIGWINCH = 28 };

/* Whether the signal could end or stop the process. Others wait, as they would for a slow disk. */
INLINE int is_pressing(struct task_struct *task, u32 signal)
{
	u64 action = address_of(task->sighand) + OFFSET(struct sighand_struct, action) +
		     (signal - 1) * SIZE(struct k_sigaction);

	if (signal == SIGCHLD || signal == SIGCONT || signal == SIGURG || signal == SIGWINCH)
		return 0;
	if (signal == SIGSTOP) /* unless it is interrupt()'s */
		return task->pid != (u32)bpf_get_current_pid_tgid();
	return signal <= SIGQUIT || signal == SIGTERM ||
	       !PEEK(struct k_sigaction, action, sa.sa_handler);
}

/* A parked thread takes no signal until the daemon lets it go. */
SEC("tp_btf/signal_generate") int after_signal(u64 *ctx)
{
	struct task_struct *task = ARG(2);
	struct tag *tag = tag_of(task);

	if (!tag || !(tag->flags & TAG_PARKED) || !is_pressing(task, ctx[0]))
		return 0;
	__sync_fetch_and_and(&tag->flags, ~TAG_PARKED);
	notify(PLEA_SIGNALLED, pid_of(task));
	return 0;
}

SEC("tp_btf/sched_process_exit") int after_exit(u64 *ctx)
{
	if ((u32)bpf_get_current_pid_tgid() != host.daemon)
		return 0;
	struct counters *count = slot_of(&counters, 0);

	if (count && count->answerer == host.daemon)
		count->answerer = 0;
	return 0;
}
