/* Reads what the watched sockets send, and what resolvers answer. A packet is the kernel's own
 * copy, which the sender can no longer change, and an answer is seen before its reader wakes. */
#include "discovery_contacts.h"
#include "peers.h"
#include "protocols.h"

enum { DROP, PASS };
enum { IP_TCP = 6, IP_UDP = 17, UDP_HEADER_SIZE = 8, TCP_SYN = 2 };

struct reading {
	struct __sk_buff *packet;
	struct scratch *s;
	const struct tables *t;
	struct watched *socket;
	struct parser *parser;
};

/* Finds the payload. Returns whether the headers are plain: options could route it elsewhere. */
INLINE int read_headers(struct __sk_buff *packet, struct segment_head *segment, int datagram)
{
	u8 ip[24], head[14];

	if (bpf_skb_load_bytes(packet, 0, ip, sizeof ip))
		return 0;
	u32 size = ip[0] == 0x45 ? 20 : ip[0] >> 4 == 6 ? 40 : 0;

	if (!size || (size == 20 ? ip[9] : ip[6]) != (datagram ? IP_UDP : IP_TCP))
		return 0;
	segment->source = (struct address){{0, 0, MAPPED}};
	if (size == 20)
		__builtin_memcpy(&segment->source.words[3], &ip[12], 4);
	else
		__builtin_memcpy(&segment->source, &ip[8], 16);
	__builtin_memset(head, 0, sizeof head);
	if (datagram ? bpf_skb_load_bytes(packet, size, head, UDP_HEADER_SIZE)
		     : bpf_skb_load_bytes(packet, size, head, sizeof head))
		return 0;
	segment->source_port = head[0] << 8 | head[1];
	segment->opens = head[13] & TCP_SYN ? 1 : 0;
	segment->sequence =
		(head[4] << 24 | head[5] << 16 | head[6] << 8 | head[7]) + segment->opens;
	segment->at = size + (datagram ? UDP_HEADER_SIZE : head[12] >> 4 << 2);
	segment->end = packet->len;
	return segment->at <= segment->end;
}

/* Leaves out what the stream has seen before. Returns whether nothing is missing before the rest.
 */
INLINE int follow(struct stream *stream, struct segment_head *segment, u8 protocol, u8 to_proxy)
{
	if (segment->opens && (!stream->open || stream->first != segment->sequence)) {
		__builtin_memset(&stream->parser, 0, __builtin_offsetof(struct parser, name));
		stream->parser.protocol = protocol;
		stream->parser.to_proxy = to_proxy;
		stream->first = stream->next = segment->sequence;
		stream->open = 1;
	}
	u32 length = segment->end - segment->at, seen = stream->next - segment->sequence;

	if (!length)
		return 1;
	if (!stream->open || (int)seen < 0)
		return 0;
	segment->at += seen < length ? seen : length;
	stream->next += segment->end - segment->at;
	return 1;
}

struct parsing {
	struct scratch *s;
	struct parser *parser;
};

static enum step parse_step(u32 index, struct parsing *c)
{
	struct segment *segment = &c->s->segment;

	segment->finding = feed(c->parser, segment->chunk[below(index, sizeof segment->chunk)]);
	segment->head.at++;
	return again_if(!segment->finding && !c->parser->skip &&
			c->parser->protocol != PROTOCOL_OPAQUE);
}

/* Feeds the parser the next part of the payload, up to its first finding. Returns whether there was
 * a part left. */
INLINE int parse_on(struct reading *r)
{
	struct parsing parsing = {r->s, r->parser};
	struct segment *segment = &r->s->segment;
	u64 left = segment->head.end - segment->head.at;
	u64 skipped = r->parser->skip < left ? r->parser->skip : left;

	r->parser->skip -= skipped;
	segment->head.at += skipped;
	left -= skipped;
	segment->finding = FOUND_NOTHING;
	if (!left || r->parser->protocol == PROTOCOL_OPAQUE)
		return 0;
	u64 size = below(left < sizeof segment->chunk ? left - 1 : -1, sizeof segment->chunk) + 1;

	if (bpf_skb_load_bytes(r->packet, segment->head.at, segment->chunk, size))
		segment->finding = FOUND_NONSENSE;
	else
		bpf_loop(size, parse_step, &parsing, 0);
	return 1;
}

/* Copies a name, with zeros after it. */
INLINE void copy_host(struct host_name *to, const struct host_name *from)
{
	clear_host(to);
	bpf_probe_read_kernel_str(to, sizeof *to, from);
}

