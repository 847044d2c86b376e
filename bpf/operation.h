/* The frame around every hook: begin an agent's operation, then report it and act on the verdict.
 */
#pragma once
#include "holds.h"

struct operation {
	struct tag *tag;
	struct agent *agent;
	const struct tables *t;
	struct scratch *s;
	u64 marks, observed_marks;
};

INLINE int take_tables(struct operation *o)
{
	o->t = current_tables();
	o->marks = o->observed_marks = 0;
	if (!o->t)
		return 0;
	if (!(o->t->features & FEATURE_MARKS))
		return 1;
	u32 first = o->agent->lineage[0];
	const struct agent *root = first == o->agent->instance ? o->agent : agent_at(first);

	if (root) {
		o->marks = root->marks;
		o->observed_marks = root->observed_marks;
	}
	return 1;
}

/* Returns whether the tagged process may be judged at all; if not, the hook refuses. */
INLINE int admit(struct operation *o, struct tag *tag)
{
	o->tag = tag;
	o->agent = living_agent(tag);
	return o->agent && take_tables(o);
}

INLINE void clear_outcome(struct scratch *s)
{
	s->outcome.enforced = s->outcome.observed = (struct verdict){NO_RULE};
	if (s->quarantined)
		s->outcome.enforced = (struct verdict){NO_RULE, ACTION_DENY, EVENT_QUARANTINED};
	s->outcome.recorded = s->outcome.enforced_marks = 0;
	s->outcome.reviews.count = s->outcome.asks.count = s->outcome.marks.count = 0;
}

/* Returns whether there was scratch to work in; if not, the hook refuses. */
INLINE int begin(struct operation *o, enum op op)
{
	struct scratch *s = o->s = slot_of(&scratches, claim_scratch());

	if (!s) {
		count_lost_event();
		return 0;
	}
	s->began = ++s->clock;
	s->instance = o->agent->instance;
	s->root = o->agent->lineage[0];
	s->marks = o->marks;
	s->observed_marks = o->observed_marks;
	s->stage = s->unholdable = s->irrevocable = s->only_marked = 0;
	s->walk.view = o->agent->view;
	s->op = op;
	s->link.inode = s->alike = 0;
	s->known = s->wanted = s->viewpoint = s->trusted = s->own_server = 0;
	s->alias = s->no_default = s->unrecorded = 0;
	s->caller.given = 0;
	s->quarantined = o->agent->holds & HOLD_QUARANTINE && op != OP_READ;
	clear_outcome(s);
	s->event.args_length = s->event.flags = 0;
	s->target.start = s->target.end = MAX_PATH;
	return 1;
}

/* Marks are never cleared, so this changes whenever the tree gains one. */
INLINE u64 marks_print(const struct operation *o)
{
	return o->marks + o->observed_marks;
}

INLINE u64 operation_print(const struct operation *o)
{
	u64 changes = o->t->generation + o->agent->epoch; /* both only rise */

	return mix(mix(host.seed, marks_print(o)), changes << 32 | o->agent->instance);
}

INLINE u64 *quiet_slot(u64 print)
{
	return slot_of(&quiet, print % QUIET_SIZE);
}

/* A print of 0 stands for an operation that can't be remembered. */
INLINE int is_quiet(u64 print)
{
	u64 *slot = quiet_slot(print);

	return slot && print && *slot == print;
}

INLINE int is_refused(const struct scratch *s)
{
	return s->outcome.enforced.action >= ACTION_DENY;
}

INLINE void remember(u64 print)
{
	u64 *slot = quiet_slot(print);

	if (slot && print)
		*slot = print;
}

/* Asks, reports and marks, as the outcome says. Returns the hook's result. */
INLINE int finish(struct operation *o, u64 print)
{
	struct scratch *s = o->s;
	const struct outcome *outcome = &s->outcome;

	/* A tracer that came meanwhile set its flag first, or will see ours. */
	if (s->trusted && __sync_fetch_and_or(&o->tag->flags, TAG_TRUSTED) & TAG_TAINTED)
		vote_unresolved(s, o->t);
	if (outcome->asks.count | outcome->marks.count && !is_refused(s)) {
		describe(s, o->t);
		if (outcome->asks.count && !s->unrecorded && consult(s) == WAIT)
			return release(s), -ERESTARTNOINTR;
		if (outcome->asks.count && s->unrecorded && !is_refused(s))
			refuse(s, 0);
		print = outcome->asks.count ? 0 : print;
	}
	if (s->stage == STAGE_EARLY && !is_refused(s))
		return release(s), 0;
	if (s->irrevocable && outcome->enforced.action == ACTION_DENY)
		s->outcome.enforced.action = ACTION_KILL;
	u32 action = outcome->enforced.action;
	int settled = action < ACTION_DENY;

	if (is_worth_reporting(s, o->t)) {
		describe(s, o->t);
		settled = report(s);
	}
	if (outcome->marks.count && action < ACTION_DENY)
		set_marks(s, o->t);
	if (settled && !s->wanted && print) {
		remember(print);
		remember(s->alike);
	}
	release(s);
	if (action == ACTION_KILL_AGENT)
		doom(o->agent->instance);
	if (action >= ACTION_KILL)
		bpf_send_signal(SIGKILL);
	return action >= ACTION_DENY ? -EACCES : 0;
}

/* Decides an operation that only a layer's default speaks of. The words are its target. */
#define GUARD(tag, op, words) guard(tag, op, words, sizeof words - 1)
INLINE int guard(struct tag *tag, enum op op, const char *words, u32 length)
{
	struct operation o;

	if (!admit(&o, tag) || !begin(&o, op))
		return -EACCES;
	o.s->unrecorded = !length; /* there are no words for what is not worth a record */
	copy_path(&o.s->target, words, length);
	judge_unnamed(o.s, o.t, 0);
	return finish(&o, 0);
}
