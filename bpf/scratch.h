/* Working memory for one operation. It holds all loop state too, which keeps stack frames small
 * and lets the verifier treat every round of a loop alike. */
#pragma once
#include "maps.h"

enum {
	MAX_MATCHES = 128,
	MAX_LEADERS = 4,
	KNOWN_DIRECTORIES = 64,
	DIRECTORY_LISTS = 6,
	PATH_AUTOMATA = AUTOMATON_WORKSPACE + 1,
};

/* The text is bytes[start, MAX_PATH). The automata read on to `end`, past its terminator. */
struct name {
	u32 start;
	u32 end;
	u32 outside; /* on a filesystem that the agent's view lacks, so the agent chose this name */
	u32 pad;
	u8 bytes[2 * MAX_PATH + 16];
};

/* The lists that the automata emitted for a name. */
struct matches {
	u32 state, at, end; /* of the scan in progress */
	u32 marks;	    /* added to each list that it finds */
	u32 overflowed;
	u32 count;
	u32 shared; /* those before this do not depend on a workspace */
	u32 states[PATH_AUTOMATA];
	u64 print;  /* a sum over all that was emitted, so it is the same however a scan is split */
	u64 weight; /* in that sum, of what is emitted now: it tells whose workspace this is */
	u32 lists[MAX_MATCHES];
};

enum { ONLY_RESTRICTIVE = 1u << 31 };

struct walk {
	u64 mount, root, dentry;
	u64 sb, candidate, candidate_root, ancestor; /* of the search for a mount in the view */
	u64 cgroup;
	u32 view;
	u32 in_view;
	u32 resolved;
	u32 plain;   /* how many of the name's last components come before any mount point */
	u32 crossed; /* one */
	u32 pad;
	u8 head[64]; /* the start of a struct dentry */
};

/* A directory's path, and what the automata made of it. */
struct directory {
	u64 print;
	u64 matches_print;
	u32 length;
	u32 count;
	u32 states[AUTOMATON_FLOATING + 1];
	u32 lists[DIRECTORY_LISTS];
	u8 path[256];
};

struct verdict {
	u16 rule;
	u16 action;
	u32 flags;
};

struct outcome {
	struct verdict enforced, observed;
	u32 recorded;
	/* Each layer's own, so that no layer's decider or mark hides another's. */
	struct rule_list reviews, asks, marks;
	u32 enforced_marks; /* a bit for each of `marks` that an enforcing layer sets */
};

/* What a rule's conditions may need to know. Each is found out only once a rule asks. */
enum fact {
	FACT_CALLER = 1,
	FACT_ARGS = 2,
};

/* Stands in for the real caller while two names are compared. */
enum viewpoint { REAL_CALLER, LISTED_CALLER, UNLISTED_CALLER };

/* An exec's arguments: either a vector of pointers, or strings that lie from `at` to `end`. */
struct arguments {
	u64 vector;
	u64 at, end;
	u64 first; /* the clock before the first argument */
	u32 pointer_size;
	u32 skip; /* how many come before the program's own name */
	u32 index;
	u32 complete, failed;
	u32 leading;
	u64 leaders[MAX_LEADERS]; /* what a `#!` line puts first, in the kernel's memory */
};

/* A file's change of name, from s->second to s->target. */
struct move {
	u32 beneath; /* what is compared is what lies under the two names */
	u32 directory;
	u32 symlink; /* there is no old name: only what it puts in place counts */
	u32 from_best[MAX_LAYERS];
	u32 floor[MAX_LAYERS];	   /* the loosest rule that may decide under the new name */
	u32 first_new[MAX_LAYERS]; /* the first that may decide there, and did not before */
	u64 kept_mark[MAX_LAYERS]; /* the one that all of those set */
	struct matches from, from_pending, to_pending;
};

struct segment_head {
	struct address source;
	u32 at, end; /* of the payload that is still to be read */
	u32 sequence;
	u16 source_port;
	u16 opens;
};

