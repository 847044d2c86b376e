/* Feeds names to the compiled automata. abi.h has the format. */
#pragma once
#include "names.h"

enum { BYTES_PER_ROUND = 16 };

struct scanning {
	struct matches *matches;
	const struct tables *tables;
	const struct name *name;
};

INLINE u32 cell_at(const struct tables *t, u64 index)
{
	return t->cells[below(index, MAX_CELLS)];
}

INLINE int is_column(u32 cell, u32 column)
{
	return (cell & ((1 << CELL_TAG_BITS) - 1)) == column + 1;
}

INLINE u32 column_of(const struct tables *t, u32 state, u32 column)
{
	u32 cell = cell_at(t, state + column);

	return state && is_column(cell, column) ? cell >> CELL_VALUE_SHIFT : 0;
}

GLOBAL int holds_list(const struct matches *m, u32 list)
{
	for (u32 i = 0; m && i < MAX_MATCHES && i < m->count; i++)
		if (m->lists[i] == list)
			return 1;
	return 0;
}

INLINE void add_list(struct matches *m, u32 list)
{
	m->print += mix(host.seed, list) * m->weight;
	if (holds_list(m, list | m->marks))
		return;
	if (m->count < MAX_MATCHES)
		m->lists[below(m->count++, MAX_MATCHES)] = list | m->marks;
	else
		m->overflowed = 1;
}

INLINE const u32 *row_of(const struct tables *t, u64 state)
{
	return &t->cells[below(state, MAX_CELLS)];
}

static enum step scan_step(u32 round, struct scanning *scanning)
{
	struct matches *m = scanning->matches;
	const struct tables *t = scanning->tables;
	const u8 *bytes = &scanning->name->bytes[below(m->at, 2 * MAX_PATH)];
	const u32 *row = row_of(t, m->state);
	u32 left = m->end - m->at, taken = 0;
	u32 move = m->state << 1; /* a cell without its tag: a state, and whether it emits */

	if (!left)
		return DONE;
#pragma unroll
	for (int i = 0; i < BYTES_PER_ROUND; i++) {
		u64 byte = bytes[i];
		u32 cell = row[byte];

		taken = i + 1;
		if (!is_column(cell - byte, 0))
			cell = row[COLUMN_OTHER];
		/* Within a wildcard, most bytes lead back to the same state. */
		if (cell >> CELL_TAG_BITS != move) {
			move = cell >> CELL_TAG_BITS;
			if (move & 1 || !move)
				break;
			row = row_of(t, move >> 1);
		}
		if (taken >= left)
			break;
	}
	m->state = move >> 1;
	m->at += taken;
	if (move & 1)
		add_list(m, column_of(t, move >> 1, COLUMN_EMIT));
	return again_if(move && taken < left);
}

/* Goes from `state` through the name's bytes from `at`. Returns the state that it reaches. */
GLOBAL int scan(struct matches *m, const struct tables *t, const struct name *name, u32 state,
		u32 at)
{
	if (!m || !t || !name || !state)
		return 0;
	struct scanning scanning = {m, t, name};

	m->state = state;
	m->at = at;
	m->end = name->end;
	bpf_loop(2 * MAX_PATH, scan_step, &scanning, 0);
	return m->state;
}

INLINE void clear_matches(struct matches *m)
{
	m->count = m->shared = m->marks = m->overflowed = m->print = 0;
	m->weight = 1;
}

INLINE void scan_path(struct matches *m, const struct tables *t, const struct name *name)
{
	m->states[AUTOMATON_ANCHORED] =
		scan(m, t, name, t->starts[AUTOMATON_ANCHORED], name->start);
	m->states[AUTOMATON_FLOATING] =
		scan(m, t, name, t->starts[AUTOMATON_FLOATING], name->start);
	m->shared = m->count;
}

struct gathering {
	const struct tables *t;
	struct matches *pending;
};

static enum step add_pending(u32 index, struct gathering *g)
{
	add_list(g->pending, cell_at(g->t, g->pending->state + 1 + index));
	return AGAIN;
}

/* Lists the rules that may match beneath the directory that `m` was scanned for. */
GLOBAL int gather_pending(struct matches *pending, const struct tables *t, const struct matches *m,
			  int holds_workspace)
{
	if (!pending || !t || !m)
		return 0;
	struct gathering gathering = {t, pending};

	clear_matches(pending);
	if (holds_workspace)
		pending->lists[pending->count++] = t->workspace_rules;
	for (int automaton = 0; automaton < PATH_AUTOMATA; automaton++) {
		pending->state = column_of(t, m->states[automaton], COLUMN_PENDING);
		if (pending->state)
			bpf_loop(cell_at(t, pending->state), add_pending, &gathering, 0);
	}
	return 0;
}

struct comparing {
	struct scratch *s;
	const struct name *name;
	const struct text *workspace;
};

/* The bytes of a word that lie within `length`, when the word starts at byte `at`. */
INLINE u64 word_within(const void *bytes, u32 at, u32 length)
{
	u64 word = *(const u64 *)bytes;

	return length - at < 8 ? word & ((1ull << (length - at) * 8) - 1) : word;
}

static enum step compare_step(u32 index, struct comparing *c)
{
	u32 at = index * 8, length = c->s->compared;
	const void *ours = &c->name->bytes[below(c->name->start + at, MAX_PATH)];
	const void *theirs = &c->workspace->bytes[below(index, MAX_PATH / 8) * 8];

	c->s->differs = word_within(ours, at, length) != word_within(theirs, at, length);
	return again_if(!c->s->differs);
}

/* Adds the matches within a workspace. Returns whether the name is a directory above it. */
GLOBAL int scan_workspace(struct scratch *s, const struct tables *t, struct matches *m,
			  const struct name *name, u32 key)
{
	if (!s || !t || !m || !name)
		return 0;
	m->states[AUTOMATON_WORKSPACE] = 0;
	if (!t->workspace_rules || name->end == MAX_PATH)
		return 0;
	struct comparing comparing = {s, name, slot_of(&workspaces, key)};

	if (!comparing.workspace)
		return 0;
	u32 length = length_of(name), prefix = comparing.workspace->length;

	s->differs = 0;
	s->compared = length < prefix ? length : prefix;
	bpf_loop((s->compared + 7) / 8, compare_step, &comparing, 0);
	if (s->differs)
		return 0;
	if (length < prefix)
		return comparing.workspace->bytes[below(length, MAX_PATH)] == '/';
	m->weight = mix(host.seed, key) | 1;
	if (name->bytes[below(name->start + prefix, 2 * MAX_PATH)] == '/')
		m->states[AUTOMATON_WORKSPACE] =
			scan(m, t, name, t->starts[AUTOMATON_WORKSPACE], name->start + prefix);
	return 0;
}
