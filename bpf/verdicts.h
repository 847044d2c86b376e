/* From the rules that a name matched to a verdict: the first in each layer, then the strictest. */
#pragma once
#include "facts.h"

enum { MAX_LINK_NAMES = 8 };

struct weighing {
	struct scratch *s;
	const struct tables *t;
	const struct matches *matches;
};

INLINE const struct rule *rule_at(const struct tables *t, u32 number)
{
	return &t->rules[below(number, MAX_RULES)];
}

INLINE const struct profile *profile_at(const struct tables *t, u32 number)
{
	return &t->profiles[below(number, MAX_PROFILES)];
}

INLINE int conditions_hold(struct scratch *s, const struct rule *rule)
{
	u32 needed = (rule->callers ? FACT_CALLER : 0) | (rule->args ? FACT_ARGS : 0);

	if (rule->flags & RULE_SPARES_OWN && s->own_server)
		return 0;
	if (rule->when_marked && !(rule->when_marked & s->layer_marks))
		return 0;
	if (!needed)
		return 1;
	if (s->viewpoint) /* arguments are no boundary, so no second name is refused for them */
		return !rule->args &&
		       (s->viewpoint == LISTED_CALLER) == (rule->callers == CALLERS_LISTED);
	s->wanted |= needed;
	if (needed & ~s->known || (rule->args && globs_matched(s, rule->condition) < rule->args))
		return 0;
	if (!rule->callers)
		return 1;
	int listed = s->listed[below(rule->condition, MAX_CONDITIONS)] == s->began;

	if (listed && (rule->callers == CALLERS_LISTED) == (rule->action == ACTION_ALLOW)) {
		listed = s->trustworthy; /* here, being listed is a privilege */
		s->trusted |= listed;
	}
	return listed == (rule->callers == CALLERS_LISTED);
}

/* The layer of s->profile in which a rule could decide s->op, or -1. */
INLINE int layer_for(const struct scratch *s, const struct tables *t, u32 number)
{
	if (!(rule_at(t, number)->ops >> s->op & 1))
		return -1;
	return profile_at(t, s->profile)->layer_of[below(number, MAX_RULES)] - 1;
}

static enum step weigh_rule(u32 round, struct weighing *w)
{
	struct scratch *s = w->s;
	u32 number, marks;

	if (!next_item(s, w->t, w->matches, &number, &marks))
		return DONE;
	if (number == NO_ITEM)
		return AGAIN;
	const struct rule *rule = rule_at(w->t, number);
	int layer = layer_for(s, w->t, number);
	u32 *best = &s->best[below(layer, MAX_LAYERS)];

	if (layer >= 0 && number < *best && !(marks && rule->action == ACTION_ALLOW) &&
	    conditions_hold(s, rule))
		*best = number;
	return AGAIN;
}

/* Fills s->best with the rule that decides s->op in each layer of s->profile. */
GLOBAL int weigh(struct scratch *s, const struct tables *t, const struct matches *m)
{
	if (!s || !t || !m)
		return 0;
	struct weighing weighing = {s, t, m};
	const u16 *defaults = &profile_at(t, s->profile)->defaults[0][below(s->op, MAX_OPS)];

	for (int layer = 0; layer < MAX_LAYERS; layer++)
		s->best[layer] = defaults[layer * MAX_OPS];
	if (s->no_default)
		for (int layer = 0; layer < MAX_LAYERS; layer++)
			s->best[layer] = NO_RULE;
	if (m->count)
		for_each_item(s, weigh_rule, &weighing);
	return 0;
}

/* Returns the rule's place in the list, or -1 if that is full. */
GLOBAL int enlist(struct rule_list *list, u32 rule)
{
	for (u32 i = 0; list && i < MAX_LISTED; i++) {
		if (i == list->count)
			list->rules[below(list->count++, MAX_LISTED)] = rule;
		if (list->rules[i] == rule)
			return i;
	}
	return -1;
}

/* Adds one layer's verdict to the outcome. Questions are kept apart, since after a yes the other
 * layers' verdicts stand. */
GLOBAL int vote(struct scratch *s, const struct tables *t, u32 rule, u32 action, u32 flags)
{
	if (!s || !t)
		return 0;
	int observes = profile_at(t, s->profile)->mode == MODE_OBSERVE, place = 0;
	struct outcome *outcome = &s->outcome;
	struct verdict *verdict = observes ? &outcome->observed : &outcome->enforced;
	int nameless = verdict->rule == NO_RULE && !(verdict->flags & EVENT_QUARANTINED);

	if (s->op == OP_LOOKUP) { /* the connect that follows asks and marks */
		action = action == ACTION_ASK ? ACTION_ALLOW : action;
	} else if (rule_at(t, rule)->mark && !flags && !s->viewpoint) {
		place = enlist(&outcome->marks, rule);
		if (!observes)
			outcome->enforced_marks |= 1 << below(place, MAX_LISTED);
	}
	if (action == ACTION_REVIEW && !observes)
		place |= enlist(&outcome->reviews, rule);
	if (action == ACTION_ASK && !observes) {
		place |= enlist(&outcome->asks, rule);
		action = ACTION_ALLOW;
	}
	if (place < 0 && action < ACTION_DENY) {
		action = ACTION_DENY;
		flags = EVENT_UNRESOLVED;
	}
	if (action > verdict->action || (action == verdict->action && nameless))
		*verdict = (struct verdict){rule, action, flags | (observes ? EVENT_OBSERVED : 0)};
	return 0;
}

INLINE void vote_unresolved(struct scratch *s, const struct tables *t)
{
	vote(s, t, NO_RULE, ACTION_DENY, EVENT_UNRESOLVED);
}