struct segment {
	struct segment_head head;
	u64 cookie;
	u32 finding;
	u32 turn; /* enum turn */
	u8 chunk[256];
};

struct tidying {
	u32 at, component_end, skip;
};

/* What the selectors make of a process. */
struct selecting {
	u32 roles;  /* a bit for each that it meets */
	u32 spared; /* only selectors of programs count */
	u32 known;  /* the first with ROLE_GOVERN */
	u32 instance, workspace;
	struct rule_list chosen;
};

/* Of the hooks that judge one operation in one system call. */
enum stage {
	STAGE_ONLY,
	STAGE_EARLY, /* it refuses or asks, and leaves the rest to the later one */
	STAGE_LATER,
};

struct scratch {
	u64 busy;
	u64 clock; /* only rises, so that the stamps below never need clearing */
	u64 began; /* the clock at the start of this operation */
	u64 print;
	u64 parent, grandparent; /* prints of the target's directories */
	u64 alike;		 /* of the reads that must have the same verdict, or 0 */
	struct link_key link;	 /* the target's, if it has several links */
	u64 marks, observed_marks;
	u64 layer_marks; /* those that s->profile sees */
	u32 instance, root;
	u32 era;
	u32 stage;
	u32 scanned; /* the place in the target that the automata have reached */
	u32 unholdable;
	u32 irrevocable; /* it can no longer fail, so a refusal is a kill */
	u32 only_marked; /* the socket is open already, so only a mark changes its verdict */
	u32 op;
	u32 profile;
	u32 list, item; /* of the loop over candidates */
	u32 best[MAX_LAYERS];
	u32 known, wanted; /* enum fact */
	u32 viewpoint;
	u32 trustworthy; /* the caller may gain by being listed */
	u32 trusted;	 /* and did */
	u32 own_server;
	u32 alias;   /* s->second is judged, as another link to the file */
	u32 invoked; /* s->second is judged too, by restrictive rules only */
	u32 no_default;
	u32 quarantined;
	u32 unrecorded; /* ordinary programs try this by the way, so a refusal is no violation */
	struct caller caller;
	u32 chosen, mildest; /* among an address's names */
	u32 compared, differs;
	u32 concerned;
	struct outcome outcome, before;
	struct walk walk;
	struct arguments arguments;
	struct move move;
	struct matches matches, spare_matches;
	struct tidying tidying;
	struct selecting selecting;
	struct segment segment;
	struct parser parser;
	struct destination peer;
	struct host_names names;
	struct watched socket;
	struct name target, second, spare;
	struct directory directories[KNOWN_DIRECTORIES];
	u64 listed[MAX_CONDITIONS];   /* `began`, if the condition lists the caller */
	u64 progress[MAX_CONDITIONS]; /* clock at the last match << 8 | globs matched */
	struct plea plea;	      /* goes into the ring with the two that follow */
	struct event event;
	u8 text[2 * MAX_ARGS]; /* the verifier's bound for a masked offset plus a masked length */
};

/* A pool and not one per CPU, since a task may be preempted in the middle of a hook. */
MAP(scratches, ARRAY, 1, 0, u32, struct scratch);

static enum step try_claim(u32 round, u32 *claimed)
{
	u32 index = (bpf_get_smp_processor_id() + round) % host.scratch_count;
	struct scratch *s = slot_of(&scratches, index);

	if (!s || __sync_val_compare_and_swap(&s->busy, 0, 1))
		return AGAIN;
	*claimed = index;
	return DONE;
}

/* Returns an index, which is out of range when all are in use. */
GLOBAL int claim_scratch(void)
{
	u32 claimed = -1;

	bpf_loop(host.scratch_count, try_claim, &claimed, 0);
	return claimed;
}

INLINE void release(struct scratch *s)
{
	__sync_lock_test_and_set(&s->busy, 0);
}
