/* Allows a read without naming the file. Two reads that match the same rules have the same verdict,
 * and what a file matches follows from its directory's place and its own last name. */
#pragma once
#include "directories.h"
#include "operation.h"

enum { KNOWN_PLACES = 1 << 14, EVERY_AUTOMATON = (1 << PATH_AUTOMATA) - 1 };

/* Where a directory leaves the automata, for one agent's reads. */
struct place {
	u32 states[PATH_AUTOMATA];
	u16 needed; /* a bit for each of those in which a rule on these reads may yet match */
	u16 length; /* of its path; MAX_PATH or more if its entries must be named in full */
	u64 matches_print;
	u64 weight; /* of the workspaces in which a rule may yet match */
};

/* The seal covers the key and the words, so a reader can tell if it saw half an entry. */
struct sealed_place {
	u64 words[sizeof(struct place) / sizeof(u64)];
	u64 seal;
};

MAP(places, ARRAY, KNOWN_PLACES, 0, u32, struct sealed_place);

INLINE u64 alike_print(const struct operation *o, u64 matches_print)
{
	return mix(~operation_print(o), matches_print);
}

/* Copies a place, and returns the seal of the copy. */
INLINE u64 copy_place(u64 print, void *to, const void *from)
{
	typedef u64 __attribute__((may_alias)) word;

	for (int i = 0; i < sizeof(struct place) / sizeof(word); i++)
		print = mix(print, ((word *)to)[i] = ((const volatile word *)from)[i]);
	return print;
}

INLINE int recall_place(struct place *place, u64 print)
{
	const struct sealed_place *known = slot_of(&places, print % KNOWN_PLACES);

	if (print && known && copy_place(print, place, known->words) == known->seal)
		return 1;
	*place = (struct place){.length = MAX_PATH};
	return 0;
}

INLINE void survey_workspace(struct scratch *s, const struct tables *t, struct place *place,
			     u32 key)
{
	struct matches *m = &s->matches;
	int above = scan_workspace(s, t, m, &s->target, key);
	u32 state = m->states[AUTOMATON_WORKSPACE], kept = place->states[AUTOMATON_WORKSPACE];

	/* A place can't tell which of its entries leads into a workspace, nor keep two states. */
	if (above || (state && kept && state != kept))
		place->length = MAX_PATH;
	if (state) {
		place->states[AUTOMATON_WORKSPACE] = state;
		place->weight += m->weight;
	}
}

/* Finds a directory's place from its whole name. */
GLOBAL int survey(struct scratch *s, const struct tables *t, struct place *place, u64 vfsmount,
		  u64 dentry)
{
	if (!s || !t || !place)
		return 0;
	struct matches *m = &s->matches;

	*place = (struct place){.length = MAX_PATH};
	/* Below a directory that the view lacks, an entry may still have a name in it. */
	if (!resolve(s, &s->target, vfsmount, dentry) || s->target.outside)
		return 0;
	s->target.end = MAX_PATH + 1;
	clear_matches(m);
	scan_path(m, t, &s->target);
	place->states[AUTOMATON_ANCHORED] = m->states[AUTOMATON_ANCHORED];
	place->states[AUTOMATON_FLOATING] = m->states[AUTOMATON_FLOATING];
	place->length = length_of(&s->target);
	place->needed = EVERY_AUTOMATON;
#pragma nounroll
	for (u32 i = 0; i < MAX_BINDINGS && i < binding_count(s); i++) {
		const struct binding *binding = take_binding(s, t, i);

		if (binding)
			survey_workspace(s, t, place, binding->workspace);
	}
	place->matches_print = m->print;
	return 0;
}

/* Feeds the name in s->target to the chosen automata. */
GLOBAL int scan_entry(struct scratch *s, const struct tables *t, struct place *place, u32 chosen)
{
	if (!s || !t || !place)
		return 0;
	struct matches *m = &s->matches;

	clear_matches(m);
	for (int i = 0; i < PATH_AUTOMATA; i++) {
		if (i == AUTOMATON_WORKSPACE)
			m->weight = place->weight;
		if (chosen >> i & 1 && place->states[i])
			place->states[i] =
				scan(m, t, &s->target, place->states[i], s->target.start + 1);
	}
	place->matches_print += m->print;
	return 0;
}

/* Moves a place on to one of its entries, whose name ends at `end`. Returns whether it could. */
INLINE int descend(struct operation *o, struct place *place, const struct dentry *entry, u32 end,
		   u32 chosen)
{
	struct scratch *s = o->s;
	u64 length = (u64)place->length + entry->d_name.len + 1;

	if (length >= MAX_PATH)
		return 0;
	place->length = length;
	if (!chosen)
		return 1;
	if (!s)
		return 0;
	begin_path(&s->target);
	s->target.end = end;
	return prepend_entry(s, entry) && !scan_entry(s, o->t, place, chosen);
}

