/* Remembers names, so that a file seen before costs one comparison, and its neighbour or its
 * neighbour's child little more than its last components. */
#pragma once
#include "automata.h"

/* A sequence lock's count, which is odd during a change, and also if it can't be read. */
INLINE u32 sequence_at(u64 lock)
{
	u32 sequence;

	return bpf_probe_read_kernel(&sequence, sizeof sequence, (void *)lock) ? 1 : sequence;
}

/* Rises when a directory or a mount point moves, and when a directory is removed, since its memory
 * and inode number may be reused. Where moves can't be told apart, every rename counts. */
INLINE u32 directory_changes(void)
{
	const struct counters *count = slot_of(&counters, 0);

	if (!count)
		return 1;
	return 2 * count->directory_changes + (host.sees_moves ? 0 : sequence_at(host.rename_lock));
}

/* Stands for how directories and mounts are laid out now. 0 while a change is under way. */
INLINE u64 layout_print(void)
{
	u32 mounts = sequence_at(host.mount_lock), directories = directory_changes();

	return (mounts | directories) & 1 ? 0 : (u64)mounts << 32 | directories;
}

/* Rises when the entry itself moves, and is odd meanwhile. */
INLINE u32 moves_of(const struct dentry *dentry)
{
	return *(const volatile u32 *)&dentry->d_seq.seqcount.sequence;
}

/* Adds one file, under one name, to a print. */
INLINE u64 mix_entry(u64 print, u64 vfsmount, const struct dentry *dentry, u32 moves,
		     const struct inode *inode)
{
	print = mix(mix(mix(print, moves), vfsmount), address_of(dentry));
	print = mix(print, address_of(dentry->d_parent) + dentry->d_name.hash);
	return mix(print, inode->i_ino ^ (u64)inode->i_generation << 32);
}

INLINE struct directory *directory_slot(struct scratch *s, u64 print)
{
	return &s->directories[below(print, KNOWN_DIRECTORIES)];
}

/* Scans s->target on from s->scanned to `end`, from the states in s->matches. */
INLINE void scan_to(struct scratch *s, const struct tables *t, u32 end)
{
	struct matches *m = &s->matches;

	s->target.end = end;
	for (int automaton = AUTOMATON_ANCHORED; automaton <= AUTOMATON_FLOATING; automaton++)
		if (m->states[automaton])
			m->states[automaton] =
				scan(m, t, &s->target, m->states[automaton], s->scanned);
	m->shared = m->count;
	s->scanned = end;
}

/* Scans up to the last `rest` bytes of s->target, and remembers where that directory leaves the
 * automata. */
GLOBAL int scan_directory(struct scratch *s, const struct tables *t, u64 print, u32 rest)
{
	if (!s || !t)
		return 0;
	struct directory *known = directory_slot(s, print);
	struct matches *m = &s->matches;
	u32 length = length_of(&s->target) - rest;

	if (!print || length >= sizeof known->path || MAX_PATH - rest + 1 < s->scanned)
		return 0;
	scan_to(s, t, MAX_PATH - rest + 1);
	if (m->count > DIRECTORY_LISTS)
		return 0;
	known->print = print;
	known->length = length;
	known->count = m->count;
	known->matches_print = m->print;
	__builtin_memcpy(known->states, m->states, sizeof known->states);
	__builtin_memcpy(known->lists, m->lists, sizeof known->lists);
	bpf_probe_read_kernel(known->path, below(length, sizeof known->path), text_of(&s->target));
	return 0;
}

/* Puts a remembered directory before s->target, and takes up its scan. Returns whether that is the
 * name: a rename meanwhile could have paired the old directory with a new entry. */
GLOBAL int recall(struct scratch *s, u64 print, u32 renames)
{
	if (!s || sequence_at(host.rename_lock) != renames)
		return 0;
	const struct directory *known = directory_slot(s, print);
	struct matches *m = &s->matches;
	struct name *name = &s->target;

	s->scanned = name->start + 1;
	name->start -= known->length;
	bpf_probe_read_kernel(text_of(name), below(known->length, sizeof known->path), known->path);
	m->count = known->count;
	m->print = known->matches_print;
	__builtin_memcpy(m->states, known->states, sizeof known->states);
	__builtin_memcpy(m->lists, known->lists, sizeof known->lists);
	return 1;
}

/* Of the directory that holds an entry; 0 if the entry is at the top of its mount. Take it before
 * the holder's name or parent, so that a move in between outdates it. */
INLINE u64 holder_print(u64 base, const struct vfsmount *vfsmount, const struct dentry *entry,
			const struct dentry *holder)
{
	u32 moves = moves_of(holder);

	if (address_of(entry) == address_of(vfsmount->mnt_root) ||
	    address_of(entry) == address_of(holder) || moves & 1)
		return 0;
	return mix_entry(base, address_of(vfsmount), holder, moves, holder->d_inode);
}

INLINE int is_known(struct scratch *s, u64 print)
{
	return print && directory_slot(s, print)->print == print;
}

INLINE int prepend_entry(struct scratch *s, const struct dentry *entry)
{
	return prepend(&s->target, entry->d_name.name, entry->d_name.len);
}

/* Names a file in s->target, and scans it into s->matches. It remembers directories by cutting a
 * file's name short, which any rename could spoil. */
INLINE void locate(struct scratch *s, const struct tables *t, u64 layout,
		   const struct vfsmount *vfsmount, const struct dentry *dentry)
{
	u32 renames = sequence_at(host.rename_lock);
	const struct dentry *parent = dentry->d_parent;
	struct matches *m = &s->matches;
	u64 base =
		mix(mix(mix(host.seed, renames), layout), (u64)t->generation << 32 | s->walk.view);

	s->parent = layout && vfsmount && !(renames & 1)
			    ? holder_print(base, vfsmount, dentry, parent)
			    : 0;
	clear_matches(m);
	begin_path(&s->target);
	if (is_known(s, s->parent) && prepend_entry(s, dentry) && recall(s, s->parent, renames))
		return scan_to(s, t, MAX_PATH + 2);
	s->grandparent =
		s->parent && vfsmount ? holder_print(base, vfsmount, parent, parent->d_parent) : 0;
	begin_path(&s->target);
	if (!(is_known(s, s->grandparent) && prepend_entry(s, dentry) && prepend_entry(s, parent) &&
	      recall(s, s->grandparent, renames))) {
		if (!resolve(s, &s->target, address_of(vfsmount), address_of(dentry))) {
			m->overflowed = 1;
			return;
		}
		m->states[AUTOMATON_ANCHORED] = t->starts[AUTOMATON_ANCHORED];
		m->states[AUTOMATON_FLOATING] = t->starts[AUTOMATON_FLOATING];
		s->scanned = s->target.start;
		/* Below a directory that the view lacks, an entry may still have a name in it. */
		if (s->target.outside || !s->walk.plain)
			s->parent = 0;
		else if (s->walk.plain > 1)
			scan_directory(s, t, s->grandparent,
				       parent->d_name.len + dentry->d_name.len + 2);
	}
	scan_directory(s, t, s->parent, dentry->d_name.len + 1);
	scan_to(s, t, MAX_PATH + 2);
}
