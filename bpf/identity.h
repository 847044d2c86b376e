/* Whose process is this? */
#pragma once
#include "maps.h"

INLINE struct tag *tag_of(struct task_struct *task)
{
	/* The leader speaks for threads that are older than the tag, io_uring's workers included.
	 */
	struct task_struct *leader = task->group_leader;

	return leader->bpf_storage ? bpf_task_storage_get(&tags, leader, NULL, 0) : NULL;
}

INLINE struct tag *current_tag(void)
{
	return tag_of(bpf_get_current_task_btf());
}

INLINE u32 number_at(const struct pid *pid, u32 level)
{
	return PEEK(struct pid, address_of(pid) + level * SIZE(struct upid), numbers[0].nr);
}

/* As the daemon sees it, or 0. */
INLINE u32 thread_id(struct task_struct *task)
{
	const struct pid *pid = task->thread_pid;

	return pid->level < host.pid_level ? 0 : number_at(pid, host.pid_level);
}

INLINE u32 pid_of(struct task_struct *task)
{
	return thread_id(task->group_leader);
}

/* The daemon traces a thread only to park it. */
INLINE int is_traced(struct task_struct *task)
{
	const struct counters *count = slot_of(&counters, 0);

	return task->ptrace && !(count && count->answerer == task->parent->pid);
}

/* Whether `instance` is `ancestor` or one of its sub-agents. */
GLOBAL int descends(u32 instance, u32 ancestor)
{
	const struct agent *agent = agent_at(instance);

	if (!agent || agent->instance != instance)
		return 0;
	for (int i = 0; i < MAX_LINEAGE; i++)
		if (agent->lineage[i] == ancestor)
			return 1;
	return 0;
}

static enum step doom_step(u32 slot, u32 *ancestor)
{
	struct agent *agent = agent_at(slot);

	if (agent && agent->instance && descends(agent->instance, *ancestor))
		agent->doomed = 1;
	return AGAIN;
}

/* The daemon kills the processes too, but this holds even while it is down. */
GLOBAL int doom(u32 instance)
{
	bpf_loop(MAX_AGENTS, doom_step, &instance, 0);
	return 0;
}

/* The record of a tagged process, or NULL if the process may do nothing more. */
INLINE struct agent *living_agent(const struct tag *tag)
{
	struct agent *agent = agent_at(tag->instance);

	if (!agent || agent->instance != tag->instance)
		return NULL;
	if (agent->doomed) {
		bpf_send_signal(SIGKILL);
		return NULL;
	}
	return agent->holds & HOLD_EVERYTHING ? NULL : agent;
}
