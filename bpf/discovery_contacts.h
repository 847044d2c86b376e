/* Whom a process talks to: by address when it connects, and by name in the first bytes it sends. */
#pragma once
#include "discovery_trails.h"
#include "peers.h"
#include "protocols.h"

enum { MAX_BYTES_FED = 1024, MAX_OPENINGS = 4096 };

/* A connection that has yet to name its peer. */
struct opening {
	u32 pid;
	u32 port;
	struct address address;
	u32 next; /* sequence number */
	u32 fed;
	u32 at, end; /* of the payload that is still to be read */
	u32 finding;
	u32 pad;
	struct phrase phrase;
	struct parser parser;
};

MAP(openings, LRU_HASH, MAX_OPENINGS, 0, u64, struct opening);
COUNTS(opening_counts);

INLINE int read_headers(struct __sk_buff *packet, struct segment_head *segment, int datagram);

/* Returns the state after the port. */
INLINE u32 match_port(struct trail *trail, struct phrase *phrase, u32 port)
{
	phrase->bytes[0] = port >> 8;
	phrase->bytes[1] = port;
	return (u32)match_phrase(&trail->clues, phrase, start_of(SENSE_ENDPOINT), 0, 2) >>
	       RESULT_SHIFT;
}

/* Keeps the peer, if it is what gave the process the first of these signs. */
INLINE void keep_peer(struct trail *trail, const struct opening *o, u64 before, u32 port)
{
	u64 gained = signs_of(&trail->clues) & ~before;

	if (gained & SIGN_CONTACT || (gained & SIGN_CALL && !(before & SIGN_CONTACT))) {
		trail->address = o->address;
		trail->port = port;
		bpf_probe_read_kernel_str(&trail->host, MAX_HOST, &o->parser.name);
	}
}

/* The current process opens a TCP connection. */
INLINE void notice_connection(u64 cookie, const struct address *address, u16 port)
{
	u32 pid = key_of(bpf_get_current_task_btf());
	const struct trail *zeros = slot_of(&blank, 0);

	if (!pid || !zeros)
		return;
	struct trail *trail = slot_of(&trails, pid) ?: store_trail(pid, zeros);

	if (!add_for_socket(&openings, &opening_counts, cookie, zeros))
		bpf_map_update_elem(&openings, &cookie, zeros, ONLY_IF_PRESENT);
	struct opening *o = bpf_map_lookup_elem(&openings, &cookie);

	if (!trail || !o)
		return;
	u64 before = signs_of(&trail->clues);

	o->pid = pid;
	o->port = port;
	o->address = *address;
	describe_process(trail);
	add_signs(&trail->clues, SIGN_CONNECTED);
	u32 state = match_port(trail, &o->phrase, port);

	o->phrase.bytes[0] = 0;
	__builtin_memcpy(&o->phrase.bytes[1], address, sizeof *address);
	if (match_phrase(&trail->clues, &o->phrase, state, 0, 1 + sizeof *address) & NEWS ||
	    !(before & SIGN_CONNECTED)) {
		keep_peer(trail, o, before, port);
		sight(trail);
	}
}

INLINE void forget_connection(u64 cookie)
{
	drop_for_socket(&openings, &opening_counts, cookie);
}

/* An SDK's socket may have the agent's ID in its name. */
INLINE void notice_unix_socket(u64 path, u32 length)
{
	u32 pid = key_of(bpf_get_current_task_btf());
	struct phrase name = {};
	struct clues found = {};

	bpf_probe_read_kernel(name.bytes, below(length, sizeof name), (void *)path);
	if (!pid || !(match_phrase(&found, &name, start_of(SENSE_SOCKET), 0, length + 1) & NEWS))
		return;
	struct trail *trail = slot_of(&trails, pid) ?: store_trail(pid, slot_of(&blank, 0));

	if (!trail ||
	    !(match_phrase(&trail->clues, &name, start_of(SENSE_SOCKET), 0, length + 1) & NEWS))
		return;
	bpf_probe_read_kernel_str(trail->claim, MAX_CLAIM, name.bytes);
	describe_process(trail);
	sight(trail);
}

struct overhearing {
	struct __sk_buff *packet;
	struct opening *opening;
};

/* Most of a ClientHello is of no interest, and need not be fed. */
INLINE u32 skip_in_hello(struct parser *p, u32 most)
{
	if (p->protocol != PROTOCOL_TLS || p->record_type != TLS_HANDSHAKE)
		return 0;
	u32 count = p->pass < most ? p->pass : most;

	if (count > p->record_left || count >= p->left)
		return 0;
	p->pass -= count;
	p->record_left -= count;
	p->left -= count;
	return count;
}

/* Returns whether there is more to wait for. */
GLOBAL int overhear(struct opening *o, u8 byte)
{
	if (!o)
		return 0;
	o->finding = feed(&o->parser, byte);
	o->at++;
	o->at += skip_in_hello(&o->parser, o->end - o->at);
	if (!o->finding && (++o->fed >= MAX_BYTES_FED || o->parser.protocol == PROTOCOL_OPAQUE))
		o->finding = FOUND_NONSENSE;
	return !o->finding && o->at < o->end;
}

static enum step overhear_step(u32 round, struct overhearing *c)
{
	u8 byte;

	if (bpf_skb_load_bytes(c->packet, c->opening->at, &byte, 1))
		return DONE;
	return again_if(overhear(c->opening, byte));
}

GLOBAL int match_peer_name(struct trail *trail, struct opening *o, u32 port)
{
	if (!trail || !o)
		return 0;
	const struct parser *p = &o->parser;
	u32 state = match_port(trail, &o->phrase, port);

	return MATCH(&trail->clues, p->name.bytes, state, p->length + 1) |
	       MATCH(&trail->clues, p->name.bytes, start_of(SENSE_HOST), p->length + 1);
}

SEC("cgroup_skb/egress") int notice_sent(struct __sk_buff *packet)
{
	u64 cookie = bpf_get_socket_cookie(packet);
	struct opening *o = find_for_socket(&openings, &opening_counts, cookie);
	struct segment_head head;

	if (!o || !read_headers(packet, &head, 0) || head.at == head.end ||
	    (o->fed && head.sequence != o->next))
		return 1;
	struct overhearing overhearing = {packet, o};
	struct trail *trail = slot_of(&trails, o->pid);
	u32 length = head.end - head.at, result = 0, first = !o->fed;

	o->next = head.sequence + length;
	o->at = head.at;
	o->end = head.end;
	bpf_loop(MAX_BYTES_FED, overhear_step, &overhearing, 0);
	if (trail && signs_of(&trail->clues) & SIGN_DESCRIBED) {
		u64 before = signs_of(&trail->clues);
		u64 size = below(length < sizeof o->phrase ? length - 1 : -1, sizeof o->phrase) + 1;
		int proxied = o->parser.protocol == PROTOCOL_HTTP &&
			      o->parser.flags & (HTTP_CONNECT | HTTP_ABSOLUTE);
		u32 port = proxied ? o->parser.port : o->port;

		if (first && !bpf_skb_load_bytes(packet, head.at, o->phrase.bytes, size))
			result = match_phrase(&trail->clues, &o->phrase, start_of(SENSE_REQUEST), 0,
					      size);
		if (o->finding == FOUND_NAME)
			result |= match_peer_name(trail, o, port);
		if (result & NEWS) {
			keep_peer(trail, o, before, port);
			sight(trail);
		}
	}
	if (o->finding)
		forget_connection(cookie);
	return 1;
}
