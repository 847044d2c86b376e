/* What the kernel programs and the daemon share. ebpf_agent/abi.py mirrors it, and a test
 * compares the two. Every hole is named, and integers are in host order. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum limit {
	MAX_PATH = 4096,
	MAX_ARGS = 65536, /* bytes recorded; rules see every argument */
	MAX_AGENTS = 8192,
	MAX_LINEAGE = 11, /* an agent and ten levels of sub-agents */
	MAX_BINDINGS = 16,
	MAX_PROFILES = 256,
	MAX_LAYERS = 8,
	MAX_RULES = 8192,
	MAX_CONDITIONS = 2048,
	MAX_SELECTORS = MAX_CONDITIONS,
	KEY_BITS = 3,
	MAX_CELLS = 1 << 21,
	MAX_OPS = 16,
	MAX_HOST = 256, /* a name's bytes with its NUL */
	MAX_HOSTS_PER_ADDRESS = 4,
	MAX_RESOLVERS = 4,
	MAX_SUFFIXES = 8,
	MAX_LISTED = 16, /* rules that ask, review or mark in one operation */
	MAX_MARKS = 64,
	RING_SIZE = 16 << 20,
	WORTH_A_BATCH = 1 << 14, /* bytes of allowed operations; fewer wait for others */
	NO_RULE = MAX_RULES - 1, /* the implicit default: allows, and comes after every rule */
};

enum op {
	OP_EXEC,
	OP_READ,
	OP_WRITE,
	OP_CONNECT,
	OP_LISTEN,
	OP_UNIX_CONNECT,
	OP_UNIX_LISTEN,
	OP_LOOKUP, /* a DNS query */
	/* No rule matches these: a layer's default decides. */
	OP_RAW_SOCKET, /* one whose peers the hooks can't see */
	OP_TRACE,
	OP_SIGNAL,
	OP_MOUNT,
	OP_KERNEL,
	/* Only in records. */
	OP_MARK,
};

/* In rising order of strictness. */
enum action {
	ACTION_ALLOW,
	ACTION_FLAG,
	ACTION_REVIEW,
	ACTION_ASK,
	ACTION_DENY,
	ACTION_KILL,
	ACTION_KILL_AGENT,
};

enum mode {
	MODE_ENFORCE,
	MODE_OBSERVE,
	MODE_DISABLED,
};

/* ---- Policy ---- */

enum callers {
	CALLERS_ALL,
	CALLERS_LISTED,	  /* by_program */
	CALLERS_UNLISTED, /* except_program */
};

enum rule_flag {
	RULE_SPARES_OWN = 1, /* it skips Unix sockets on which the agent or a sub-agent listens */
	RULE_UNRECORDED = 2, /* it only steers libc, so what it refuses is no violation */
};

struct rule {
	u16 ops;       /* a bit for each enum op that it matches */
	u16 condition; /* below MAX_CONDITIONS; its own, if it has callers or args */
	u8 action;
	u8 callers;
	u8 args; /* how many argument globs must match */
	u8 flags;
	u64 mark;	 /* the bit that it sets, or 0 */
	u64 when_marked; /* it matches only with one of these bits set, if there are any */
};

/* What a policy without it need not pay for. */
enum feature {
	FEATURE_MARKS = 1,
	FEATURE_SELECTORS = 2,
	FEATURE_PODS = 4, /* an unknown container waits for the daemon to say whose it is */
};

/* Within a layer the matching rule with the lowest number wins, so a default is a rule without
 * patterns, numbered after its layer's other rules. */
struct profile {
	u8 mode;
	u8 layers;	   /* 0 for a number that no profile has */
	u16 record;	   /* a bit for each enum op that is logged when allowed */
	u32 watches_hosts; /* its lookups, and the names in its connections, are read */
	u16 defaults[MAX_LAYERS][MAX_OPS];
	u8 layer_of[MAX_RULES]; /* 1 + the layer that holds a rule; 0 if none does */
};

