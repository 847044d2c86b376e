/* Renames, links and symlinks. Each is a write, and must not take a file out of a rule's reach, nor
 * put a ready-made tree where the agent may not write. */
#include "operation.h"

#define RENAME_EXCHANGE 2

static const u8 compared_ops[] = {OP_READ, OP_WRITE, OP_EXEC, OP_UNIX_CONNECT};

/* They are made twice where there are marks: with those that the agent has, and with all. */
enum { VIEWPOINTS = 2, COMPARISONS = sizeof compared_ops * VIEWPOINTS };

INLINE u32 action_of(const struct tables *t, u32 rule)
{
	return rule_at(t, rule)->action;
}

INLINE int loses_mark(const struct judging *j, u32 rule, u32 layer)
{
	u64 mark = rule_at(j->t, rule)->mark;

	return mark && mark != j->s->move.kept_mark[below(layer, MAX_LAYERS)];
}

/* What would lose a flag is flagged. No decider can undo a rename, so the rest is refused. */
INLINE void vote_shed(struct scratch *s, const struct tables *t, u32 rule)
{
	vote(s, t, rule, action_of(t, rule) == ACTION_FLAG ? ACTION_FLAG : ACTION_DENY,
	     EVENT_SECOND_NAME);
}

/* Steps through the rules that may match beneath one of the names. Gives a layer of -1 for one
 * that has no say, and tells whether the rule may match in the same way beneath the other. */
INLINE int next_pending(struct judging *j, const struct matches *own, const struct matches *other,
			u32 *rule, int *layer, int *in_both)
{
	struct scratch *s = j->s;
	u32 marks;

	if (!next_item(s, j->t, own, rule, &marks))
		return 0;
	*layer = *rule == NO_ITEM ? -1 : layer_for(s, j->t, *rule);
	if (*layer >= 0 && !conditions_hold(s, rule_at(j->t, *rule)))
		*layer = -1;
	*in_both = *layer >= 0 && holds_list(other, own->lists[below(s->list, MAX_MATCHES)]);
	return 1;
}

static enum step weigh_gained(u32 round, struct judging *j)
{
	struct scratch *s = j->s;
	int layer, in_both;
	u32 rule;

	if (!next_pending(j, &s->move.to_pending, &s->move.from_pending, &rule, &layer, &in_both))
		return DONE;
	if (layer < 0 || in_both || rule > s->best[below(layer, MAX_LAYERS)])
		return AGAIN;
	u32 *floor = &s->move.floor[below(layer, MAX_LAYERS)], action = action_of(j->t, rule);

	if (action < ACTION_DENY) {
		u32 *first = &s->move.first_new[below(layer, MAX_LAYERS)];

		*first = rule < *first ? rule : *first;
		s->move.kept_mark[below(layer, MAX_LAYERS)] &= rule_at(j->t, rule)->mark;
	}
	if (action < action_of(j->t, *floor) ||
	    (action == action_of(j->t, *floor) && rule < *floor))
		*floor = rule;
	if (s->op == OP_WRITE && action != ACTION_ALLOW)
		vote(s, j->t, rule, action > ACTION_DENY ? ACTION_DENY : action, 0);
	return AGAIN;
}

static enum step weigh_left(u32 round, struct judging *j)
{
	struct scratch *s = j->s;
	int layer, in_both;
	u32 rule;

	if (!next_pending(j, &s->move.from_pending, &s->move.to_pending, &rule, &layer, &in_both))
		return DONE;
	u32 floor = s->move.floor[below(layer, MAX_LAYERS)];

	if (layer < 0 || rule >= s->move.from_best[below(layer, MAX_LAYERS)])
		return AGAIN;
	if (action_of(j->t, rule) > action_of(j->t, floor) && (!in_both || floor < rule))
		vote_shed(s, j->t, rule);
	if (loses_mark(j, rule, layer) &&
	    (!in_both || s->move.first_new[below(layer, MAX_LAYERS)] < rule))
		vote(s, j->t, rule, ACTION_DENY, EVENT_SECOND_NAME);
	return AGAIN;
}

static enum step compare_layer(u32 layer, struct judging *j)
{
	struct move *move = &j->s->move;
	u32 before = move->from_best[below(layer, MAX_LAYERS)];

	if (action_of(j->t, before) > action_of(j->t, move->floor[below(layer, MAX_LAYERS)]))
		vote_shed(j->s, j->t, before);
	if (loses_mark(j, before, layer))
		vote(j->s, j->t, before, ACTION_DENY, EVENT_SECOND_NAME);
	return AGAIN;
}

static enum step start_layer(u32 layer, struct judging *j)
{
	struct move *move = &j->s->move;
	u64 at = below(layer, MAX_LAYERS);

	move->floor[at] = move->first_new[at] = j->s->best[at];
	move->kept_mark[at] = rule_at(j->t, j->s->best[at])->mark;
	return AGAIN;
}

/* Compares the two names for one operation by one kind of caller. */
static enum step compare_names(u32 index, struct judging *j)
{
	struct judging judging = *j;
	struct scratch *s = j->s;
	struct move *move = &s->move;

