/* Judges a peer, which has a port, and an address or a host name or both. */
#pragma once
#include "operation.h"

#define MAPPED __builtin_bswap32(0xffff)
#define LOOPBACK __builtin_bswap32(0x7f000001)

enum { DNS_PORT = 53 };

INLINE int is_v4(const struct address *address)
{
	return !(address->words[0] | address->words[1]) && address->words[2] == MAPPED;
}

INLINE int is_same(const struct address *a, const struct address *b)
{
	return !((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]) |
		 (a->words[2] ^ b->words[2]) | (a->words[3] ^ b->words[3]));
}

INLINE void clear_host(struct host_name *name)
{
	__builtin_memset(name, 0, sizeof *name);
}

INLINE void put_port(struct name *name, u32 length, u16 port)
{
	name->start = MAX_PATH - length - 2;
	u8 *head = text_of(name);

	head[0] = port >> 8;
	head[1] = port;
}

/* Spells s->peer as the automata read it: its address in s->target, and its host in s->second and
 * in the event. */
GLOBAL int spell_peer(struct scratch *s)
{
	if (!s)
		return 0;
	const struct destination *peer = &s->peer;
	u32 length = !peer->has_address ? 0 : is_v4(&peer->address) ? 4 : 16;

	__builtin_memcpy(&s->target.bytes[MAX_PATH - 16], &peer->address, 16);
	s->target.bytes[below(MAX_PATH - length - 1, MAX_PATH)] = length == 16 ? 6 : 4;
	put_port(&s->target, length + 1, peer->port);
	s->event.flags = (s->event.flags & EVENT_PACKET) | EVENT_ADDRESS;
	s->event.args_length = 0;
	if (!peer->host.bytes[0])
		return 0;
	length = bpf_probe_read_kernel_str(s->text, MAX_HOST, peer->host.bytes) - 1;
	copy_path(&s->second, s->text, length);
	s->second.bytes[MAX_PATH] = 0;
	s->second.end = MAX_PATH + 1;
	put_port(&s->second, length, peer->port);
	s->event.flags |= EVENT_HOST;
	s->event.args_length = length;
	return 0;
}

INLINE void scan_address(struct scratch *s, const struct tables *t, enum automaton which, u32 skip)
{
	scan(&s->matches, t, &s->target, t->starts[which], s->target.start + skip);
}

INLINE void scan_host(struct scratch *s, const struct tables *t, enum automaton which, u32 skip)
{
	if (s->peer.host.bytes[0])
		scan(&s->matches, t, &s->second, t->starts[which], s->second.start + skip);
}

/* Fills s->matches for s->peer, and starts a new outcome. If `may_be_proxy`, returns whether it is
 * a declared proxy; what goes through one is judged later, so no default applies to it. */
GLOBAL int match_peer(struct scratch *s, const struct tables *t, int may_be_proxy)
{
	if (!s || !t)
		return 0;
	spell_peer(s);
	clear_outcome(s);
	clear_matches(&s->matches);
	if (may_be_proxy && s->op == OP_LOOKUP) {
		scan_host(s, t, AUTOMATON_PROXY_NAME, 2);
	} else if (may_be_proxy) {
		scan_address(s, t, AUTOMATON_PROXY, 0);
		scan_host(s, t, AUTOMATON_PROXY, 0);
	}
	int proxy = s->no_default = s->matches.count != 0;

	clear_matches(&s->matches);
	if (s->op == OP_LOOKUP) {
		scan_host(s, t, AUTOMATON_LOOKUP, 2);
	} else {
		scan_address(s, t, AUTOMATON_PORT, 0);
		scan_address(s, t, AUTOMATON_ADDRESS, 2);
		scan_host(s, t, AUTOMATON_HOST_PORT, 0);
		scan_host(s, t, AUTOMATON_HOST, 2);
	}
	s->matches.shared = s->matches.count;
	return proxy;
}

/* Is remembered of a socket that should be watched and can't be, so that it sends nothing. */
INLINE u64 barred_print(u64 cookie)
{
	return mix(~host.seed, cookie);
}

GLOBAL int is_resolver(u32 view, const struct address *address)
{
	const struct resolvers *known = slot_of(&resolvers, view);

	for (u32 i = 0; known && address && i < MAX_RESOLVERS && i < known->count; i++)
		if (is_same(&known->addresses[i], address))
			return 1;
	return 0;
}

/* Whether any of the agent's profiles needs to know host names. */
GLOBAL int watches_hosts(u32 instance, const struct tables *t)
{
	const struct agent *agent = agent_at(instance);

	for (u32 i = 0; agent && t && i < MAX_BINDINGS && i < agent->binding_count; i++) {
		const struct profile *profile = profile_at(t, agent->bindings[i].profile);

		if (profile->watches_hosts && profile->mode != MODE_DISABLED)
			return 1;
	}
	return 0;
}
