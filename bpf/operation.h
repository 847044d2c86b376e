/* The frame around every hook: begin an agent's operation, then report it and act on the verdict.
 */
#pragma once
#include "verdicts.h"

enum { RING_BYTES_WAITING = 0 }; /* a question for bpf_ringbuf_query */

struct operation {
	struct tag *tag;
	struct agent *agent;
	const struct tables *t;
	struct scratch *s;
};

INLINE int take_tables(struct operation *o)
{
	void *current = slot_of(&policy, 0);

	o->t = current ? slot_of(current, 0) : NULL;
	return o->t != NULL;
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
	s->outcome.recorded = s->outcome.review_count = 0;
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
	s->walk.view = o->agent->view;
	s->op = op;
	s->link.inode = 0;
	s->known = s->wanted = s->viewpoint = s->trusted = s->own_server = 0;
	s->alias = s->no_default = s->unrecorded = 0;
	s->caller.given = 0;
	s->quarantined = o->agent->holds & HOLD_QUARANTINE && op != OP_READ;
	clear_outcome(s);
	s->event.args_length = s->event.flags = 0;
	s->target.start = s->target.end = MAX_PATH;
	return 1;
}

INLINE u64 operation_print(const struct operation *o)
{
	return mix(mix(host.seed, o->agent->epoch),
		   (u64)o->t->generation << 32 | o->agent->instance);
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

static enum step mix_word(u32 index, struct judging *j)
{
	struct scratch *s = j->s;
	u64 word = word_within(&s->target.bytes[below(s->target.start + index * 8, MAX_PATH)],
			       index * 8, length_of(&s->target));

	s->print = mix(mix(s->print, (u32)word), word >> 32);
	return AGAIN;
}

static enum step mix_host_word(u32 index, struct judging *j)
{
	u32 word = *(u32 *)&j->s->peer.host.bytes[below(index, MAX_HOST / 4) * 4];

	j->s->print = mix(j->s->print, word);
	return again_if(word);
}

INLINE u64 mix_host(struct scratch *s, u64 print)
{
	struct judging judging = {s};

	s->print = print;
	bpf_loop(MAX_HOST / 4, mix_host_word, &judging, 0);
	return s->print;
}

/* Whether an allowed operation is worth a record: every exec, and any other once an instance. */
INLINE int is_news(struct scratch *s)
{
	struct judging judging = {s};

	if (s->op == OP_EXEC)
		return 1;
	s->print = mix(host.seed, (u64)s->op << 32 | s->instance);
	bpf_loop((length_of(&s->target) + 7) / 8, mix_word, &judging, 0);
	u64 key = s->event.flags & EVENT_HOST ? mix_host(s, s->print) : s->print;

	return !bpf_map_lookup_elem(&recorded, &key);
}

INLINE u32 append(struct scratch *s, u32 at, struct name *name)
{
	u64 length = below(length_of(name), MAX_PATH);

	if (at > MAX_ARGS + 2 * MAX_PATH)
		return 0;
	bpf_probe_read_kernel(&s->text[at], length, text_of(name));
	return length;
}

GLOBAL int is_worth_reporting(struct scratch *s, const struct tables *t)
{
	if (!s || !t || s->unrecorded)
		return 0;
	const struct verdict *enforced = &s->outcome.enforced, *observed = &s->outcome.observed;
	const struct verdict *strictest = observed->action > enforced->action ? observed : enforced;

	if (strictest->action == ACTION_ALLOW)
		return s->outcome.recorded && is_news(s);
	return !(rule_at(t, strictest->rule)->flags & RULE_UNRECORDED);
}

INLINE void describe_target(struct scratch *s, const struct tables *t)
{
	struct event *e = &s->event;

	e->time = bpf_ktime_get_boot_ns();
	e->instance = s->instance;
	e->generation = t->generation;
	e->op = s->op;
	e->target_length = append(s, e->args_length, &s->target);
	e->program_length = e->cwd_length = 0;
}

/* Fills in the event for the current task, all but its verdict. */
GLOBAL int describe(struct scratch *s, const struct tables *t)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct tag *tag = tag_of(task);

	if (!s || !t || !tag)
		return 0;
	struct event *e = &s->event;

	describe_target(s, t);
	e->birth = tag->birth;
	e->pid = pid_of(task);
	e->ppid = pid_of(task->real_parent);
	e->uid = bpf_get_current_uid_gid();
	if (name_caller(s))
		e->program_length = append(s, e->args_length + e->target_length, &s->spare);
	if ((s->op == OP_EXEC || s->outcome.review_count) &&
	    resolve_path(s, &s->spare, &task->fs->pwd))
		e->cwd_length =
			append(s, e->args_length + e->target_length + e->program_length, &s->spare);
	return 0;
}

