/* Everything that the programs remember. kernel/sensor.py says which maps outlive the daemon. */
#pragma once
#include "kernel.h"
#include "parser.h"

enum map_type {
	HASH = 1,
	ARRAY = 2,
	LRU_HASH = 9,
	ARRAY_OF_MAPS = 12,
	RINGBUF = 27,
	TASK_STORAGE = 29,
};
enum map_flag { NO_PREALLOC = 1, MMAPABLE = 1 << 10 };

#define SETTING(name, number) int (*name)[number]
#define MAP(name, kind, entries, flags, key_type, value_type)                                      \
	struct {                                                                                   \
		SETTING(type, kind);                                                               \
		SETTING(max_entries, entries);                                                     \
		SETTING(map_flags, flags);                                                         \
		key_type *key;                                                                     \
		value_type *value;                                                                 \
	} name SEC(".maps")
#define RING(name, size)                                                                           \
	struct {                                                                                   \
		SETTING(type, RINGBUF);                                                            \
		SETTING(max_entries, size);                                                        \
	} name SEC(".maps")

enum {
	QUIET_SIZE = 1 << 17,
	RECORDED_SIZE = 1 << 14,
	COUNTS_SIZE = 1 << 14,
};

const volatile struct host host SEC(".rodata.host");

MAP(tags, TASK_STORAGE, 0, NO_PREALLOC, int, struct tag);
MAP(agents, ARRAY, MAX_AGENTS, MMAPABLE, u32, struct agent);
MAP(workspaces, HASH, MAX_AGENTS, NO_PREALLOC, u32, struct text);
MAP(links, HASH, 1 << 16, NO_PREALLOC, struct link_key, struct text);
MAP(counters, ARRAY, 1, MMAPABLE, u32, struct counters);

/* Fingerprints of operations that were allowed and left nothing to report. One word each, so that
 * no reader sees half an entry. */
MAP(quiet, ARRAY, QUIET_SIZE, 0, u32, u64);
/* Fingerprints of the files and destinations that each instance has had recorded. */
struct prints {
	u64 newest_first[8];
};
MAP(recorded, ARRAY, RECORDED_SIZE, 0, u32, struct prints);
/* The instance that listens on a Unix socket, by the socket's fingerprint. */
MAP(servers, LRU_HASH, 4096, 0, u64, u32);

/* A calling program, kept for a verdict that comes when it is no longer at hand. */
struct caller {
	u16 given;
	u16 trustworthy;
	u32 length; /* 0 if it could not be named, or is too long */
	u8 path[512];
};

struct stream {
	u32 first, next; /* sequence numbers */
	u32 open;
	u32 pad;
	struct parser parser;
};

/* A thread's or a socket's question, while it is open. */
struct wait {
	u64 question;
	u64 ticket; /* 0 until the question is in the ring */
	u64 next_plea;
	u32 answerer;
	u32 pleas;
};

/* A socket whose packets are read. No task is at hand then, so this says whose it is. */
struct watched {
	struct destination to;
	struct address first_address;
	u16 first_port;
	u16 datagram;
	u64 birth;
	u64 marks; /* under which `to` was last judged */
	struct wait wait;
	u32 instance, pid, ppid, uid;
	u32 network;
	u32 waits_for_marks; /* they, and no new name, brought its question */
	struct caller caller;
	struct stream sent, received;
};

/* Every packet on the host asks for its socket's entries, and most have none. So each map that is
 * keyed by a cookie has counts, by the cookie's low bits, that are never less than its entries. */
#define COUNTS(name) MAP(name, ARRAY, COUNTS_SIZE, 0, u32, u64)

MAP(watched, HASH, 1 << 16, NO_PREALLOC, u64, struct watched);
COUNTS(watched_counts);
MAP(resolvers, HASH, MAX_AGENTS, NO_PREALLOC, u32, struct resolvers);
MAP(hosts_files, HASH, 1 << 16, NO_PREALLOC, struct address_key, struct host_names);
MAP(answers, LRU_HASH, 4096, 0, struct address_key, struct host_names);
/* Fingerprints of the questions that went out, which an answer must match. */
MAP(questions, LRU_HASH, 8192, 0, u64, u8);

struct {
	SETTING(type, ARRAY_OF_MAPS);
	SETTING(max_entries, 1);
	u32 *key;
	struct {
		SETTING(type, ARRAY);
		SETTING(max_entries, 1);
		SETTING(map_flags, MMAPABLE);
		SETTING(key_size, sizeof(u32));
		SETTING(value_size, sizeof(struct tables));
	} *values[];
} policy SEC(".maps");

RING(events, RING_SIZE);

INLINE void *slot_of(const void *map, u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

INLINE const struct tables *current_tables(void)
{
	void *current = slot_of(&policy, 0);

	return current ? slot_of(current, 0) : NULL;
}

INLINE struct agent *agent_at(u32 instance)
{
	return slot_of(&agents, instance % MAX_AGENTS);
}

INLINE void *find_for_socket(void *map, void *counts, u64 cookie)
{
	const u64 *count = slot_of(counts, cookie % COUNTS_SIZE);

	return count && *count ? bpf_map_lookup_elem(map, &cookie) : NULL;
}

/* Returns whether it did: the socket may have an entry already. */
INLINE int add_for_socket(void *map, void *counts, u64 cookie, const void *value)
{
	u64 *count = slot_of(counts, cookie % COUNTS_SIZE);

	if (!count)
		return 0;
	__sync_fetch_and_add(count, 1);
	if (!bpf_map_update_elem(map, &cookie, value, ONLY_IF_ABSENT))
		return 1;
	__sync_fetch_and_add(count, -1);
	return 0;
}

INLINE void drop_for_socket(void *map, void *counts, u64 cookie)
{
	u64 *count = slot_of(counts, cookie % COUNTS_SIZE);

	if (count && *count && !bpf_map_delete_elem(map, &cookie))
		__sync_fetch_and_add(count, -1);
}

INLINE struct watched *find_watched(u64 cookie)
{
	return find_for_socket(&watched, &watched_counts, cookie);
}

INLINE void count_lost_event(void)
{
	struct counters *count = slot_of(&counters, 0);

	if (count)
		__sync_fetch_and_add(&count->events_lost, 1);
}

/* Adds to a fingerprint. The seed is secret, so that an agent can't aim for a collision; but give
 * this at most 32 bits of the agent's choosing at a time, since a flipped top bit passes through.
 * Never add a number to `print` first: a change in `word` could undo that. */
INLINE u64 mix(u64 print, u64 word)
{
	print = (print ^ word) * host.seed;
	return print ^ print >> 32;
}
