/* Makes a process an agent at its exec, if a selector matches it. The kernel gives it its slot, so
 * this holds while the daemon is down; the daemon adds the name once it sees the slot. */
#pragma once
#include "operation.h"

enum {
	PATIENCE = 2000000000, /* nanoseconds for which an exec may wait for the daemon */
	CLOCK_TICK = 10000000, /* by which a file's times may lag */
};

/* By cgroup. */
MAP(containers, LRU_HASH, 4096, 0, u64, struct container);

static enum step try_slot(u32 round, u32 *number)
{
	struct counters *count = slot_of(&counters, 0);

	if (!count)
		return DONE;
	u32 next = __sync_fetch_and_add(&count->last_instance, 1) + 1;
	struct agent *agent = agent_at(next);

	if (!agent || __sync_val_compare_and_swap(&agent->taken, 0, next))
		return AGAIN;
	*number = next;
	return DONE;
}

/* Returns a new instance's number, or 0 if no slot is free. */
GLOBAL int take_slot(void)
{
	u32 number = 0;

	bpf_loop(MAX_AGENTS, try_slot, &number, 0);
	return number;
}

/* The daemon takes its slots this way too, since it can't write to a map atomically. */
SEC("syscall") int reserve(u32 *number)
{
	*number = take_slot();
	return 0;
}

INLINE enum turn wait_for_daemon(u64 deadline)
{
	const struct counters *count = slot_of(&counters, 0);

	if (!count || !count->answerer || bpf_ktime_get_boot_ns() >= deadline)
		return GO;
	return interrupt() ? WAIT : GO;
}

INLINE void scan_key(struct scratch *s, const struct tables *t, enum key key,
		     const struct name *name)
{
	scan(&s->matches, t, name, column_of(t, t->starts[AUTOMATON_SELECTOR], key), name->start);
}

/* Leaves in s->matches what the process and its new program meet, and the program in s->target. */
GLOBAL int scan_process(struct scratch *s, const struct tables *t, u64 file, u64 invoked)
{
	if (!s || !t)
		return 0;
	struct name *name = &s->spare;

	clear_matches(&s->matches);
	if (resolve(s, &s->target, PEEK(struct file, file, f_path.mnt),
		    PEEK(struct file, file, f_path.dentry)))
		scan_key(s, t, KEY_PROGRAM, &s->target);
	s->matches.marks = ONLY_RESTRICTIVE;
	if (name_invoked(s, invoked))
		scan_key(s, t, KEY_PROGRAM, &s->second);
	s->matches.marks = 0;
	name_cgroup(s, name);
	scan_key(s, t, KEY_UNIT, name);
	scan_key(s, t, KEY_CGROUP, name);
	*(u32 *)name->bytes = __builtin_bswap32(bpf_get_current_uid_gid());
	name->start = 0;
	name->end = sizeof(u32);
	scan_key(s, t, KEY_USER, name);
	return 0;
}

GLOBAL int is_bound(u32 instance, u32 print)
{
	const struct agent *agent = instance ? agent_at(instance) : NULL;

	for (u32 i = 0; agent && i < MAX_BINDINGS && i < agent->binding_count; i++)
		if (agent->bindings[i].selector == print)
			return 1;
	return 0;
}

static enum step meet_step(u32 round, struct judging *j)
{
	struct scratch *s = j->s;
	struct selecting *found = &s->selecting;
	u32 item, marks;

	if (!next_item(s, j->t, &s->matches, &item, &marks))
		return DONE;
	u64 index = below(item >> KEY_BITS, MAX_SELECTORS), *met = &s->progress[index];
	const struct selector *selector = &j->t->selectors[index];

	if (item == NO_ITEM || (marks && selector->role > ROLE_GOVERN))
		return AGAIN;
	if (*met >> 8 != s->clock)
		*met = s->clock << 8;
	*met |= 1 << below(item, 1 << KEY_BITS);
	if ((u8)*met != selector->needs)
		return AGAIN;
	found->roles |= 1 << selector->role;
	if (selector->role == ROLE_GOVERN && index < found->known)
		found->known = index;
	if (selector->role != ROLE_SELECT || is_bound(s->instance, selector->print) ||
	    (found->spared && !(selector->needs & 1 << KEY_PROGRAM)))
		return AGAIN;
	s->matches.overflowed |= enlist(&found->chosen, index) < 0;
	return AGAIN;
}

