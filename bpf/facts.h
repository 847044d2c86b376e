/* Finds out what rules' conditions ask about: the calling program, and an exec's arguments. */
#pragma once
#include "automata.h"
#include "identity.h"

enum { MAX_ROUNDS = 1 << 23 };

struct judging {
	struct scratch *s;
	const struct tables *t;
};

/* Steps through the items of every list in `m`, from s->list and s->item. Gives NO_ITEM between
 * lists, and returns whether any list is left. */
#define NO_ITEM 0xffffffff
INLINE int next_item(struct scratch *s, const struct tables *t, const struct matches *m, u32 *item,
		     u32 *marks)
{
	if (s->list >= m->count)
		return 0;
	u32 list = m->lists[below(s->list, MAX_MATCHES)];

	*marks = list & ONLY_RESTRICTIVE;
	if (s->item < cell_at(t, list)) {
		*item = cell_at(t, list + ++s->item);
	} else {
		*item = NO_ITEM;
		s->list++;
		s->item = 0;
	}
	return 1;
}

INLINE void for_each_item(struct scratch *s, void *step, void *context)
{
	s->list = s->item = 0;
	bpf_loop(MAX_ROUNDS, step, context, 0);
}

static enum step list_caller(u32 round, struct judging *j)
{
	u32 condition, marks;

	if (!next_item(j->s, j->t, &j->s->spare_matches, &condition, &marks))
		return DONE;
	if (condition != NO_ITEM)
		j->s->listed[below(condition, MAX_CONDITIONS)] = j->s->began;
	return AGAIN;
}

/* Finds the conditions that list the program in s->spare. Returns whether it found them all. */
GLOBAL int match_caller(struct scratch *s, const struct tables *t)
{
	if (!s || !t)
		return 0;
	struct judging judging = {s, t};

	clear_matches(&s->spare_matches);
	scan(&s->spare_matches, t, &s->spare, t->starts[AUTOMATON_CALLER], s->spare.start);
	for_each_item(s, list_caller, &judging);
	return !s->spare_matches.overflowed;
}

/* Puts s->caller's program in s->spare. Returns whether it has one. */
INLINE int recall_caller(struct scratch *s)
{
	s->trustworthy = s->caller.trustworthy;
	return copy_path(&s->spare, s->caller.path, s->caller.length) && s->caller.length;
}

/* Puts the calling program in s->spare. Returns whether it could be named. */
GLOBAL int name_caller(struct scratch *s)
{
	const struct tag *tag = current_tag();

	if (s && s->caller.given)
		return recall_caller(s);
	if (!s || !tag || !resolve_caller(s))
		return 0;
	s->trustworthy = !(tag->flags & TAG_TAINTED) && !s->spare.outside &&
			 !is_traced(bpf_get_current_task_btf());
	return 1;
}

INLINE void keep_caller(struct scratch *s, struct caller *kept)
{
	int named = name_caller(s) && length_of(&s->spare) < sizeof kept->path;

	kept->given = 1;
	kept->trustworthy = named && s->trustworthy;
	kept->length = named ? length_of(&s->spare) : 0;
	bpf_probe_read_kernel(kept->path, below(kept->length, sizeof kept->path),
			      text_of(&s->spare));
}

INLINE void give_caller(struct scratch *s, const struct caller *kept)
{
	bpf_probe_read_kernel(
		&s->caller,
		sizeof *kept - sizeof kept->path + below(kept->length, sizeof kept->path), kept);
}

INLINE u32 globs_matched(const struct scratch *s, u32 condition)
{
	u64 progress = s->progress[below(condition, MAX_CONDITIONS)];

	return progress >> 8 > s->arguments.first ? progress & 0xff : 0;
}

static enum step advance_glob(u32 round, struct judging *j)
{
	struct scratch *s = j->s;
	u32 item, marks;

	if (!next_item(s, j->t, &s->spare_matches, &item, &marks))
		return DONE;
	u64 *progress = &s->progress[below(item >> 8, MAX_CONDITIONS)];
	u32 position = item & 0xff;

	/* One argument serves one glob. */
	if (item != NO_ITEM && globs_matched(s, item >> 8) == position &&
	    *progress >> 8 != s->clock)
		*progress = s->clock << 8 | (position + 1);
	return AGAIN;
}

INLINE void record_argument(struct scratch *s, u32 length)
{
	u32 used = s->event.args_length;

	if (s->event.flags & EVENT_TRUNCATED)
		return;
	if (length > MAX_ARGS - 1 - used) {
		length = MAX_ARGS - 1 - used;
		s->event.flags |= EVENT_TRUNCATED;
	}
	bpf_probe_read_kernel(&s->text[below(used, MAX_ARGS)], below(length, MAX_PATH),
			      s->spare.bytes);
	s->event.args_length += length;
}

/* Reads one argument, or a part of a long one. */
static enum step argument_step(u32 round, struct judging *j)
{
	const u32 chunk = MAX_PATH - 1;
	struct scratch *s = j->s;
	struct arguments *a = &s->arguments;
	struct matches *m = &s->spare_matches;

	int leads = a->index < a->leading;
	u64 own = a->index - a->leading + (a->leading != 0); /* they replace the first */

	if (leads && !a->at)
		a->at = a->leaders[below(a->index, MAX_LEADERS)];
	if (a->vector && !a->at &&
	    bpf_probe_read_user(&a->at, a->pointer_size == 4 ? 4 : 8,
				a->vector + own * a->pointer_size))
		return DONE;
	a->complete = a->vector ? !a->at : a->end && a->at >= a->end;
	if (a->complete)
		return DONE;
	long length = leads ? bpf_probe_read_kernel_str(s->spare.bytes, chunk, (void *)a->at)
			    : bpf_probe_read_user_str(s->spare.bytes, chunk, a->at);
	int whole = length < chunk;

	if (length < 0)
		return DONE;
	if (!length) { /* an empty string, before 6.16 */
		s->spare.bytes[0] = 0;
		length = 1;
	}
	length -= !whole; /* that NUL is the helper's */
	if (a->index >= a->skip)
		record_argument(s, length);
	a->at += length;
	s->spare.end = length;
	if (a->index > a->skip)
		m->states[0] = scan(m, j->t, &s->spare, m->states[0], 0);
	if (!whole)
		return AGAIN;
	struct judging judging = *j;

	s->clock++;
	for_each_item(s, advance_glob, &judging);
	a->failed |= m->overflowed;
	clear_matches(m);
	m->states[0] = j->t->starts[AUTOMATON_ARGUMENT];
	a->index++;
	if (a->vector)
		a->at = 0;
	return AGAIN;
}

/* Reads the arguments that s->arguments points at into the event, and matches them on the way.
 * Returns whether it read them all. */
GLOBAL int learn_arguments(struct scratch *s, const struct tables *t)
{
	if (!s || !t)
		return 0;
	struct judging judging = {s, t};
	struct arguments *a = &s->arguments;

	a->first = s->clock;
	a->index = a->complete = a->failed = 0;
	clear_matches(&s->spare_matches);
	s->spare_matches.states[0] = t->starts[AUTOMATON_ARGUMENT];
	bpf_loop(MAX_ROUNDS, argument_step, &judging, 0);
	return a->complete && !a->failed;
}