/* Automata and lists share one array of cells.
 *
 * A state is an index s; 0 is the dead state. Its column c is cells[s + c], provided that the
 * cell's low CELL_TAG_BITS equal c + 1; otherwise the cell is another state's and the column is
 * absent. A cell's value is cell >> CELL_VALUE_SHIFT. Columns 0 to 255 give the next state for a
 * byte. CELL_EMITS is set in a transition whose target has COLUMN_EMIT. A start state never emits.
 *
 * A list is an index l: cells[l] is its length, and its items follow as plain numbers. */
enum cell {
	COLUMN_OTHER = 256, /* the next state for every other byte; always present */
	COLUMN_EMIT = 257,  /* a list that matches on arrival, whatever follows */
	COLUMN_PENDING =
		258, /* after a '/': a list of lists of rules that may yet match; each inner
			list stands for one position in the patterns, and is never shared */
	CELL_TAG_BITS = 9,
	CELL_EMITS = 1 << 9,
	CELL_VALUE_SHIFT = 10,
};

/* A path is fed as "/a/b/\0", and the root as "/\0". An abstract socket is fed as "@name\0", with
 * '@' for each NUL within it. An address is fed as 4 or 6, then its bytes, and a port as two bytes,
 * high first. An argument is fed with its closing NUL, and so is a host, in lower case and with no
 * final dot. Lists hold rule numbers, except as noted. */
enum automaton {
	AUTOMATON_ANCHORED,  /* paths */
	AUTOMATON_FLOATING,  /* paths whose pattern starts with "**", apart to avoid a product */
	AUTOMATON_WORKSPACE, /* the rest of a path that lies in the workspace */
	AUTOMATON_ADDRESS,   /* an address, for rules without ports */
	AUTOMATON_PORT,	     /* a port and then an address */
	AUTOMATON_CALLER,    /* the calling program's path; lists hold conditions */
	AUTOMATON_ARGUMENT,  /* lists hold condition << 8 | the glob's position, from 0 */
	AUTOMATON_HOST,	     /* a host, for rules without ports */
	AUTOMATON_HOST_PORT, /* a port and then a host */
	AUTOMATON_LOOKUP,    /* a host, for OP_LOOKUP */
	/* Whatever these emit says that the subject is a declared proxy. */
	AUTOMATON_PROXY,      /* a port, then an address or a host: no host starts with 4 or 6 */
	AUTOMATON_PROXY_NAME, /* a host */
	AUTOMATON_SELECTOR, /* a key, then a path or a uid; lists hold selector << KEY_BITS | key */
	AUTOMATON_COUNT,
};

/* What a selector may ask of a process. The kernel knows the first five. */
enum key {
	KEY_PROGRAM,
	KEY_USER,
	KEY_UNIT,
	KEY_CGROUP,
	KEY_DIRECTORY, /* the working one */
	KEY_DID,
	KEY_NAME,
	KEY_TEAM,
};

enum role {
	ROLE_SELECT,
	ROLE_GOVERN, /* a known agent's program, for where no ROLE_SELECT or ROLE_IGNORE matches */
	ROLE_IGNORE, /* this and the rest go by a program's real path only */
	ROLE_LAUNCHER,	/* sets a workload up, and is no part of it */
	ROLE_CONTAINER, /* likewise, while it still has the host's root */
	ROLE_WIDE,	/* a directory that is no workspace unless it is given as one */
};

struct selector {
	u32 print; /* of what it makes a process, which outlasts its place in the table */
	u16 profile;
	u8 role;
	u8 needs; /* a bit for each enum key that must match */
};

struct tables {
	u32 generation; /* never 0; changes with every load */
	u32 era;	/* the generation since which answers hold; a new mount does not end one */
	u32 pad;
	u32 starts[AUTOMATON_COUNT];
	u32 workspace_rules; /* a list of every rule in AUTOMATON_WORKSPACE, or 0 */
	u32 features;
	struct selector selectors[MAX_SELECTORS];
	struct rule rules[MAX_RULES];
	u32 cells[MAX_CELLS]; /* not last, so that the verifier sees room for any state's columns */
	struct profile profiles[MAX_PROFILES];
};