	s->op = compared_ops[below(index / VIEWPOINTS, sizeof compared_ops)];
	s->viewpoint = LISTED_CALLER + index % VIEWPOINTS;
	if (index >= COMPARISONS)
		s->layer_marks = -1;
	if (move->directory && !move->beneath && s->op != OP_READ && s->op != OP_WRITE)
		return AGAIN;
	weigh(s, j->t, &move->from);
	__builtin_memcpy(move->from_best, s->best, sizeof s->best);
	weigh(s, j->t, &s->matches);
	bpf_loop(profile_at(j->t, s->profile)->layers, start_layer, &judging, 0);
	if (move->beneath)
		for_each_item(s, weigh_gained, &judging);
	if (move->symlink)
		return AGAIN;
	if (move->beneath)
		for_each_item(s, weigh_left, &judging);
	bpf_loop(profile_at(j->t, s->profile)->layers, compare_layer, &judging, 0);
	return AGAIN;
}

static enum step compare_binding(u32 index, struct judging *j)
{
	struct scratch *s = j->s;
	const struct tables *t = j->t;
	const struct binding *binding = take_binding(s, t, index);
	struct judging judging = {s, t};
	struct move *move = &s->move;

	if (!binding)
		return AGAIN;
	move->from.count = move->from.shared;
	gather_pending(&move->from_pending, t, &move->from,
		       scan_workspace(s, t, &move->from, &s->second, binding->workspace));
	s->matches.count = s->matches.shared;
	gather_pending(&move->to_pending, t, &s->matches,
		       scan_workspace(s, t, &s->matches, &s->target, binding->workspace));
	if (move->from.overflowed | move->from_pending.overflowed | s->matches.overflowed |
	    move->to_pending.overflowed)
		vote_unresolved(s, t);
	if (move->beneath || move->from.count || s->matches.count)
		bpf_loop(t->features & FEATURE_MARKS ? 2 * COMPARISONS : COMPARISONS, compare_names,
			 &judging, 0);
	return AGAIN;
}

/* Compares s->second, the old name, with s->target: the names themselves, or what is beneath. */
INLINE void compare(struct scratch *s, const struct tables *t, int beneath)
{
	struct judging judging = {s, t};

	s->move.beneath = beneath;
	s->second.end = s->target.end = MAX_PATH + 2 - beneath;
	clear_matches(&s->move.from);
	scan_path(&s->move.from, t, &s->second);
	clear_matches(&s->matches);
	scan_path(&s->matches, t, &s->target);
	bpf_loop(binding_count(s), compare_binding, &judging, 0);
	s->op = OP_WRITE;
}

/* Begins a write to a name, and judges it. */
INLINE int begin_write(struct operation *o, const struct path *directory, struct dentry *entry)
{
	if (!begin(o, OP_WRITE))
		return 0;
	judge_path(o->s, o->t,
		   resolve(o->s, &o->s->target, address_of(directory->mnt), address_of(entry)));
	return 1;
}

/* The kernel allows a rename or link only within one mount. */
INLINE int decide_new_name(struct operation *o, const struct path *directory, struct dentry *old,
			   struct dentry *new)
{
	if (!begin_write(o, directory, new))
		return -EACCES;
	struct scratch *s = o->s;

	if (!resolve(s, &s->second, address_of(directory->mnt), address_of(old)))
		judge_unnamed(s, o->t, 1);
	const struct inode *inode = old->d_inode;
	u32 type = inode ? inode->i_mode & S_IFMT : 0;

	s->move.symlink = 0;
	s->move.directory = type == S_IFDIR;
	compare(s, o->t, 0);
	/* A symlink may lead to a tree, which it puts in place under its new name. */
	s->move.symlink = type == S_IFLNK;
	if (s->move.directory | s->move.symlink)
		compare(s, o->t, 1);
	return finish(o, 0);
}

HOOK(path_rename)
{
	struct tag *tag = current_tag();
	struct operation o;

	if (!tag)
		return 0;
	if (!admit(&o, tag))
		return -EACCES;
	const struct path *directory = ARG(0);
	struct dentry *old = ARG(1), *new = ARG(3);

	int error = -EACCES;

	if (ctx[4] & RENAME_EXCHANGE)
		error = decide_new_name(&o, directory, new, old);
	else if (begin_write(&o, directory, old))
		error = finish(&o, 0);
	return hook_result(error ?: decide_new_name(&o, directory, old, new));
}

HOOK(path_link)
{
	struct tag *tag = current_tag();
	struct operation o;

	if (!tag)
		return 0;
	return admit(&o, tag) ? hook_result(decide_new_name(&o, ARG(1), ARG(0), ARG(2))) : -EACCES;
}

HOOK(path_symlink)
{
	struct tag *tag = current_tag();
	struct dentry *entry = ARG(1);
	struct operation o;

	if (!tag)
		return 0;
	if (!admit(&o, tag) || !begin_write(&o, ARG(0), entry))
		return -EACCES;
	struct scratch *s = o.s;

	/* Compare it with a neighbour whose name no rule spells out. */
	copy_path(&s->second, text_of(&s->target), length_of(&s->target));
	s->second.bytes[below(MAX_PATH - (entry->d_name.len), MAX_PATH)] = 1;
	s->second.bytes[MAX_PATH - 1] = 1;
	s->move.symlink = 1;
	compare(s, o.t, 1);
	return hook_result(finish(&o, 0));
}
