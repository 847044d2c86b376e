/* Keeps a trail for each process that might turn out to be an agent, and reports it. */
#pragma once
#include "discovery_clues.h"
#include "identity.h"

enum { MAX_TRAILS = 1 << 16, SIGHTINGS_SIZE = 4 << 20 };

/* By pid, and not in task storage: a packet has no task at hand, and a task with any storage pays
 * for the lookup of a tag in every hook. */
MAP(trails, HASH, MAX_TRAILS, NO_PREALLOC, u32, struct trail);
/* Zeros, to start a value that is too large for the stack. */
MAP(blank, ARRAY, 1, 0, u32, struct trail);

struct {
	SETTING(type, RINGBUF);
	SETTING(max_entries, SIGHTINGS_SIZE);
} sightings SEC(".maps");

/* The same as pid_of(), and cheaper where it can be. */
INLINE u32 key_of(struct task_struct *task)
{
	return host.pid_level ? pid_of(task) : task->tgid;
}

INLINE u64 start_time(struct task_struct *task)
{
	return task->group_leader->start_boottime;
}

INLINE void count_lost_sighting(void)
{
	struct patterns *p = slot_of(&patterns, 0);

	if (p)
		__sync_fetch_and_add(&p->sightings_lost, 1);
}

INLINE int is_opener(u32 pid)
{
	const struct patterns *p = slot_of(&patterns, 0);

	return p && p->openers[below(pid / 8, MAX_PIDS / 8)] >> pid % 8 & 1;
}

GLOBAL int set_opener(u32 pid, int wanted)
{
	struct patterns *p = slot_of(&patterns, 0);

	if (!p)
		return 0;
	u64 *word = (u64 *)&p->openers[below(pid / 64, MAX_PIDS / 64) * 8], bit = 1ull << pid % 64;

	if (wanted)
		__sync_fetch_and_or(word, bit);
	else if (*word & bit)
		__sync_fetch_and_and(word, ~bit);
	return 0;
}

/* Returns the map's copy, or NULL. */
INLINE struct trail *store_trail(u32 pid, const struct trail *trail)
{
	if (!trail || bpf_map_update_elem(&trails, &pid, trail, 0)) {
		count_lost_sighting();
		return NULL;
	}
	return slot_of(&trails, pid);
}

INLINE void drop_trail(u32 pid)
{
	bpf_map_delete_elem(&trails, &pid);
	set_opener(pid, 0);
}

INLINE int is_noteworthy(const struct trail *trail)
{
	return signs_of(&trail->clues) & (SIGN_CONTACT | SIGN_CALL | SIGN_CLAIM) ||
	       has_clues(&trail->clues);
}

/* Tells the daemon, unless the process is like any other. */
GLOBAL int sight(struct trail *trail)
{
	if (!trail || !is_noteworthy(trail))
		return 0;
	set_opener(trail->pid, 1);
	trail->time = bpf_ktime_get_boot_ns();
	if (bpf_ringbuf_output(&sightings, trail, sizeof *trail, 0))
		count_lost_sighting();
	return 0;
}

/* Returns how many bytes it kept, with the NUL. */
INLINE u32 keep_path(u8 *kept, struct name *name)
{
	if (length_of(name) > MAX_KEPT_PATH - 3)
		name->start = MAX_PATH - (MAX_KEPT_PATH - 3);
	u64 size = below(length_of(name) + 2, MAX_KEPT_PATH);

	bpf_probe_read_kernel(kept, size, text_of(name));
	return size;
}

/* Names the current program, as its own mount namespace does. */
INLINE u32 keep_program(struct scratch *s, struct trail *trail)
{
	const struct path *path = &bpf_get_current_task_btf()->mm->exe_file->f_path;

	s->walk.view = view_of(mount_of(address_of(path->mnt)));
	resolve_path(s, &s->target, path);
	return keep_path(trail->program, &s->target);
}

struct climbing {
	struct trail *trail;
	u64 at;
};

static enum step ancestor_step(u32 round, struct climbing *c)
{
	c->at = PEEK(struct task_struct, PEEK(struct task_struct, c->at, real_parent),
		     group_leader);
	u64 pid = PEEK(struct task_struct, c->at, thread_pid);
	int visible = PEEK(struct pid, pid, level) >= host.pid_level;
	u32 number = visible ? number_at((void *)pid, host.pid_level) : 0;

	c->trail->ancestors[below(round, MAX_ANCESTORS)] = number;
	return again_if(number);
}

/* Adds what the daemon could not ask of the current process once it has exited. */
GLOBAL int describe_process(struct trail *trail)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct tag *tag = tag_of(task);

	if (!trail)
		return 0;
	trail->uid = bpf_get_current_uid_gid();
	trail->instance = tag ? tag->instance : 0;
	if (signs_of(&trail->clues) & SIGN_DESCRIBED)
		return 0;
	struct scratch *s = slot_of(&scratches, claim_scratch());

	if (!s)
		return 0;
	struct climbing climbing = {trail, address_of(task)};

	trail->pid = key_of(task);
	trail->start = start_time(task);
	if (!trail->program[0])
		keep_program(s, trail);
	bpf_loop(MAX_ANCESTORS, ancestor_step, &climbing, 0);
	name_cgroup(s, &s->target);
	keep_path(trail->cgroup, &s->target);
	release(s);
	add_signs(&trail->clues, SIGN_DESCRIBED);
	return 0;
}

SEC("tp_btf/sched_process_fork") int notice_fork(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf(), *child = ARG(1);
	struct trail *parent = slot_of(&trails, key_of(task));
	const struct patterns *p = slot_of(&patterns, 0);
	u32 pid = key_of(child);

	if (child->pid != child->tgid)
		return 0;
	struct trail *trail = parent ? store_trail(pid, parent) : NULL;

	if (!parent || !trail)
		return drop_trail(pid), 0;
	if (signs_of(&parent->clues) & SIGN_DESCRIBED && is_noteworthy(parent)) {
		describe_process(parent); /* it may have become an agent, or another user */
		trail->owner = parent->pid;
		trail->branch = pid;
		trail->hops = 0;
	}
	for (int i = 0; p && i < MAX_CLUES / 64; i++)
		trail->clues.words[i] &= p->heritable.words[i];
	trail->shells = trail->shells_since_contact = trail->port = 0;
	set_opener(pid, signs_of(&trail->clues) & SIGN_INTERPRETER);
	return 0;
}

SEC("tp_btf/sched_process_exit") int notice_exit(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();

	if (!task->signal->live.counter)
		drop_trail(key_of(task));
	return 0;
}
