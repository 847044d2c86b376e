/* Identity passes to children, and the daemon can list who has it. */
#include "identity.h"

#define CLONE_THREAD 0x10000

/* Returns whether the child has a tag. */
INLINE int inherit(const struct tag *tag, struct task_struct *child)
{
	struct tag copy = {tag->instance, tag->flags, bpf_ktime_get_boot_ns()};

	return bpf_task_storage_get(&tags, child, &copy, STORAGE_CREATE) != NULL;
}

HOOK(task_alloc)
{
	const struct tag *tag = current_tag();

	if (!tag || ctx[1] & CLONE_THREAD)
		return 0;
	struct agent *agent = living_agent(tag);

	if (!agent || agent->holds & HOLD_FORKS)
		return -EACCES;
	__sync_fetch_and_add(&agent->forks, 1);
	return inherit(tag, ARG(0)) ? 0 : -ENOMEM;
}

/* The parent may have been registered in the middle of its fork, when the child was not yet to be
 * seen in /proc. */
SEC("tp_btf/sched_process_fork") int after_fork(u64 *ctx)
{
	const struct tag *tag = current_tag();
	struct task_struct *child = ARG(1);

	if (tag && child->pid == child->tgid)
		inherit(tag, child);
	return 0;
}

SEC("iter/task") int members(struct bpf_iter__task *at)
{
	struct task_struct *task = at->task;

	if (!task || task->pid != task->tgid)
		return 0;
	const struct tag *tag = tag_of(task);

	if (tag && task->signal->live.counter) {
		struct member member = {tag->instance, pid_of(task), tag->birth};

		bpf_seq_write(at->meta->seq, &member, sizeof member);
	}
	return 0;
}
