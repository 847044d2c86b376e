/* Names a file as the agent's view of mounts does, whichever mount it was reached through. */
#pragma once
#include "scratch.h"

enum {
	MAX_COMPONENT = 1024,
	MAX_WALK = 1 << 14,
	MAX_SEARCH = 1 << 20,
};

struct naming {
	struct walk *walk;
	struct name *name;
};

INLINE void begin_path(struct name *name)
{
	name->start = MAX_PATH;
	name->end = MAX_PATH + 2;
	name->outside = 0;
	name->bytes[MAX_PATH] = '/';
	name->bytes[MAX_PATH + 1] = 0;
}

INLINE u32 length_of(const struct name *name)
{
	return MAX_PATH - name->start;
}

INLINE u8 *text_of(struct name *name)
{
	return &name->bytes[below(name->start, MAX_PATH)];
}

/* Puts "/component" before a path. Returns whether it fit. */
INLINE int prepend(struct name *name, const void *component, u32 length)
{
	if (length >= MAX_COMPONENT || length + 1 >= name->start)
		return 0;
	name->start -= length + 1;
	u8 *slash = text_of(name);

	*slash = '/';
	return !bpf_probe_read_kernel(slash + 1, below(length, MAX_COMPONENT), component);
}

/* One round either tries the filesystem's next mount, or climbs towards that mount's root. */
static enum step search_step(u32 round, struct naming *naming)
{
	struct walk *w = naming->walk;

	if (!w->candidate)
		return DONE;
	if (!w->ancestor && view_of(w->candidate) == w->view) {
		w->candidate_root = PEEK(struct mount, w->candidate, mnt.mnt_root);
		w->ancestor = w->dentry;
	}
	if (w->ancestor) {
		if (w->ancestor == w->candidate_root) {
			w->in_view = 1;
			return DONE;
		}
		u64 parent = PEEK(struct dentry, w->ancestor, d_parent);

		w->ancestor = parent == w->ancestor ? 0 : parent;
	}
	if (!w->ancestor)
		w->candidate = next_mount(w->sb, w->candidate);
	return AGAIN;
}

/* Makes w->mount one of the view's mounts that holds w->dentry, if there is one. Returns whether
 * the walk can go on. */
GLOBAL int enter_mount(struct walk *w, struct name *name)
{
	if (!w || !name)
		return 0;
	if (!w->in_view && w->mount && view_of(w->mount) == w->view)
		w->in_view = 1;
	if (!w->in_view) {
		struct naming naming = {w, name};

		w->sb = PEEK(struct dentry, w->dentry, d_sb);
		w->candidate = first_mount(w->sb);
		w->ancestor = 0;
		bpf_loop(MAX_SEARCH, search_step, &naming, 0);
		if (w->in_view) {
			w->mount = w->candidate;
		} else if (w->candidate) {
			return 0;
		} else {
			u64 magic = PEEK(struct super_block, w->sb, s_magic);

			name->outside = 1;
			/* A fresh proc or sysfs shows the kernel's files, wherever it is put. */
			if (!w->mount || magic == PROC_MAGIC || magic == SYSFS_MAGIC) {
				w->mount = 0;
				w->root = PEEK(struct super_block, w->sb, s_root);
				return 1;
			}
		}
	}
	w->root = PEEK(struct mount, w->mount, mnt.mnt_root);
	return 1;
}

INLINE enum step leave_mount(struct walk *w, struct name *name)
{
	w->crossed = 1;
	if (!w->mount) {
		u64 magic = PEEK(struct super_block, w->sb, s_magic);

		if (magic == PROC_MAGIC)
			w->resolved = prepend(name, "proc", 4);
		else
			w->resolved = magic != SYSFS_MAGIC || prepend(name, "sys", 3);
		return DONE;
	}
	u64 parent = PEEK(struct mount, w->mount, mnt_parent);

	if (parent == w->mount) {
		/* One of the view's mounts has no parent only if it is the root, or is gone. */
		w->resolved = !w->in_view || view_of(parent) == w->view;
		return DONE;
	}
	w->dentry = PEEK(struct mount, w->mount, mnt_mountpoint);
	w->mount = parent;
	return again_if(parent && enter_mount(w, name));
}

static enum step walk_step(u32 round, struct naming *naming)
{
	struct walk *w = naming->walk;
	struct name *name = naming->name;
	struct dentry *copy = (void *)w->head;

	if (w->dentry == w->root)
		return leave_mount(w, name);
	if (bpf_probe_read_kernel(w->head, sizeof w->head, (void *)w->dentry))
		return DONE;
	u32 start = name->start, sequence = copy->d_seq.seqcount.sequence;
	u64 parent = (u64)copy->d_parent;
	int fits = prepend(name, copy->d_name.name, copy->d_name.len);