/* Returns whether the event reached the ring. */
GLOBAL int emit(struct scratch *s, u32 rule, u32 action, u32 flags)
{
	if (!s)
		return 0;
	struct event *e = &s->event;
	u64 length = below(e->args_length + e->target_length + e->program_length + e->cwd_length,
			   sizeof s->text);
	u8 common = e->flags;

	e->rule = rule;
	e->action = action;
	e->flags |= flags;
	/* The last quarter of the ring is kept for violations. */
	int lost = (action == ACTION_ALLOW &&
		    bpf_ringbuf_query(&events, RING_BYTES_WAITING) > RING_SIZE / 4 * 3) ||
		   bpf_ringbuf_output(&events, e, sizeof *e + length, 0);

	e->flags = common;
	if (lost)
		count_lost_event();
	return !lost;
}

static enum step emit_review(u32 index, struct judging *j)
{
	emit(j->s, j->s->outcome.reviews[below(index, MAX_REVIEWS)], ACTION_REVIEW, 0);
	return AGAIN;
}

/* Returns whether the same operation would have nothing to report next time. */
GLOBAL int report(struct scratch *s)
{
	if (!s)
		return 0;
	const struct verdict *enforced = &s->outcome.enforced, *observed = &s->outcome.observed;
	struct judging judging = {s};

	if (enforced->action == ACTION_ALLOW && observed->action == ACTION_ALLOW) {
		u64 key = s->print;
		u8 yes = 1;

		if (!emit(s, enforced->rule == NO_RULE ? observed->rule : enforced->rule,
			  ACTION_ALLOW, 0))
			return 0;
		if (s->op != OP_EXEC)
			bpf_map_update_elem(&recorded, &key, &yes, 0);
		return 1;
	}
	if (enforced->action == ACTION_REVIEW)
		bpf_loop(s->outcome.review_count, emit_review, &judging, 0);
	else if (enforced->action != ACTION_ALLOW)
		emit(s, enforced->rule, enforced->action, enforced->flags);
	if (observed->action > enforced->action)
		emit(s, observed->rule, observed->action, observed->flags);
	return 0;
}

INLINE int is_refused(const struct scratch *s)
{
	return s->outcome.enforced.action >= ACTION_DENY;
}

/* Reports the outcome and acts on it. Returns the hook's result. */
INLINE int finish(struct operation *o, u64 print)
{
	struct scratch *s = o->s;

	/* A tracer that came meanwhile set its flag first, or will see ours. */
	if (s->trusted && __sync_fetch_and_or(&o->tag->flags, TAG_TRUSTED) & TAG_TAINTED)
		vote_unresolved(s, o->t);
	u32 action = s->outcome.enforced.action;
	int settled = action < ACTION_DENY;

	if (is_worth_reporting(s, o->t)) {
		describe(s, o->t);
		settled = report(s);
	}
	if (settled && print && !s->wanted) {
		u64 *slot = quiet_slot(print);

		if (slot)
			*slot = print;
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
	copy_path(&o.s->target, words, length);
	judge_unnamed(o.s, o.t, 0);
	return finish(&o, 0);
}