GLOBAL int is_same_host(const struct host_name *a, const struct host_name *b)
{
	for (u32 i = 0; a && b && i < MAX_HOST; i += 8)
		if (*(u64 *)&a->bytes[i] != *(u64 *)&b->bytes[i])
			return 0;
	return 1;
}

INLINE u64 question_print(struct scratch *s, u16 id)
{
	u64 print = mix(mix(host.seed, s->segment.cookie), id);

	return mix_host(s, print);
}

/* Takes the index-th search suffix off s->peer's host. Returns whether it had that suffix. */
GLOBAL int strip_suffix(struct scratch *s, u32 index)
{
	if (!s)
		return 0;
	const struct resolvers *known = slot_of(&resolvers, s->walk.view);

	if (!known || index >= known->suffix_count)
		return 0;
	const struct host_name *suffix = &known->suffixes[below(index, MAX_SUFFIXES)];
	struct host_name *tail = (void *)s->spare.bytes;
	long dot = bpf_probe_read_kernel_str(tail, MAX_HOST, &s->peer.host) -
		   bpf_probe_read_kernel_str(tail, MAX_HOST, suffix) - 1;
	u8 *end = &s->peer.host.bytes[below(dot, MAX_HOST)];

	copy_host(tail, (void *)end + 1);
	if (dot < 1 || *end != '.' || !is_same_host(tail, suffix))
		return 0;
	*end = 0;
	return 1;
}

INLINE int would_refuse(const struct scratch *s)
{
	return is_refused(s) || s->outcome.observed.action >= ACTION_DENY;
}

INLINE void judge_name(struct scratch *s, const struct tables *t, int by_rules_alone)
{
	match_peer(s, t, s->op == OP_LOOKUP);
	s->no_default |= by_rules_alone;
	count_votes(s, t);
}

/* libc gives up on a name if one of its search variants can't be sent, so the variants of an
 * allowed name go through, for the resolver to answer that they do not exist. */
INLINE void judge_lookup(struct scratch *s, const struct tables *t, const struct host_name *name)
{
	s->op = OP_LOOKUP;
	judge_name(s, t, 1);
	for (u32 i = 0, refused = would_refuse(s); !refused && i < MAX_SUFFIXES; i++) {
		if (!strip_suffix(s, i))
			continue;
		judge_name(s, t, 0);
		copy_host(&s->peer.host, name);
		if (!would_refuse(s))
			return;
	}
	judge_name(s, t, 0);
}

INLINE void describe_packet(struct scratch *s, const struct tables *t, const struct watched *socket)
{
	struct event *e = &s->event;

	describe_target(s, t);
	e->birth = socket->birth;
	e->pid = socket->pid;
	e->ppid = socket->ppid;
	e->uid = socket->uid;
	recall_caller(s);
	e->program_length = append(s, e->args_length + e->target_length, &s->spare);
}

/* Asks, reports and marks, as the outcome says. Returns the packet's turn. */
GLOBAL int finish_packet(struct scratch *s, const struct tables *t, struct watched *socket)
{
	if (!s || !t || !socket)
		return STOP;
	describe_packet(s, t, socket);
	socket->waits_for_marks = s->only_marked;
	if (s->outcome.asks.count && !is_refused(s) && consult_for_packet(s, &socket->wait) == WAIT)
		return WAIT;
	socket->wait.question = 0;
	/* Before the report, on which the daemon looks for the socket to hang up. */
	if (is_refused(s) && (!socket->datagram || socket->to.route != ROUTE_RESOLVER))
		socket->to.route = ROUTE_REFUSED;
	if (is_worth_reporting(s, t))
		report(s);
	if (s->outcome.enforced.action == ACTION_KILL_AGENT)
		doom(s->instance);
	if (is_refused(s))
		return STOP;
	set_marks(s, t);
	return GO;
}

/* Makes s->peer what the finding names. Returns whether that needs a verdict. */
INLINE int take_name(struct scratch *s, struct watched *socket, struct parser *p)
{
	struct destination *peer = &s->peer;
	int request = s->segment.finding == FOUND_REQUEST;
	enum literal literal = read_literal(p);

	copy_host(&peer->host, &p->name);
	if (!request)
		return !literal && p->length && !is_same_host(&peer->host, &socket->to.host);
	if (literal == ODD_LITERAL || !p->length || !p->port)
		s->segment.finding = FOUND_NONSENSE;
	peer->port = p->port;
	peer->has_address = literal == IPV4_LITERAL;
	if (peer->has_address) {
		peer->address = p->address;
		peer->address.words[3] = peer->address.words[3] ?: LOOPBACK;
		clear_host(&peer->host);
	}
	return 1;
}

