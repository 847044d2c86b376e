/* Remembers names, so that a file seen before costs one comparison, and its neighbour little more
 * than its last component. */
#pragma once
#include "automata.h"

/* Stands for how names are laid out now: it changes with every rename, mount and rmdir, since a
 * removed directory's memory and inode number may be reused. 0 while a change is under way. */
INLINE u64 layout_print(void)
{
	const struct counters *count = slot_of(&counters, 0);
	u32 renames, mounts;

	if (!count || bpf_probe_read_kernel(&renames, sizeof renames, (void *)host.rename_lock) ||
	    bpf_probe_read_kernel(&mounts, sizeof mounts, (void *)host.mount_lock) ||
	    (renames | mounts) & 1)
		return 0;
	return mix(host.seed + count->removals, (u64)renames << 32 | mounts);
}

/* Adds one file, under one name, to a print. */
INLINE u64 mix_entry(u64 print, u64 vfsmount, const struct dentry *dentry,
		     const struct inode *inode)
{
	print = mix(print, vfsmount);
	print = mix(print, address_of(dentry));
	print = mix(print, address_of(dentry->d_parent) + dentry->d_name.hash);
	return mix(print, inode->i_ino ^ (u64)inode->i_generation << 32);
}

INLINE struct directory *directory_slot(struct scratch *s, u64 print)
{
	return &s->directories[below(print, KNOWN_DIRECTORIES)];
}

/* Scans s->target from `at`, going on from the states in s->matches. */
INLINE void scan_on(struct scratch *s, const struct tables *t, u32 at)
{
	struct matches *m = &s->matches;

	for (int automaton = AUTOMATON_ANCHORED; automaton <= AUTOMATON_FLOATING; automaton++)
		m->states[automaton] = scan(m, t, &s->target, m->states[automaton], at);
	m->shared = m->count;
}

/* Scans the freshly resolved s->target, and remembers where its directory leaves the automata. */
GLOBAL int scan_and_remember(struct scratch *s, const struct tables *t, u64 print, u32 leaf_length)
{
	if (!s || !t)
		return 0;
	struct directory *known = directory_slot(s, print);
	struct matches *m = &s->matches;
	u32 length = length_of(&s->target) - leaf_length - 1;

	if (!print || !s->walk.plain || length >= sizeof known->path) {
		scan_path(m, t, &s->target);
		return 0;
	}
	s->target.end = MAX_PATH - leaf_length;
	scan_path(m, t, &s->target);
	if (m->count <= DIRECTORY_LISTS) {
		known->print = print;
		known->length = length;
		known->count = m->count;
		__builtin_memcpy(known->states, m->states, sizeof known->states);
		__builtin_memcpy(known->lists, m->lists, sizeof known->lists);
		bpf_probe_read_kernel(known->path, below(length, sizeof known->path),
				      text_of(&s->target));
	}
	s->target.end = MAX_PATH + 2;
	scan_on(s, t, MAX_PATH - leaf_length);
	return 0;
}

/* Names and scans a file in a remembered directory. Returns whether it could. */
INLINE int recall(struct scratch *s, const struct tables *t, u64 print, const struct dentry *dentry)
{
	const struct directory *known = directory_slot(s, print);
	struct matches *m = &s->matches;
	struct name *name = &s->target;

	if (!print || known->print != print)
		return 0;
	begin_path(name);
	if (!prepend(name, dentry->d_name.name, dentry->d_name.len))
		return 0;
	u32 leaf = name->start + 1;

	name->start -= known->length;
	bpf_probe_read_kernel(text_of(name), below(known->length, sizeof known->path), known->path);
	m->count = known->count;
	__builtin_memcpy(m->states, known->states, sizeof known->states);
	__builtin_memcpy(m->lists, known->lists, sizeof known->lists);
	scan_on(s, t, leaf);
	return 1;
}

/* Names a file in s->target, and scans it into s->matches. */
INLINE void locate(struct scratch *s, const struct tables *t, u64 layout,
		   const struct vfsmount *vfsmount, const struct dentry *dentry)
{
	const struct dentry *parent = dentry->d_parent;
	u64 print = 0;

	if (layout && vfsmount && address_of(dentry) != address_of(vfsmount->mnt_root) &&
	    address_of(dentry) != address_of(parent))
		print = mix_entry(mix(layout, (u64)t->generation << 32 | s->walk.view),
				  address_of(vfsmount), parent, parent->d_inode);
	clear_matches(&s->matches);
	/* A rename meanwhile could have paired the old directory with the new name. */
	if (recall(s, t, print, dentry) && layout_print() == layout)
		return;
	clear_matches(&s->matches);
	if (resolve(s, &s->target, address_of(vfsmount), address_of(dentry)))
		scan_and_remember(s, t, print, dentry->d_name.len);
	else
		s->matches.overflowed = 1;
}
