/* Runs text through the automata that the daemon makes of the signatures. */
#pragma once
#include "automata.h"
#include "sightings.h"

enum { MAX_CLUES_AT_ONCE = 8, QUICK_BYTES = 6 };

/* A match's result is its last state << RESULT_SHIFT, the signs that it emitted, and NEWS if it set
 * a bit that was clear. */
enum { NEWS = 1 << 7, RESULT_SHIFT = 8 };

struct phrase {
	u8 bytes[128];
};

MAP(patterns, ARRAY, 1, MMAPABLE, u32, struct patterns);

struct matching {
	const struct patterns *patterns;
	const struct phrase *phrase;
	struct clues *found;
	u64 at, state, result;
};

INLINE u64 signs_of(const struct clues *clues)
{
	return clues->words[0];
}

INLINE void add_signs(struct clues *clues, u64 signs)
{
	__sync_fetch_and_or(&clues->words[0], signs);
}

GLOBAL int has_clues(const struct clues *clues)
{
	u64 any = 0;

	for (int i = FIRST_CLUE / 64; clues && i < MAX_CLUES / 64; i++)
		any |= clues->words[i];
	return any != 0;
}

INLINE u32 pattern_cell(const struct patterns *p, u64 index)
{
	return p->cells[below(index, 2 * MAX_PATTERN_CELLS)];
}

/* Sets the bits that a state emits. */
GLOBAL int note_clues(struct clues *found, u32 state)
{
	const struct patterns *p = slot_of(&patterns, 0);

	if (!p || !found)
		return 0;
	u32 list = pattern_cell(p, state + COLUMN_EMIT) >> CELL_VALUE_SHIFT;
	u64 news = 0, signs = 0;

	list |= state & MAX_PATTERN_CELLS;
	for (u32 i = 1; i <= MAX_CLUES_AT_ONCE && i <= pattern_cell(p, list); i++) {
		u64 clue = pattern_cell(p, list + i), bit = 1ull << clue % 64;
		u64 *word = &found->words[below(clue / 64, MAX_CLUES / 64)];

		news |= ~__sync_fetch_and_or(word, bit) & bit;
		signs |= clue < FIRST_CLUE ? bit : 0;
	}
	return signs | (news ? NEWS : 0);
}

INLINE u32 cell_after(const struct patterns *p, u64 state, u8 byte)
{
	u32 cell = pattern_cell(p, state + byte);

	return is_column(cell, byte) ? cell : pattern_cell(p, state + COLUMN_OTHER);
}

static enum step match_step(u32 round, struct matching *m)
{
	u8 byte = m->phrase->bytes[below(m->at + round, sizeof(struct phrase))];
	u32 cell = cell_after(m->patterns, m->state, byte);

	m->state = (m->state & MAX_PATTERN_CELLS) | cell >> CELL_VALUE_SHIFT;
	if (cell & CELL_EMITS)
		m->result |= note_clues(m->found, m->state);
	return again_if(cell >> CELL_VALUE_SHIFT);
}

GLOBAL int match_phrase(struct clues *found, const struct phrase *phrase, u32 state, u32 at,
			u32 end)
{
	const struct patterns *p = slot_of(&patterns, 0);

	if (!p || !phrase || !found || !(state % MAX_PATTERN_CELLS))
		return 0;
	end = end < sizeof *phrase ? end : sizeof *phrase;
	/* Nearly all text fails within a few bytes, which is cheaper to learn without a loop. */
#pragma unroll
	for (int i = 0; i < QUICK_BYTES && at + 1 < end; i++, at++) {
		u32 cell = cell_after(p, state, phrase->bytes[below(at, sizeof *phrase)]);

		if (!(cell >> CELL_VALUE_SHIFT))
			return 0;
		if (cell & CELL_EMITS)
			break;
		state = (state & MAX_PATTERN_CELLS) | cell >> CELL_VALUE_SHIFT;
	}
	struct matching m = {p, phrase, found, at, state, 0};

	if (at >= end)
		return 0;
	bpf_loop(end - at, match_step, &m, 0);
	return m.state << RESULT_SHIFT | m.result;
}

INLINE u32 start_of(enum sense sense)
{
	const struct patterns *p = slot_of(&patterns, 0);

	return p ? p->starts[sense] : 0;
}

/* Matches the first `length` bytes of a buffer that is a whole number of phrases. */
#define MATCH(found, buffer, state, length) match_text(found, buffer, sizeof buffer, state, length)
INLINE u32 match_text(struct clues *found, const u8 *bytes, u32 size, u32 state, u32 length)
{
	u32 result = 0;

#pragma unroll
	for (u32 at = 0; at < size; at += sizeof(struct phrase)) {
		if (at >= length)
			break;
		u32 part = match_phrase(found, (void *)bytes + at, state, 0, length - at);

		state = part >> RESULT_SHIFT;
		result |= part;
	}
	return result % (1 << RESULT_SHIFT);
}