/* A file with several hard links, of which one is protected. */
struct link_key {
	u64 inode;
	u32 device; /* major << 20 | minor */
	u32 index;  /* counts the file's protected names from 0 */
};

/* A path without a closing '/': the root is empty. */
struct text {
	u32 length;
	char bytes[MAX_PATH];
};

/* ---- Agents ---- */

/* An instance's number is never reused, and modulo MAX_AGENTS it is its slot in the agents map. */
struct binding {
	u32 profile;
	u32 workspace; /* the instance that keys the workspaces map, or 0 */
	u32 selector;  /* the print of the one that added it, or 0 */
};

/* What an operator has put on an agent. A new sub-agent starts with its parent's. */
enum hold {
	HOLD_QUARANTINE = 1, /* it may only read */
	HOLD_FORKS = 2,	     /* it forks faster than it can be frozen */
	HOLD_EVERYTHING = 4, /* it is frozen, so it has no business in a hook */
	/* The rest are the daemon's, kept here to outlast it. */
	HOLD_FROZEN_BY_OWNER = 8,
	HOLD_FROZEN_BY_ROOT = 16,
};

/* Of an instance that the kernel made for a selector. */
struct birth {
	u64 time; /* CLOCK_BOOTTIME */
	u32 pid;
	u32 uid;
	u32 bindings; /* how many of the last ones are its own */
	u32 unseen;   /* by the daemon */
};

struct agent {
	u32 instance; /* 0 until the slot is filled in */
	u32 taken;    /* the same number, but earlier; 0 in a free slot */
	u32 view;     /* inode number of the mount namespace that names its files */
	u32 doomed;   /* every process is killed at its next hook */
	u32 forks;
	u32 holds;
	u32 epoch; /* a change forgets which of its operations were allowed */
	u32 share; /* of the ring, that a root instance's tree has used: see has_room() */
	struct birth birth;
	u64 started; /* nanoseconds since 1970, of the root instance */
	/* These four count only in a root instance, for its whole tree. */
	u64 marks;
	u64 observed_marks;	  /* only observing layers see these */
	u32 pleaded;		  /* records that went into the ring of pleas */
	u32 heard;		  /* and that the daemon has read */
	u32 lineage[MAX_LINEAGE]; /* its ancestors and itself, then zeros */
	u32 binding_count;
	struct binding bindings[MAX_BINDINGS];
};

/* With no instance and no deadline, it is no agent's. */
struct container {
	u64 deadline; /* CLOCK_BOOTTIME, until which it waits for the daemon */
	u32 instance;
	u32 pad;
};

enum tag_flag {
	TAG_TAINTED = 1, /* may run code of the agent's choosing */
	TAG_TRUSTED = 2, /* was let through as a listed program, so its memory may hold secrets */
	TAG_LOADER = 4,	 /* is ld.so, and has yet to map its program */
	TAG_PARKED = 8,	 /* the daemon may have parked one of its threads */
};

/* Kept in the task storage of a thread-group leader. */
struct tag {
	u32 instance;
	u32 flags;
	u64 birth; /* tells apart the processes that have had one pid */
};

struct member {
	u32 instance;
	u32 pid;
	u64 birth;
};

/* ---- Hosts ---- */

/* In network order, with IPv4 as ::ffff:a.b.c.d. */
struct address {
	u32 words[4];
};

/* The rest is zeros. */
struct host_name {
	u8 bytes[MAX_HOST];
} __attribute__((aligned(4)));

/* What /etc/resolv.conf says in one view. */
struct resolvers {
	u32 count;
	u32 suffix_count;
	struct address addresses[MAX_RESOLVERS];
	struct host_name suffixes[MAX_SUFFIXES];
};

struct address_key {
	u32 scope;   /* a view, for its /etc/hosts; a root instance, for the answers that it got */
	u32 network; /* for an answer, the inode number of the namespace in which it came */
	struct address address;
};

struct host_names {
	u32 count; /* ever added; the newest replaces the oldest */
	struct host_name names[MAX_HOSTS_PER_ADDRESS];
};