/* Finds the selectors of which s->matches meets every key. Returns their roles. */
GLOBAL int meet(struct scratch *s, const struct tables *t, u32 spared)
{
	if (!s || !t)
		return 0;
	struct judging judging = {s, t};

	s->selecting = (struct selecting){.spared = spared, .known = MAX_SELECTORS};
	s->clock++;
	for_each_item(s, meet_step, &judging);
	return s->selecting.roles;
}

/* Makes the working directory the instance's workspace, unless it is too wide for one. Returns the
 * key to it, or 0. */
INLINE u32 keep_workspace(struct scratch *s, const struct tables *t, u32 instance)
{
	if (!resolve_path(s, &s->spare, &bpf_get_current_task_btf()->fs->pwd))
		return 0;
	struct text *workspace = (void *)s->text;

	clear_matches(&s->matches);
	scan_key(s, t, KEY_DIRECTORY, &s->spare);
	if (s->matches.count)
		return 0;
	workspace->length = length_of(&s->spare);
	bpf_probe_read_kernel(workspace->bytes, below(workspace->length, MAX_PATH),
			      text_of(&s->spare));
	return bpf_map_update_elem(&workspaces, &instance, workspace, 0) ? 0 : instance;
}

static enum step bind_step(u32 round, struct judging *j)
{
	const struct selecting *found = &j->s->selecting;
	struct agent *agent = agent_at(found->instance);
	const struct selector *selector = &j->t->selectors[below(
		found->chosen.rules[below(round, MAX_LISTED)], MAX_SELECTORS)];

	if (agent)
		agent->bindings[below(agent->binding_count++, MAX_BINDINGS)] =
			(struct binding){selector->profile, found->workspace, selector->print};
	return AGAIN;
}

/* Returns whether the current process now has the tag. */
INLINE int join(u32 instance)
{
	struct tag first = {instance, TAG_TAINTED, bpf_ktime_get_boot_ns()};
	struct tag *tag = bpf_task_storage_get(&tags, bpf_get_current_task_btf()->group_leader,
					       &first, STORAGE_CREATE);

	if (tag)
		tag->instance = instance;
	return tag != NULL;
}

/* Makes the current process an instance of the chosen selectors, below s->instance if there is one.
 * Returns whether it could. */
INLINE int found_instance(struct scratch *s, const struct tables *t)
{
	struct counters *count = slot_of(&counters, 0);

	if (!count || s->matches.overflowed)
		return 0;
	struct selecting *found = &s->selecting;
	struct agent *parent = s->instance ? agent_at(s->instance) : NULL;
	struct judging judging = {s, t};

	if (parent && (parent->lineage[MAX_LINEAGE - 1] ||
		       parent->binding_count + found->chosen.count > MAX_BINDINGS))
		return 0;
	u32 number = found->instance = take_slot();
	struct agent *agent = agent_at(number);
	const u32 heritage = sizeof *agent - __builtin_offsetof(struct agent, view);

	if (!number || !agent)
		return 0;
	u64 now = bpf_ktime_get_boot_ns();

	if (parent) {
		__sync_fetch_and_add(&parent->forks, 1); /* or it could be taken for finished */
		bpf_probe_read_kernel(&agent->view, heritage, &parent->view);
	} else {
		__builtin_memset(&agent->view, 0, heritage);
		agent->view = s->walk.view;
		agent->started = count->boot_time + now - CLOCK_TICK;
	}
	for (int i = 0; i < MAX_LINEAGE; i++) {
		if (!agent->lineage[i]) {
			agent->lineage[i] = number;
			break;
		}
	}
	agent->birth = (struct birth){now, pid_of(bpf_get_current_task_btf()),
				      bpf_get_current_uid_gid(), found->chosen.count, 1};
	found->workspace = keep_workspace(s, t, number);
	bpf_loop(found->chosen.count, bind_step, &judging, 0);
	if (!join(number)) {
		bpf_map_delete_elem(&workspaces, &number);
		return agent->taken = 0;
	}
	__sync_lock_test_and_set(&agent->instance, number);
	__sync_fetch_and_add(&count->selected, 1);
	notify(PLEA_NEWCOMER, agent->birth.pid);
	return 1;
}