/* Makes one of the agent's bindings the current one. NULL if it has no say. */
INLINE const struct binding *take_binding(struct scratch *s, const struct tables *t, u32 index)
{
	const struct agent *agent = agent_at(s->instance);

	if (!agent)
		return NULL;
	const struct binding *binding = &agent->bindings[below(index, MAX_BINDINGS)];

	s->profile = binding->profile;
	u32 mode = profile_at(t, s->profile)->mode;

	s->layer_marks = s->marks | (mode == MODE_OBSERVE ? s->observed_marks : 0);
	return mode == MODE_DISABLED ? NULL : binding;
}

INLINE u32 binding_count(const struct scratch *s)
{
	const struct agent *agent = agent_at(s->instance);

	return agent ? agent->binding_count : 0;
}

static enum step vote_layer(u32 layer, struct judging *j)
{
	u32 rule = j->s->best[below(layer, MAX_LAYERS)];

	if (rule != NO_RULE && (!j->s->only_marked || rule_at(j->t, rule)->when_marked))
		vote(j->s, j->t, rule, rule_at(j->t, rule)->action, 0);
	return AGAIN;
}

/* A program earns no allow rule by a name that the agent chose for it. */
INLINE u32 marks_for_target(const struct scratch *s)
{
	return s->op == OP_EXEC && s->target.outside ? ONLY_RESTRICTIVE : 0;
}

static enum step judge_binding(u32 index, struct judging *j)
{
	struct scratch *s = j->s;
	const struct tables *t = j->t;
	const struct binding *binding = take_binding(s, t, index);
	struct judging judging = {s, t};

	if (!binding)
		return AGAIN;
	if (t->workspace_rules && !(s->event.flags & EVENT_ADDRESS)) {
		struct matches *m = &s->matches;

		m->count = m->shared;
		m->marks = marks_for_target(s);
		if (!s->alias)
			scan_workspace(s, t, m, &s->target, binding->workspace);
		m->marks = s->invoked ? ONLY_RESTRICTIVE : 0;
		if (s->alias || s->invoked)
			scan_workspace(s, t, m, &s->second, binding->workspace);
	}
	weigh(s, t, &s->matches);
	const struct profile *profile = profile_at(t, s->profile);

	s->outcome.recorded |= profile->record >> s->op & !s->only_marked;
	bpf_loop(profile->layers, vote_layer, &judging, 0);
	/* What is still unknown leaves the verdict open, and an open verdict is a denial. */
	if (s->matches.overflowed || s->wanted & ~s->known || !profile->layers)
		vote_unresolved(s, t);
	return AGAIN;
}

/* Adds to the outcome what every layer says of s->op, given s->matches and the known facts. */
INLINE void count_votes(struct scratch *s, const struct tables *t)
{
	struct judging judging = {s, t};

	bpf_loop(binding_count(s), judge_binding, &judging, 0);
}

/* The same for the current task, about which more can be found out. */
GLOBAL int judge(struct scratch *s, const struct tables *t)
{
	if (!s || !t)
		return 0;
	s->before = s->outcome;
	count_votes(s, t);
	if (s->wanted & ~s->known & FACT_CALLER && name_caller(s) && match_caller(s, t)) {
		s->known |= FACT_CALLER;
		s->outcome = s->before;
		count_votes(s, t);
	}
	return 0;
}

/* Judges an operation that no rule can match: by the defaults, or as one that can't be resolved. */
INLINE void judge_unnamed(struct scratch *s, const struct tables *t, int unresolved)
{
	clear_matches(&s->matches);
	s->matches.overflowed = unresolved;
	judge(s, t);
}

/* Judges a file that has several links by the index-th of its names that lie under a deny rule.
 * Returns whether it has that many. */
INLINE int judge_link(struct scratch *s, const struct tables *t, u32 index)
{
	s->link.index = index;
	const struct text *path = bpf_map_lookup_elem(&links, &s->link);

	if (!path)
		return 0;
	copy_path(&s->second, path->bytes, path->length);
	clear_matches(&s->matches);
	scan_path(&s->matches, t, &s->second);
	s->alike = 0;
	s->alias = s->no_default = 1;
	judge(s, t);
	s->alias = s->no_default = 0;
	return 1;
}

/* Says that the operation reaches this inode's content, by whichever of its names. */
INLINE void consider_links(struct link_key *link, const struct inode *inode)
{
	if (inode->i_nlink > 1 && (inode->i_mode & S_IFMT) != S_IFDIR) {
		link->inode = inode->i_ino;
		link->device = inode->i_sb->s_dev;
	}
}

INLINE void judge_links(struct scratch *s, const struct tables *t)
{
	for (u32 index = 0; s->link.inode && index < MAX_LINK_NAMES; index++)
		if (!judge_link(s, t, index))
			break;
}

/* Judges s->op on s->target. For an exec, s->second is the path that was invoked. */
INLINE void judge_path(struct scratch *s, const struct tables *t, int resolved)
{
	struct matches *m = &s->matches;

	clear_matches(m);
	m->overflowed = !resolved;
	m->marks = marks_for_target(s);
	scan_path(m, t, &s->target);
	judge(s, t);
	/* Judged apart, since a flag on the invoked path must not hide a denial of the real one. */
	if (s->op == OP_EXEC) {
		m->count = m->shared;
		m->marks = ONLY_RESTRICTIVE;
		scan_path(m, t, &s->second);
		s->invoked = 1;
		judge(s, t);
		s->invoked = 0;
	}
	judge_links(s, t);
}