enum route {
	ROUTE_DIRECT,
	ROUTE_PROXY,
	ROUTE_RESOLVER,
	ROUTE_REFUSED, /* it sends nothing more, and waits for the daemon to hang up */
};

/* Where one of a watched agent's sockets leads, by its cookie. Through a proxy, that is where its
 * last request went. */
struct destination {
	struct address address;
	u16 port;
	u8 has_address;
	u8 route;
	struct host_name host;
};

/* ---- Events ---- */

enum event_flag {
	EVENT_OBSERVED = 1,   /* from an observing layer */
	EVENT_UNRESOLVED = 2, /* denied because its target could not be named */
	EVENT_TRUNCATED = 4,  /* more arguments than MAX_ARGS */
	EVENT_SECOND_NAME =
		8,	    /* a rename or link that would take the file out of the rule's reach */
	EVENT_ADDRESS = 16, /* the target is a port and an address, as fed to the automata */
	EVENT_HOST = 32,   /* a host stands in place of the args; the target may lack its address */
	EVENT_PACKET = 64, /* seen on the wire, so killing and hanging up are left to the daemon */
	EVENT_QUARANTINED = 128,
	EVENT_UNANSWERED = 256, /* a question, with no daemon to answer it */
	EVENT_UNHELD = 512,	/* a question about an operation that can't be made to wait */
};

/* Followed by args (each with its NUL), target, program and cwd. */
struct event {
	u64 time; /* CLOCK_BOOTTIME, in nanoseconds */
	u64 birth;
	u32 instance;
	u32 generation;
	u32 pid;
	u32 ppid;
	u32 uid;
	u32 args_length;
	u16 target_length;
	u16 program_length;
	u16 cwd_length;
	u16 rule;
	u8 op;
	u8 action;
	u16 flags;
	u32 pad;
};

/* ---- Questions ---- */

struct rule_list {
	u32 count;
	u16 rules[MAX_LISTED];
};

enum plea_kind {
	PLEA_ASK,
	PLEA_UNHELD, /* it was refused, but the answer may serve a retry */
	PLEA_PARK,
	/* The rest have only a pid. */
	PLEA_SIGNALLED,
	PLEA_NEWCOMER,	/* a selector has made it an instance */
	PLEA_CONTAINER, /* it waits to enter one that is unknown */
	PLEA_CHANGED,	/* it has a new user or cgroup */
};

/* The first two kinds are followed by an event. */
struct plea {
	u64 ticket;   /* one wait's; never reused */
	u64 question; /* a fingerprint of all that is asked */
	u64 marks;
	u64 cookie; /* of the socket, if a packet waits and no thread */
	u32 pid;
	u32 thread;
	u32 root;
	u32 kind;
	struct rule_list asks;
	u32 pad;
};

struct reply {
	u64 until; /* CLOCK_BOOTTIME */
	u32 allowed;
	u32 once;
};

/* ---- The sensor itself ---- */

/* Found by survey.bpf.c, and constant in the sensor. */
struct host {
	u64 rename_lock; /* kernel addresses; 0 if hidden, which turns the cache off */
	u64 mount_lock;
	u64 root; /* the address of the entry that is process 1's root directory */
	u64 seed;
	u32 pid_level; /* depth of the daemon's pid namespace */
	u32 scratch_count;
	int preempt_mode; /* the kernel's preempt_dynamic_mode, or -1 */
	u32 daemon;	  /* its pid, as the kernel knows it */
	u64 sees_moves;	  /* the kernel has the function that files.c hooks for them */
};

struct counters {
	u64 events_lost;
	u64 directory_changes; /* after which a cached name may mean another place */
	u64 answers;	       /* that gave an address a new name */
	u64 tickets;
	u64 answerer; /* host.daemon while the daemon answers questions, and otherwise 0 */
	u64 last_instance;
	u64 selected;  /* instances that the kernel has made */
	u64 boot_time; /* nanoseconds since 1970 */
	/* The rest are the daemon's, kept here to outlast it. */
	u64 events_unstored;
	u64 losses_recorded;
	u64 events_in_hand; /* taken from the ring, and not yet stored */
};
