/* What bcc.c tells the daemon. ebpf_agent/kernel/bcc/traces.py mirrors it. Include abi.h first. */
#pragma once

enum { TRACED_ARGS = 32768 }; /* a perf record holds 64 KiB in all */

enum trace_kind {
	TRACE_NONE,
	TRACE_CALLER, /* it is about to exec, after which its program is gone */
	TRACE_EXEC,   /* the other place is its working directory, and the name that it invoked */
	TRACE_SCRIPT, /* likewise, and the place is the interpreter */
	TRACE_OPEN,
	TRACE_WRITE,
	TRACE_RENAME,
	TRACE_LINK,
	TRACE_CONNECT,
	TRACE_SEND,
	TRACE_BIND,
	TRACE_LISTEN,
	TRACE_RAW_SOCKET,
	TRACE_KERNEL,
	/* Each of these may hide other operations. */
	TRACE_MOUNT,
	TRACE_IO_URING,
	TRACE_COMPAT,
};

enum trait {
	TRAIT_READS = 1,
	TRAIT_WRITES = 2,
	TRAIT_FOLLOWS = 4, /* a symlink at the end of the name */
	TRAIT_EXCHANGES = 8,
	TRAIT_DATAGRAM = 16,
	TRAIT_USERS_PROGRAM = 32, /* root does not own it */
};

/* A program or a start is a real path: its names, last first, each with its NUL. */
enum piece {
	PIECE_PROGRAM,
	PIECE_START,
	PIECE_NAME, /* as the caller gave it, to be looked up from the start */
	PIECE_OTHER_START,
	PIECE_OTHER_NAME,
	PIECE_DATA, /* arguments, or a struct sockaddr */
	PIECE_COUNT,
};

/* Followed by its pieces. */
struct trace {
	struct event event; /* with no verdict and no lengths, and timed by CLOCK_MONOTONIC */
	struct link_key link;
	struct address address; /* of a listener; IPv4 is the first word */
	u16 port;
	u16 family;
	u16 kind;
	u16 traits;
	u16 ends[PIECE_COUNT]; /* 0 if it is left out */
	u32 pad;
};