static enum step seek_reader(u32 round, struct judging *j)
{
	struct scratch *s = j->s;
	u32 number, marks;

	if (!next_item(s, j->t, &s->matches, &number, &marks))
		return DONE;
	s->concerned = number != NO_ITEM && layer_for(s, j->t, number) >= 0;
	return again_if(!s->concerned);
}

static enum step seek_in_binding(u32 index, struct judging *j)
{
	struct judging judging = *j;

	if (take_binding(j->s, j->t, index))
		for_each_item(j->s, seek_reader, &judging);
	return again_if(!j->s->concerned);
}

/* Whether a rule on the agent's reads may match beneath a directory that leads to this state. */
INLINE int concerns_reads(struct scratch *s, const struct tables *t, u32 state, u64 agent_print)
{
	u64 yes = mix(agent_print, state), no = ~yes;

	if (is_quiet(yes))
		return 1;
	if (is_quiet(no))
		return 0;
	struct judging judging = {s, t};

	for (int i = 0; i < PATH_AUTOMATA; i++)
		s->spare_matches.states[i] = i ? 0 : state;
	gather_pending(&s->matches, t, &s->spare_matches, 0);
	s->op = OP_READ;
	s->concerned = s->matches.overflowed;
	if (!s->concerned)
		bpf_loop(binding_count(s), seek_in_binding, &judging, 0);
	remember(s->concerned ? yes : no);
	return s->concerned;
}

GLOBAL int narrow(struct scratch *s, const struct tables *t, struct place *place, u64 agent_print)
{
	if (!s || !t || !place)
		return 0;
	for (int i = 0; i < PATH_AUTOMATA; i++)
		if (place->needed >> i & 1 &&
		    !(place->states[i] && concerns_reads(s, t, place->states[i], agent_print)))
			place->needed &= ~(1 << i);
	return 0;
}

/* Finds a directory's place, from its parent's if that is the one given, and remembers it. */
INLINE void enter_directory(struct operation *o, struct place *place, u64 vfsmount,
			    const struct dentry *directory, u64 print)
{
	/* Every automaton, so that the matches are those of a file that is named in full. */
	if (!descend(o, place, directory, MAX_PATH + 1, EVERY_AUTOMATON))
		survey(o->s, o->t, place, vfsmount, address_of(directory));
	if (place->needed)
		narrow(o->s, o->t, place, alike_print(o, host.seed));
	struct sealed_place *known = slot_of(&places, print % KNOWN_PLACES);

	if (known)
		known->seal = copy_place(print, known->words, place);
}

/* Finds a directory's place, climbing up to two levels further for a start. */
INLINE void find_place(struct operation *o, struct place *place, const struct vfsmount *vfsmount,
		       const struct dentry *directory, u64 print, u64 base)
{
	const struct dentry *parent = directory->d_parent;
	u64 second = holder_print(base, vfsmount, directory, parent), mount = address_of(vfsmount);

	o->s->instance = o->agent->instance;
	o->s->walk.view = o->agent->view;
	if (second && !recall_place(place, second)) {
		const struct dentry *grandparent = parent->d_parent;
		u64 third = holder_print(base, vfsmount, parent, grandparent);

		if (third && !recall_place(place, third))
			enter_directory(o, place, mount, grandparent, third);
		enter_directory(o, place, mount, parent, second);
	}
	enter_directory(o, place, mount, directory, print);
}

/* Whether more than this name decides: the file is a block device, or has a protected name too. */
INLINE int is_special(const struct inode *inode)
{
	struct link_key link = {};

	consider_links(&link, inode);
	return (inode->i_mode & S_IFMT) == S_IFBLK ||
	       (link.inode && bpf_map_lookup_elem(&links, &link));
}

/* Returns whether a read like this one was allowed, and left nothing to report. `base` stands for
 * the agent and the layout. */
LOCAL int glance(struct operation *o, const struct file *file, u64 base)
{
	const struct vfsmount *vfsmount = file->f_path.mnt;
	const struct dentry *entry = file->f_path.dentry;
	const struct dentry *directory = entry->d_parent;
	u64 print = holder_print(base, vfsmount, entry, directory);
	struct place place;
	int known = recall_place(&place, print);

	/* No place is worth finding for an agent whose reads are recorded. */
	if (!known && (!print || is_internal(address_of(vfsmount)) ||
		       profile_at(o->t, o->agent->bindings[0].profile)->record >> OP_READ & 1))
		return 0;
	struct scratch *s = o->s =
		known && !place.needed ? NULL : slot_of(&scratches, claim_scratch());

	if (s && !known)
		find_place(o, &place, vfsmount, directory, print, base);
	int reached = descend(o, &place, entry, MAX_PATH + 2, place.needed);

	if (s)
		release(s);
	return reached && is_quiet(alike_print(o, place.matches_print)) &&
	       !is_special(file->f_inode);
}