/* Only the daemon can learn whose a container is. Its answer then serves every later entry. */
GLOBAL int enter_container(void)
{
	u64 cgroup = bpf_get_current_cgroup_id();
	const struct container *known = bpf_map_lookup_elem(&containers, &cgroup);
	u32 instance = known ? known->instance : 0;
	const struct agent *agent = agent_at(instance);

	if (known && !instance)
		return wait_for_daemon(known->deadline);
	if (instance && agent && agent->instance == instance)
		return join(instance) ? GO : STOP;
	struct container unknown = {bpf_ktime_get_boot_ns() + PATIENCE};

	bpf_map_update_elem(&containers, &cgroup, &unknown, 0);
	notify(PLEA_CONTAINER, pid_of(bpf_get_current_task_btf()));
	return wait_for_daemon(unknown.deadline);
}

INLINE enum turn choose(struct scratch *s, const struct tables *t, u64 file, u64 invoked)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct tag *tag = current_tag();
	const struct agent *agent = tag ? living_agent(tag) : NULL;
	struct selecting *found = &s->selecting;

	if (tag && !agent)
		return GO; /* to be refused */
	s->instance = agent ? agent->instance : 0;
	s->walk.view =
		agent ? agent->view
		      : PEEK(struct mnt_namespace, address_of(task->nsproxy->mnt_ns), ns.inum);
	scan_process(s, t, file, invoked);
	u32 roles = meet(s, t, 0);

	if (!tag && address_of(task->fs->root.dentry) == host.root) {
		/* A runtime, or systemd, has yet to set the workload up. */
		if (roles & (1 << ROLE_LAUNCHER | 1 << ROLE_CONTAINER))
			meet(s, t, 1);
	} else if (!tag && roles & 1 << ROLE_CONTAINER && t->features & FEATURE_PODS) {
		int turn = enter_container();

		if (turn != GO)
			return turn;
		if ((tag = current_tag()))
			s->instance = tag->instance;
	}
	if (!tag && !found->chosen.count && roles & 1 << ROLE_GOVERN && !(roles & 1 << ROLE_IGNORE))
		enlist(&found->chosen, found->known);
	return !found->chosen.count || found_instance(s, t) ? GO : STOP;
}

/* For an exec of `file` by the name `invoked`, before it is judged. Returns an enum turn. */
GLOBAL int apply_selectors(u64 file, u64 invoked)
{
	const struct tables *t = current_tables();

	if (!t || !(t->features & FEATURE_SELECTORS))
		return GO;
	struct scratch *s = slot_of(&scratches, claim_scratch());
	enum turn turn = s ? choose(s, t, file, invoked) : STOP;

	if (s)
		release(s);
	if (turn == STOP)
		count_lost_event();
	const struct tag *tag = current_tag();
	const struct agent *agent = tag ? agent_at(tag->instance) : NULL;

	/* The daemon knows of quarantines, and of the resolvers in a new view. */
	if (turn == GO && agent && agent->birth.unseen)
		return wait_for_daemon(agent->birth.time + PATIENCE);
	return turn;
}

/* A process can also come to match without an exec. That one is left to the daemon. */
INLINE void notice_change(struct task_struct *task)
{
	const struct tables *t = current_tables();

	if (t && t->features & FEATURE_SELECTORS)
		notify(PLEA_CHANGED, pid_of(task));
}

SEC("tp_btf/cgroup_attach_task") int after_move(u64 *ctx)
{
	notice_change(ARG(2));
	return 0;
}

NOTICE(task_fix_setuid)
{
	const struct cred *new = ARG(0), *old = ARG(1);

	if (new->uid.val != old->uid.val)
		notice_change(bpf_get_current_task_btf());
	return 0;
}
