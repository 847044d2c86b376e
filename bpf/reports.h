/* From an outcome to records in the ring. */
#pragma once
#include "verdicts.h"

enum { RING_BYTES_WAITING = 0, RING_BYTES_CONSUMED = 2 }; /* questions for bpf_ringbuf_query */
enum { WAKE_IF_FIRST = 0, WAKE = 2 };			  /* flags for bpf_ringbuf_output */
enum { RESERVE = RING_SIZE / 8, SHARE = RESERVE / 16 };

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
	u64 print = s->event.flags & EVENT_HOST ? mix_host(s, s->print) : s->print;
	const struct prints *known = slot_of(&recorded, print % RECORDED_SIZE);

	for (int i = 0; known && i < sizeof *known / sizeof print; i++)
		if (known->newest_first[i] == print)
			return 0;
	return 1;
}

INLINE void note_recorded(u64 print)
{
	struct prints *known = slot_of(&recorded, print % RECORDED_SIZE);

	for (int i = sizeof *known / sizeof print - 1; known && i >= 0; i--)
		known->newest_first[i] = i ? known->newest_first[i - 1] : print;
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
	s->era = t->era;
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
	if ((s->op == OP_EXEC || s->outcome.reviews.count || s->outcome.asks.count) &&
	    resolve_path(s, &s->spare, &task->fs->pwd))
		e->cwd_length =
			append(s, e->args_length + e->target_length + e->program_length, &s->spare);
	return 0;
}

INLINE u32 text_length(const struct event *e)
{
	return e->args_length + e->target_length + e->program_length + e->cwd_length;
}

/* Allowed operations may fill three quarters of the ring, and violations all but the reserve. Of
 * that, each tree of agents has a share, so that one's flood can't hide another's violation. A
 * share is renewed whenever the daemon has read the reserve's worth. */
INLINE int has_room(const struct scratch *s, u32 action, u32 size, u64 waiting)
{
	if (s->event.op == OP_MARK || waiting < RING_SIZE / 4 * 3)
		return 1;
	if (action == ACTION_ALLOW || waiting < RING_SIZE - RESERVE)
		return action != ACTION_ALLOW;
	struct agent *root = agent_at(s->root);
	/* The period and the bytes used in it share a word, in which the bytes can't overflow. */
	u32 period = bpf_ringbuf_query(&events, RING_BYTES_CONSUMED) / RESERVE * (2 * SHARE);

	if (!root)
		return 0;
	u32 used = root->share - period;

	used = used < 2 * SHARE ? used : 0;
	if (used < SHARE)
		root->share = period + used + size;
	return used < SHARE;
}

/* The daemon sleeps on while there are only a few allowed operations. Well past that it is awake.
 */
INLINE u64 wake_for(const struct event *e, u32 size, u64 waiting)
{
	int due = e->action != ACTION_ALLOW || e->op == OP_MARK || waiting + size >= WORTH_A_BATCH;

	return due && waiting < 2 * WORTH_A_BATCH ? WAKE : WAKE_IF_FIRST;
}

/* Returns whether the event reached the ring. */
GLOBAL int emit(struct scratch *s, u32 rule, u32 action, u32 flags)
{
	if (!s)
		return 0;
	struct event *e = &s->event;
	u64 size = sizeof *e + below(text_length(e), sizeof s->text);
	u64 waiting = bpf_ringbuf_query(&events, RING_BYTES_WAITING);
	u16 common = e->flags;

	e->rule = rule;
	e->action = action;
	e->flags |= flags;
	int lost = !has_room(s, action, size, waiting) ||
		   bpf_ringbuf_output(&events, e, size, wake_for(e, size, waiting));

	e->flags = common;
	if (lost)
		count_lost_event();
	return !lost;
}

static enum step emit_review(u32 index, struct judging *j)
{
	emit(j->s, j->s->outcome.reviews.rules[below(index, MAX_LISTED)], ACTION_REVIEW, 0);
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
		if (!emit(s, enforced->rule == NO_RULE ? observed->rule : enforced->rule,
			  ACTION_ALLOW, 0))
			return 0;
		if (s->op != OP_EXEC)
			note_recorded(s->print);
		return 1;
	}
	if (enforced->action == ACTION_REVIEW)
		bpf_loop(s->outcome.reviews.count, emit_review, &judging, 0);
	else if (enforced->action != ACTION_ALLOW)
		emit(s, enforced->rule, enforced->action, enforced->flags);
	if (observed->action > enforced->action)
		emit(s, observed->rule, observed->action, observed->flags);
	return 0;
}

static enum step set_mark(u32 index, struct judging *j)
{
	struct scratch *s = j->s;
	struct agent *root = agent_at(s->root);
	u32 rule = s->outcome.marks.rules[below(index, MAX_LISTED)];
	u64 mark = rule_at(j->t, rule)->mark;
	int enforced = s->outcome.enforced_marks >> index & 1;

	if (root &&
	    !(__sync_fetch_and_or(enforced ? &root->marks : &root->observed_marks, mark) & mark))
		emit(s, rule, ACTION_ALLOW, enforced ? 0 : EVENT_OBSERVED);
	return AGAIN;
}

/* Puts the outcome's marks on the tree, and records those that are new. */
GLOBAL int set_marks(struct scratch *s, const struct tables *t)
{
	if (!s || !t)
		return 0;
	struct judging judging = {s, t};

	s->event.op = OP_MARK;
	bpf_loop(s->outcome.marks.count, set_mark, &judging, 0);
	return 0;
}
