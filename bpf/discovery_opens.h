/* What an open gives away: the packages that an interpreter loads, and state directories. */
#pragma once
#include "discovery_trails.h"

enum { CLIMBED_NAMES = 6, NAME_ROOM = 32, DUNDER = 3, OPEN_FOR_WRITING = 2 };

/* The last four bytes of a name. */
#define ENDING(a, b, c, d) ((u32)(d) << 24 | (c) << 16 | (b) << 8 | (a))

/* Returns SENSE_COUNT for a file that is no code. */
INLINE enum sense sense_of_code(u64 name, u32 length)
{
	u32 four = 0;

	bpf_probe_read_kernel(&four, sizeof four, (void *)name + length - sizeof four);
	u32 three = four & ~0xff;

	if (four == ENDING('.', 'p', 'y', 'c') || three == ENDING(0, '.', 's', 'o'))
		return SENSE_IMPORT;
	if (three == ENDING(0, '.', 'p', 'y') || three == ENDING(0, '.', 'j', 's') ||
	    four == ENDING('.', 'm', 'j', 's') || four == ENDING('.', 'c', 'j', 's'))
		return SENSE_READ;
	return SENSE_COUNT;
}

/* Matches the last names of a file's path. Returns whether that brought news. */
INLINE int match_names(struct trail *trail, const struct dentry *dentry, u32 start)
{
	struct {
		struct phrase phrase;
		u8 overrun[NAME_ROOM + 8];
	} text = {};
	/* In memory, so that the verifier does not follow every sum of lengths. */
	volatile u8 slashes[CLIMBED_NAMES + 1] = {};
	u8 *bytes = text.phrase.bytes;
	u32 result = 0;

#pragma unroll
	for (int i = 0; i < CLIMBED_NAMES; i++) {
		u64 at = below(slashes[i], sizeof text.phrase);
		u64 length = dentry->d_name.len;
		u8 *name = bytes + at + 1;

		name[-1] = '/';
		length = below(length < NAME_ROOM ? length : -1, NAME_ROOM);
		bpf_probe_read_kernel(name, length, dentry->d_name.name);
		at += 1 + (name[0] == '_' && name[1] == '_' && length > DUNDER ? DUNDER : length);
		slashes[i + 1] = at < sizeof text.phrase ? at : sizeof text.phrase - 1;
		dentry = dentry->d_parent;
	}
	bytes[below(slashes[CLIMBED_NAMES], sizeof text.phrase)] = '/';
#pragma unroll
	for (int i = 0; i < CLIMBED_NAMES; i++)
		result |= match_phrase(&trail->clues, &text.phrase, start, slashes[i],
				       slashes[CLIMBED_NAMES] + 1);
	return result & NEWS;
}

LOCAL void look_at_open(u32 pid, const struct file *file)
{
	struct trail *trail = slot_of(&trails, pid);
	const struct dentry *dentry = file->f_path.dentry;
	u32 start = 0;

	if (!trail)
		return;
	if (file->f_mode & OPEN_FOR_WRITING) {
		start = start_of(SENSE_WRITE);
	} else if (signs_of(&trail->clues) & SIGN_INTERPRETER) {
		enum sense sense =
			sense_of_code(address_of(dentry->d_name.name), dentry->d_name.len);

		if (sense != SENSE_COUNT)
			start = sense == SENSE_IMPORT ? start_of(SENSE_IMPORT)
						      : start_of(SENSE_READ);
	}
	if (start && match_names(trail, dentry, start)) {
		describe_process(trail);
		sight(trail);
	}
}
