/* What discovery's programs and the daemon share. ebpf_agent/agents/discovery/abi.py mirrors it,
 * and a test compares the two. */
#pragma once
#include "abi.h"

enum discovery_limit {
	MAX_CLUES = 1024,
	FIRST_CLUE = 64, /* the numbers below it are the bits of enum sign */
	MAX_PATTERN_CELLS = 1 << 17,
	MAX_ANCESTORS = 16,
	MAX_KEPT_PATH = 512,
	MAX_CLAIM = 160,
	MAX_PIDS = 1 << 22,
	ENOUGH_SHELLS = 2, /* further ones are no news */
};

enum sign {
	/* Patterns emit these. */
	SIGN_INTERPRETER = 1,
	SIGN_SHELL = 2,
	SIGN_CONTACT = 4, /* with an LLM endpoint */
	SIGN_CALL = 8,	  /* to any server, in the form of a model's API */
	SIGN_CLAIM = 16,  /* it was given an agent's ID */
	/* The hooks set these. */
	SIGN_FIRST_CLAIMANT = 32, /* and its parent was not */
	SIGN_CONNECTED = 64,
	SIGN_SHEBANG = 128,
	SIGN_DESCRIBED = 256, /* it has done something itself, and did not just inherit its trail */
	SIGN_OLDER = 512,     /* than the daemon */
};

/* A bit for each pattern that has matched. The daemon numbers them. */
struct clues {
	u64 words[MAX_CLUES / 64];
};

/* What each automaton is fed. */
enum sense {
	SENSE_PROGRAM,	/* "/a/b/\0" */
	SENSE_VARIABLE, /* "NAME=value" */
	/* A file's path backwards, "/c/b/a/", from each of its slashes. A name that starts with
	 * "__" is cut to three bytes, since Python opens so many. */
	SENSE_IMPORT, /* compiled code, which only a loader has a use for */
	SENSE_READ,   /* source code, which editors and bundlers read too */
	SENSE_WRITE,
	SENSE_HOST,	/* "name\0" */
	SENSE_ENDPOINT, /* a port, high byte first; then "name\0", or 0 and a struct address */
	SENSE_REQUEST,	/* the first bytes of a connection */
	SENSE_SOCKET,	/* "/path\0" */
	SENSE_COUNT,
};

/* The cells are as in abi.h. A reload fills the half that is not in use, so a state is its half's
 * offset plus its index there. */
struct patterns {
	u64 sightings_lost;
	u32 starts[SENSE_COUNT];
	u32 pad;
	struct clues heritable;	  /* those that tell what a process is, and not what it has done */
	u8 openers[MAX_PIDS / 8]; /* a bit for each process whose opens are looked at */
	u32 cells[2 * MAX_PATTERN_CELLS];
};

/* All that is known of one process. A fork copies most of it and an exec starts it afresh. A
 * sighting is a copy of it in the ring, so each one makes up for any that were lost before. */
struct trail {
	u64 time;  /* of the sighting; CLOCK_BOOTTIME, in nanoseconds */
	u64 start; /* of the process, likewise */
	struct clues clues;
	struct clues environment; /* the variables that it was started with */
	u32 pid;
	u32 uid;
	u32 instance;
	u32 owner;	 /* the ancestor whose tool it is, until a shell or MAX_HOPS come between */
	u32 hops;	 /* execs since then */
	u32 branch;	 /* the owner's child that leads to it */
	u32 last_branch; /* its own child that last led to a shell */
	u16 shells;
	u16 shells_since_contact;
	u32 ancestors[MAX_ANCESTORS];
	/* Where its first contact or call went. */
	struct address address;
	u32 port;
	u32 pad;
	/* These end at a NUL. Paths have a closing '/', and a long one lacks its beginning. */
	struct host_name host;
	u8 claim[MAX_CLAIM]; /* a variable with its value, or a socket's path */
	u8 program[MAX_KEPT_PATH];
	u8 script[MAX_KEPT_PATH]; /* as it was invoked; or a module's name */
	u8 cgroup[MAX_KEPT_PATH];
};