static enum step send_step(u32 round, struct reading *r)
{
	struct scratch *s = r->s;
	const struct tables *t = r->t;
	struct watched *socket = r->socket;
	struct parser *p = r->parser;
	struct segment *segment = &s->segment;
	int lookup = p->protocol == PROTOCOL_DNS_QUERIES;

	if (!parse_on(r)) {
		if (!lookup || !is_within_question(p))
			return DONE;
		segment->finding = FOUND_NONSENSE; /* that much of the name would leave unjudged */
	}
	if (!segment->finding)
		return AGAIN;
	bpf_probe_read_kernel(&s->peer, sizeof s->peer, &socket->to);
	s->op = OP_CONNECT;
	s->unrecorded = 0;
	if (segment->finding != FOUND_NONSENSE && !lookup && !take_name(s, socket, p))
		return AGAIN;
	if (segment->finding == FOUND_NONSENSE) {
		bpf_probe_read_kernel(&s->peer, sizeof s->peer, &socket->to);
		match_peer(s, t, 0);
		s->matches.overflowed = s->no_default = 1;
		count_votes(s, t);
		p->protocol = PROTOCOL_OPAQUE; /* an observing profile lets it go on */
	} else if (lookup) {
		copy_host(&s->peer.host, &p->name);
		s->peer.has_address = 0;
		judge_lookup(s, t, &p->name);
		u64 question = question_print(s, p->id);
		u8 yes = 1;

		bpf_map_update_elem(&questions, &question, &yes, 0);
		if (!would_refuse(s))
			return AGAIN;
	} else {
		judge_name(s, t, 0);
		bpf_probe_read_kernel(&socket->to, sizeof s->peer, &s->peer);
	}
	segment->turn = finish_packet(s, t, socket);
	if (segment->turn == WAIT) /* the rest is read when it comes again */
		socket->sent.next -= segment->head.end - segment->head.at;
	return again_if(segment->turn == GO);
}

/* Returns the socket's parser for this direction, or NULL if the packet is out of order. */
INLINE struct parser *take_parser(struct scratch *s, struct watched *socket, struct stream *stream,
				  u8 protocol)
{
	if (!socket->datagram)
		return follow(stream, &s->segment.head, protocol, socket->to.route == ROUTE_PROXY)
			       ? &stream->parser
			       : NULL;
	s->parser.protocol = protocol;
	s->parser.skip = 0;
	begin_dns_message(&s->parser, s->segment.head.end - s->segment.head.at);
	return &s->parser;
}

INLINE int take_owner(struct operation *o, const struct watched *socket)
{
	o->agent = agent_at(socket->instance);
	return o->agent && o->agent->instance == socket->instance && take_tables(o);
}

INLINE int begin_packet(struct operation *o, const struct watched *socket, u64 cookie,
			const struct segment_head *head)
{
	if (!take_owner(o, socket) || !begin(o, OP_CONNECT))
		return 0;
	o->s->segment.cookie = cookie;
	o->s->segment.head = *head;
	o->s->segment.turn = GO;
	o->s->event.flags = EVENT_PACKET;
	return 1;
}

INLINE void know_caller(struct scratch *s, const struct tables *t, const struct watched *socket)
{
	give_caller(s, &socket->caller);
	s->known = recall_caller(s) && match_caller(s, t) ? FACT_CALLER : 0;
}

/* Judges where the socket leads again, if it waits for an answer or its tree has gained a mark.
 * This sees what socket_sendmsg does not, such as sendfile() on 6.1. Returns whether it may send.
 */
INLINE int is_still_allowed(struct watched *socket, u64 cookie)
{
	struct segment_head head = {};
	struct operation o;

	if (!take_owner(&o, socket) || (!socket->wait.question && socket->marks == marks_print(&o)))
		return 1;
	if (!begin_packet(&o, socket, cookie, &head))
		return 0;
	struct scratch *s = o.s;

	know_caller(s, o.t, socket);
	s->only_marked = !socket->wait.question || socket->waits_for_marks;
	bpf_probe_read_kernel(&s->peer, sizeof s->peer, &socket->to);
	judge_name(s, o.t, 0);
	int allowed = finish_packet(s, o.t, socket) == GO;

	if (allowed)
		socket->marks = marks_print(&o);
	release(s);
	return allowed;
}