	if (sequence & 1 || sequence != PEEK(struct dentry, w->dentry, d_seq.seqcount.sequence)) {
		name->start = start; /* it was renamed meanwhile */
		return AGAIN;
	}
	if (!fits)
		return DONE;
	if (parent == w->dentry) {
		/* A memfd has no directory. Any other such file has lost its place. */
		w->resolved =
			name->outside && PEEK(struct mount, w->mount, mnt_ns) == INTERNAL_NAMESPACE;
		return DONE;
	}
	w->dentry = parent;
	w->plain += !w->crossed;
	return AGAIN;
}

/* Puts a file's path before the name. Returns whether it could be named. `vfsmount` is 0 where a
 * hook does not give one. */
GLOBAL int prepend_path(struct scratch *s, struct name *name, u64 vfsmount, u64 dentry)
{
	if (!s || !name)
		return 0;
	struct naming naming = {&s->walk, name};

	s->walk.mount = vfsmount ? mount_of(vfsmount) : 0;
	s->walk.dentry = dentry;
	s->walk.in_view = s->walk.resolved = s->walk.plain = s->walk.crossed = 0;
	if (!enter_mount(&s->walk, name))
		return 0;
	bpf_loop(MAX_WALK, walk_step, &naming, 0);
	return s->walk.resolved;
}

INLINE int resolve(struct scratch *s, struct name *name, u64 vfsmount, u64 dentry)
{
	begin_path(name);
	return prepend_path(s, name, vfsmount, dentry);
}

INLINE int resolve_path(struct scratch *s, struct name *name, const struct path *path)
{
	return resolve(s, name, address_of(path->mnt), address_of(path->dentry));
}

INLINE int resolve_caller(struct scratch *s)
{
	return resolve_path(s, &s->spare, &bpf_get_current_task_btf()->mm->exe_file->f_path);
}

/* Takes a path that is already text. */
INLINE int copy_path(struct name *name, const void *path, u32 length)
{
	begin_path(name);
	if (length >= MAX_PATH)
		return 0;
	name->start = MAX_PATH - length;
	return !bpf_probe_read_kernel(text_of(name), below(length, MAX_PATH), path);
}

/* Copies s->spare to s->second from its end, leaving out "." and what ".." cancels. */
static enum step tidy_step(u32 round, struct scratch **held)
{
	struct scratch *s = *held;
	struct tidying *tidying = &s->tidying;
	const u8 *slash = &s->spare.bytes[below(--tidying->at, MAX_PATH)];

	if (*slash != '/')
		return AGAIN;
	u32 length = tidying->component_end - tidying->at - 1;

	tidying->component_end = tidying->at;
	if (length == 0 || (length == 1 && slash[1] == '.'))
		return AGAIN;
	if (length == 2 && slash[1] == '.' && slash[2] == '.')
		tidying->skip++;
	else if (tidying->skip)
		tidying->skip--;
	else
		prepend(&s->second, slash + 1, length);
	return AGAIN;
}

/* Puts the path by which a program was invoked in s->second. Returns whether it fit. */
GLOBAL int name_invoked(struct scratch *s, u64 path)
{
	if (!s)
		return 0;
	struct scratch *held = s;
	struct name *raw = &s->spare;
	long size = bpf_probe_read_kernel_str(s->second.bytes, MAX_PATH, (void *)path);
	int fits = size > 0 && copy_path(raw, s->second.bytes, size - 1);

	if (fits && s->second.bytes[0] != '/') {
		const struct path *cwd = &bpf_get_current_task_btf()->fs->pwd;

		/* If the directory has no name, the rest still meets the patterns that float. */
		if (prepend(raw, "", 0))
			prepend_path(s, raw, address_of(cwd->mnt), address_of(cwd->dentry));
	}
	begin_path(&s->second);
	s->tidying = (struct tidying){MAX_PATH, MAX_PATH, 0};
	bpf_loop(length_of(raw), tidy_step, &held, 0);
	return fits;
}

static enum step cgroup_step(u32 round, struct naming *naming)
{
	struct walk *w = naming->walk;
	u64 name = PEEK(struct kernfs_node, PEEK(struct cgroup, w->cgroup, kn), name);
	long size = bpf_probe_read_kernel_str(naming->name->bytes + MAX_PATH + 2, MAX_COMPONENT,
					      (void *)name); /* only to measure it */

	w->cgroup = PEEK(struct cgroup, w->cgroup, self.parent);
	return again_if(w->cgroup && size > 0 && prepend(naming->name, (void *)name, size - 1));
}

/* Of the current task, from the top of the unified hierarchy. */
GLOBAL int name_cgroup(struct scratch *s, struct name *name)
{
	if (!s || !name)
		return 0;
	struct naming naming = {&s->walk, name};

	begin_path(name);
	s->walk.cgroup = address_of(bpf_get_current_task_btf()->cgroups->dfl_cgrp);
	bpf_loop(MAX_WALK, cgroup_step, &naming, 0);
	return 0;
}

/* Pipes and memfds are no one's files, and an overlay's layers were judged by the overlay's name.
 */
INLINE int is_internal(u64 vfsmount)
{
	return PEEK(struct mount, mount_of(vfsmount), mnt_ns) == INTERNAL_NAMESPACE;
}