SEC("cgroup_skb/egress") int sent(struct __sk_buff *packet)
{
	u64 cookie = bpf_get_socket_cookie(packet);
	struct watched *socket = find_watched(cookie);
	struct operation o;
	struct segment_head head;

	if (is_quiet(barred_print(cookie)))
		return DROP;
	if (!socket)
		return PASS;
	int unread = socket->datagram &&
		     socket->to.route != ROUTE_RESOLVER; /* it is watched for marks, or to ask */

	if (!unread && !read_headers(packet, &head, socket->datagram))
		return DROP;
	/* Acknowledgements and resets always pass, so that the peer learns of a hang-up. */
	if (!unread && head.at == head.end && !head.opens)
		return PASS;
	if (socket->to.route == ROUTE_REFUSED || !is_still_allowed(socket, cookie))
		return DROP;
	if (unread || (socket->sent.parser.protocol == PROTOCOL_OPAQUE && !head.opens))
		return PASS;
	/* With gso_size, one datagram is about to become several. */
	if ((socket->datagram && packet->gso_size) || !begin_packet(&o, socket, cookie, &head))
		return DROP;
	struct scratch *s = o.s;
	u8 protocol = socket->to.route == ROUTE_RESOLVER ? PROTOCOL_DNS_QUERIES : PROTOCOL_UNKNOWN;
	struct reading reading = {packet, s, o.t, socket,
				  take_parser(s, socket, &socket->sent, protocol)};

	if (reading.parser && s->segment.head.at != s->segment.head.end) {
		know_caller(s, o.t, socket);
		bpf_loop(MAX_ROUNDS, send_step, &reading, 0);
	}
	int passes = reading.parser && s->segment.turn == GO;

	release(s);
	return below(passes, 2);
}

INLINE void learn(struct scratch *s, const struct address_key *key)
{
	struct host_names *known = bpf_map_lookup_elem(&answers, key);
	struct counters *count = slot_of(&counters, 0);

	if (!known) {
		s->names.count = 0;
		bpf_map_update_elem(&answers, key, &s->names, ONLY_IF_ABSENT);
		known = bpf_map_lookup_elem(&answers, key);
	}
	if (!known || !count)
		return;
	for (u32 i = 0; i < MAX_HOSTS_PER_ADDRESS; i++)
		if (i < known->count && is_same_host(&known->names[i], &s->peer.host))
			return;
	u32 next = known->count;

	copy_host(&known->names[below(next, MAX_HOSTS_PER_ADDRESS)], &s->peer.host);
	known->count = next + 1;
	__sync_fetch_and_add(&count->answers, 1);
}

static enum step receive_step(u32 round, struct reading *r)
{
	struct scratch *s = r->s;
	struct parser *p = r->parser;

	if (!parse_on(r) || s->segment.finding == FOUND_NONSENSE)
		return DONE;
	if (s->segment.finding != FOUND_ADDRESS)
		return AGAIN;
	copy_host(&s->peer.host, &p->name);
	const struct agent *agent = agent_at(s->instance);
	u64 question = question_print(s, p->id);

	if (agent && !p->odd && bpf_map_lookup_elem(&questions, &question)) {
		struct address_key key = {agent->lineage[0], r->socket->network, p->address};

		learn(s, &key);
	}
	return AGAIN;
}

SEC("cgroup_skb/ingress") int received(struct __sk_buff *packet)
{
	u64 cookie = bpf_get_socket_cookie(packet);
	struct watched *socket = find_watched(cookie);
	struct segment_head head;
	struct operation o;

	if (!socket || socket->to.route != ROUTE_RESOLVER ||
	    !read_headers(packet, &head, socket->datagram) || head.source_port != DNS_PORT ||
	    !begin_packet(&o, socket, cookie, &head))
		return PASS;
	struct scratch *s = o.s;
	struct reading reading = {packet, s, o.t, socket,
				  take_parser(s, socket, &socket->received, PROTOCOL_DNS_ANSWERS)};

	if (reading.parser && is_resolver(s->walk.view, &s->segment.head.source))
		bpf_loop(MAX_ROUNDS, receive_step, &reading, 0);
	release(s);
	return reading.parser ? PASS : DROP; /* one that came early will be sent again */
}

/* Not at close(), after which the kernel still sends what was queued. */
NOTICE_AS(sk_free_security, sk_free)
{
	const struct sock *sk = ARG(0);
	u64 cookie = sk->__sk_common.skc_cookie.counter;

	if (cookie) {
		drop_for_socket(&watched, &watched_counts, cookie);
		forget_connection(cookie);
	}
	return 0;
}
