/* Every way to send to a peer, and to wait for one. */
#include "discovery.c"
#include "peers.h"

enum family {
	AF_UNSPEC = 0,
	AF_UNIX = 1,
	AF_INET = 2,
	AF_INET6 = 10,
	AF_NETLINK = 16,
	AF_ALG = 38
};
enum socket_type { SOCK_STREAM = 1, SOCK_DGRAM = 2 };
enum ip_protocol { ICMP = 1, TCP = 6, UDP = 17, ICMPV6 = 58, MPTCP = 262 };

enum { SOL_IP = 0, IP_OPTIONS = 4, IP_RETOPTS = 7 };
enum { SOL_IPV6 = 41, IPV6_2292RTHDR = 5, IPV6_2292PKTOPTIONS = 6, IPV6_RTHDR = 57 };

#define MAY_WRITE 0x2
#define MSG_FASTOPEN 0x20000000

struct endpoint {
	struct address address;
	u16 port;
};

/* A sockaddr_in or a sockaddr_in6. */
struct inet_address {
	u16 family;
	u16 port;
	u32 v4;
	u32 v6[4];
};

INLINE int is_inet(const struct sock *sk)
{
	u16 family = sk ? sk->__sk_common.skc_family : AF_UNSPEC;

	return family == AF_INET || family == AF_INET6;
}

INLINE struct endpoint own_endpoint(const struct sock *sk)
{
	const struct sock_common *common = &sk->__sk_common;
	struct endpoint own = {{{0, 0, MAPPED, common->skc_rcv_saddr}}, common->skc_num};

	if (common->skc_family == AF_INET6)
		bpf_probe_read_kernel(&own.address, sizeof own.address, &common->skc_v6_rcv_saddr);
	return own;
}

/* Returns whether the address is one that the socket would use. */
INLINE int read_endpoint(struct endpoint *e, const struct sock *sk, const void *sockaddr,
			 int sending)
{
	const volatile struct inet_address *typed = sockaddr;
	struct inet_address given;

	/* The verifier lets connect()'s address be read in place, as far as a sockaddr goes. */
	if (!sending) {
		given.family = typed->family;
		given.port = typed->port;
		given.v4 = typed->v4;
	}
	if (sending || given.family == AF_INET6)
		bpf_probe_read_kernel(&given, sizeof given, sockaddr);
	/* To connect(), AF_UNSPEC means to hang up; elsewhere it means the socket's own family. */
	if (given.family == AF_UNSPEC && sending)
		given.family = sk->__sk_common.skc_family;
	*e = (struct endpoint){{{0, 0, MAPPED, given.v4}}, __builtin_bswap16(given.port)};
	if (given.family == AF_INET6)
		__builtin_memcpy(&e->address, given.v6, sizeof e->address);
	return given.family == AF_INET || given.family == AF_INET6;
}

/* The kernel sends what is meant for the unspecified address to this host. */
INLINE void specify(struct endpoint *peer, const struct sock *sk)
{
	u32 *address = peer->address.words;

	if (address[0] | address[1] | address[3] || (address[2] && address[2] != MAPPED))
		return;
	struct endpoint own = own_endpoint(sk);

	if (address[2] && is_v4(&own.address) && own.address.words[3]) {
		address[3] = own.address.words[3];
	} else if (address[2] || is_v4(&own.address)) {
		address[2] = MAPPED;
		address[3] = LOOPBACK;
	} else {
		address[3] = __builtin_bswap32(1);
	}
}

INLINE u32 network_of(const struct sock *sk)
{
	return sk->__sk_common.skc_net.net->ns.inum;
}

/* Makes the index-th name of s->peer's address its host: those that a resolver gave, newest first,
 * and then those in /etc/hosts. Returns whether there is one. */
GLOBAL int take_host(struct scratch *s, u32 network, u32 index)
{
	const struct agent *agent = s ? agent_at(s->instance) : NULL;

	if (!s || !agent)
		return 0;
	struct address_key key = {agent->lineage[0], network, s->peer.address};
	const struct host_names *known;

	if (index < MAX_HOSTS_PER_ADDRESS) {
		known = bpf_map_lookup_elem(&answers, &key);
	} else {
		key.scope = agent->view;
		key.network = 0;
		known = bpf_map_lookup_elem(&hosts_files, &key);
	}
	index %= MAX_HOSTS_PER_ADDRESS;
	if (!known || index >= known->count)
		return 0;
	bpf_probe_read_kernel(
		&s->peer.host, sizeof s->peer.host,
		&known->names[below(known->count - 1 - index, MAX_HOSTS_PER_ADDRESS)]);
	return 1;
}

INLINE void judge_peer(struct scratch *s, const struct tables *t, int stream)
{
	s->peer.route = match_peer(s, t, stream) ? ROUTE_PROXY : ROUTE_DIRECT;
	if (s->peer.port == DNS_PORT) {
		s->peer.route = ROUTE_RESOLVER;
		s->no_default = is_resolver(s->walk.view, &s->peer.address);
	}
	judge(s, t);
}

/* Whether it is allowed, with no question, review or flag. */
INLINE int is_plain(const struct scratch *s)
{
	return !(s->outcome.enforced.action | s->outcome.observed.action | s->outcome.asks.count);
}

/* Several hosts may share an address. The agent is taken to mean the one that it may reach, and
 * what it then sends must bear that out. */
INLINE void judge_by_name(struct scratch *s, const struct tables *t, u32 network, int stream)
{
	s->chosen = s->mildest = -1;
#pragma nounroll
	for (u32 i = 0; i < 2 * MAX_HOSTS_PER_ADDRESS; i++) {
		if (!take_host(s, network, i)) {
			i |= MAX_HOSTS_PER_ADDRESS - 1; /* that source has no more */
			continue;
		}
		judge_peer(s, t, stream);
		if (is_plain(s))
			return;
		u32 action = s->outcome.asks.count && !is_refused(s) ? ACTION_ASK
								     : s->outcome.enforced.action;
		u32 severity = action << 8 | s->outcome.observed.action;

		if (severity < s->mildest) {
			s->mildest = severity;
			s->chosen = i;
		}
	}
	if (s->chosen != -1)
		take_host(s, network, s->chosen);
	judge_peer(s, t, stream);
}

INLINE int leads_to(const struct watched *socket, const struct address *address, u16 port)
{
	return is_same(&socket->first_address, address) && socket->first_port == port;
}

/* Has the socket's packets read from now on. Returns whether they will be. */
INLINE int watch(struct operation *o, const struct sock *sk, int stream, int must_ask)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u64 cookie = bpf_get_socket_cookie(sk);
	struct scratch *s = o->s;
	struct watched *new = &s->socket;

	if (sk->sk_protocol == MPTCP) /* its packets leave by other sockets */
		return 0;
	bpf_probe_read_kernel(&new->to, sizeof new->to, &s->peer);
	new->first_address = s->peer.address;
	new->first_port = s->peer.port;
	new->datagram = !stream;
	new->birth = o->tag->birth;
	new->wait.question = must_ask;
	new->marks = marks_print(o);
	new->instance = s->instance;
	new->pid = pid_of(task);
	new->ppid = pid_of(task->real_parent);
	new->uid = bpf_get_current_uid_gid();
	new->network = network_of(sk);
	keep_caller(s, &new->caller);
	const struct watched *old = stream ? NULL : find_watched(cookie);

	if ((old && old->to.route == ROUTE_DIRECT &&
	     !bpf_map_update_elem(&watched, &cookie, new, ONLY_IF_PRESENT)) ||
	    add_for_socket(&watched, &watched_counts, cookie, new))
		return 1;
	/* A stream keeps its first peer: a connect() that then fails must not relabel it. */
	const struct watched *kept = find_watched(cookie);

	return kept && (!(stream || must_ask) || leads_to(kept, &s->peer.address, s->peer.port));
}

INLINE void take_endpoint(struct scratch *s, const struct endpoint *e)
{
	s->peer.address = e->address;
	s->peer.port = e->port;
	s->peer.has_address = 1;
	s->peer.route = ROUTE_DIRECT;
	clear_host(&s->peer.host);
}

INLINE int decide_endpoint(struct tag *tag, enum op op, const struct sock *sk,
			   const struct endpoint *e, int stream, int sending)
{
	const struct counters *count = slot_of(&counters, 0);
	struct operation o;

	if (!count || !admit(&o, tag))
		return -EACCES;
	u64 print = mix(operation_print(&o),
			count->answers << 32 | op << 18 | sending << 17 | stream << 16 | e->port);

	print = mix(print, e->address.words[3]);
	if (!is_v4(&e->address))
		for (int i = 0; i < 3; i++)
			print = mix(print, e->address.words[i]);
	if (is_quiet(print))
		return 0;
	if (!begin(&o, op))
		return -EACCES;
	struct scratch *s = o.s;
	int watching = watches_hosts(s->instance, o.t);

	/* libc connects to port 0 just to ask for a route, and does without an answer. */
	s->unrecorded = op == OP_CONNECT && !e->port && sk->sk_protocol == UDP;
	take_endpoint(s, e);
	if (watching && op == OP_CONNECT) {
		judge_by_name(s, o.t, network_of(sk), stream);
		if (stream || e->port == DNS_PORT ||
		    (!sending && e->port && o.t->features & FEATURE_MARKS && !is_plain(s))) {
			print = 0;
			if (!is_refused(s) && !watch(&o, sk, stream, 0))
				judge_unnamed(s, o.t, 1);
		}
	} else {
		match_peer(s, o.t, 0);
		/* From this port, the agent could answer its own lookups. */
		s->matches.overflowed |= watching && e->port == DNS_PORT;
		judge(s, o.t);
	}
	/* libc connects a datagram socket to each of a name's addresses, only to sort them. That
	 * sends nothing, so the question waits for the first datagram. */
	if (s->outcome.asks.count && op == OP_CONNECT && !stream && !sending && !is_refused(s) &&
	    e->port != DNS_PORT && watch(&o, sk, stream, 1))
		return release(s), 0;
	return hook_result(finish(&o, print));
}

LOCAL int decide_peer(const struct socket *socket, const void *sockaddr, int stream, int sending)
{
	struct tag *tag = current_tag();
	const struct sock *sk = socket->sk;
	struct endpoint peer;

	/* A socket without a file is the kernel's own, such as that of an NFS mount. */
	if (!tag || !socket->file || !is_inet(sk) || !read_endpoint(&peer, sk, sockaddr, sending))
		return 0;
	specify(&peer, sk);
	return decide_endpoint(tag, OP_CONNECT, sk, &peer, stream, sending);
}

HOOK(socket_connect)
{
	const struct socket *socket = ARG(0);
	int stream = socket->type == SOCK_STREAM;

	if (stream)
		notice_connect(socket, address_of(ARG(1)), ctx[2]);
	return hook_result(decide_peer(socket, ARG(1), stream, 0));
}

/* A source route sends a packet first to an address that no hook is shown. */
INLINE int sets_route(int level, int option)
{
	if (level == SOL_IP)
		return option == IP_OPTIONS || option == IP_RETOPTS;
	return level == SOL_IPV6 &&
	       (option == IPV6_RTHDR || option == IPV6_2292RTHDR || option == IPV6_2292PKTOPTIONS);
}

INLINE int refuse_route(void)
{
	struct tag *tag = current_tag();

	return tag && GUARD(tag, OP_RAW_SOCKET, "source route") ? -EACCES : 0;
}

HOOK(socket_setsockopt)
{
	return sets_route(ctx[1], ctx[2]) && (int)ctx[2] != IP_RETOPTS ? refuse_route() : 0;
}

struct controls {
	u64 at, end;
	u64 routed;
};

static enum step control_step(u32 round, struct controls *c)
{
	struct {
		u64 length;
		int level, type;
	} header;

	if (c->at + sizeof header > c->end ||
	    bpf_probe_read_kernel(&header, sizeof header, (void *)c->at) ||
	    header.length < sizeof header)
		return DONE;
	c->routed = sets_route(header.level, header.type);
	c->at += (header.length + 7) & ~7ull;
	return again_if(!c->routed);
}

/* Whether a message's ancillary data holds a source route. */
GLOBAL int carries_route(u64 at, u64 length)
{
	struct controls controls = {at, at + length};

	bpf_loop(MAX_ROUNDS, control_step, &controls, 0);
	return controls.routed;
}

/* Other kinds of socket reach their peers in ways that these hooks can't follow. */
HOOK(socket_create)
{
	int family = ctx[0], type = ctx[1], protocol = ctx[2], in_kernel = ctx[3];

	if (family == AF_INET || family == AF_INET6) {
		if (type == SOCK_STREAM && (!protocol || protocol == TCP || protocol == MPTCP))
			return 0;
		if (type == SOCK_DGRAM &&
		    (!protocol || protocol == UDP || protocol == ICMP || protocol == ICMPV6))
			return 0;
	}
	if (in_kernel || family == AF_UNIX || family == AF_NETLINK || family == AF_ALG)
		return 0;
	struct tag *tag = current_tag();

	return tag && GUARD(tag, OP_RAW_SOCKET, "raw socket") ? -EACCES : 0;
}

static enum step show_nul(u32 index, struct judging *j)
{
	u8 *byte = &j->s->target.bytes[below(j->s->target.start + index, MAX_PATH)];

	if (!*byte)
		*byte = '@';
	return AGAIN;
}

INLINE u64 server_print(u64 sk)
{
	u64 file = PEEK(struct socket, PEEK(struct sock, sk, sk_socket), file);

	return mix(mix(host.seed, sk), PEEK(struct inode, PEEK(struct file, file, f_inode), i_ino));
}

/* Judges a Unix socket by the name that it is bound to, whichever name the agent used. */
INLINE int decide_unix(struct tag *tag, enum op op, u64 sk, int only_marked)
{
	u64 address = PEEK(struct unix_sock, sk, addr), print = server_print(sk);
	struct operation o;

	if (!address) /* one of a pair */
		return 0;
	if (!admit(&o, tag) || !begin(&o, op))
		return -EACCES;
	struct scratch *s = o.s;
	struct judging judging = {s};
	const u32 *server = bpf_map_lookup_elem(&servers, &print);
	u64 dentry = PEEK(struct unix_sock, sk, path.dentry);
	int resolved;

	if (dentry) {
		resolved = resolve(s, &s->target, PEEK(struct unix_sock, sk, path.mnt), dentry);
	} else {
		resolved =
			copy_path(&s->target,
				  (void *)address + OFFSET(struct unix_address, name) + sizeof(u16),
				  PEEK(struct unix_address, address, len) - sizeof(u16));
		bpf_loop(length_of(&s->target), show_nul, &judging, 0);
		s->target.bytes[MAX_PATH] = 0;
		s->target.end = MAX_PATH + 1;
	}
	s->own_server = server && descends(*server, s->instance);
	s->only_marked = only_marked;
	judge_path(s, o.t, resolved);
	if (op == OP_UNIX_LISTEN)
		bpf_map_update_elem(&servers, &print, &s->instance, 0);
	return hook_result(finish(&o, 0));
}

INLINE u64 socket_print(const struct operation *o, const struct sock *sk)
{
	return mix(operation_print(o), bpf_get_socket_cookie(sk));
}

HOOK(unix_stream_connect)
{
	struct tag *tag = current_tag();

	struct operation o;

	if (!tag)
		return 0;
	u64 print = admit(&o, tag) && marks_print(&o) ? socket_print(&o, ARG(0)) : 0;
	int error = decide_unix(tag, OP_UNIX_CONNECT, address_of(ARG(1)), 0);

	if (!error)
		remember(print);
	return hook_result(error);
}

HOOK(unix_may_send)
{
	const struct socket *peer = ARG(1);
	struct tag *tag = current_tag();

	return tag ? decide_unix(tag, OP_UNIX_CONNECT, address_of(peer->sk), 0) : 0;
}

HOOK(socket_listen)
{
	const struct socket *socket = ARG(0);
	const struct sock *sk = socket->sk;
	struct tag *tag = current_tag();

	if (tag && sk && sk->__sk_common.skc_family == AF_UNIX)
		return decide_unix(tag, OP_UNIX_LISTEN, address_of(sk), 0);
	if (!tag || !is_inet(sk))
		return 0;
	struct endpoint own = own_endpoint(sk);

	return decide_endpoint(tag, OP_LISTEN, sk, &own, socket->type == SOCK_STREAM, 0);
}

/* A datagram socket listens by choosing its port. */
HOOK(socket_bind)
{
	const struct socket *socket = ARG(0);
	const struct sock *sk = socket->sk;
	struct tag *tag = current_tag();
	struct endpoint own;

	if (!tag || socket->type != SOCK_DGRAM || !is_inet(sk) ||
	    !read_endpoint(&own, sk, ARG(1), 1) || !own.port)
		return 0;
	return decide_endpoint(tag, OP_LISTEN, sk, &own, 0, 0);
}

/* Whether a datagram is under way, to which a send adds whatever address it gives. */
INLINE int is_corked(const struct sock *sk)
{
	return sk->sk_write_queue.qlen && sk->sk_protocol == UDP;
}

INLINE struct endpoint corked_endpoint(u64 sk)
{
	u64 flow = sk + OFFSET(struct inet_sock, cork.fl.u);
	struct endpoint peer = {{{0, 0, MAPPED, PEEK(struct flowi4, flow, daddr)}},
				PEEK(struct flowi4, flow, uli.ports.dport)};

	if (PEEK(struct udp_sock, sk, pending) == AF_INET6) {
		bpf_probe_read_kernel(&peer.address, sizeof peer.address,
				      (void *)flow + OFFSET(struct flowi6, daddr));
		peer.port = PEEK(struct flowi6, flow, uli.ports.dport);
	}
	peer.port = __builtin_bswap16(peer.port);
	return peer;
}

INLINE struct endpoint peer_endpoint(const struct sock *sk)
{
	if (is_corked(sk))
		return corked_endpoint(address_of(sk));
	const struct sock_common *common = &sk->__sk_common;
	struct endpoint peer = {{{0, 0, MAPPED, common->skc_daddr}},
				__builtin_bswap16(common->skc_dport)};

	if (common->skc_family == AF_INET6)
		bpf_probe_read_kernel(&peer.address, sizeof peer.address, &common->skc_v6_daddr);
	return peer;
}

/* Has a marked tree's datagram socket watched, and its peer judged afresh. Most such sockets never
 * need that, and so are spared it when they connect. Returns whether it may go on; `hooked` says
 * that its peer will be judged in any case. */
LOCAL int watch_datagrams(const struct sock *sk, int hooked)
{
	struct tag *tag = current_tag();
	struct operation o;

	if (!tag || !admit(&o, tag))
		return 1;
	u64 cookie = bpf_get_socket_cookie(sk);
	const struct watched *known = find_watched(cookie);
	struct endpoint e = peer_endpoint(sk);

	if (known && leads_to(known, &e.address, e.port))
		return 1;
	/* It must stay a resolver's, since another thread's query may be on its way. */
	if (known && known->to.route == ROUTE_RESOLVER)
		return hooked || !e.port || !marks_print(&o);
	if (known)
		drop_for_socket(&watched, &watched_counts, cookie);
	if (!e.port || !marks_print(&o) || !watches_hosts(o.agent->instance, o.t))
		return 1;
	if (!begin(&o, OP_CONNECT))
		return 0;
	take_endpoint(o.s, &e);
	judge_by_name(o.s, o.t, network_of(sk), 0);
	int is_watched = watch(&o, sk, 0, e.port != DNS_PORT);

	release(o.s);
	return is_watched;
}

/* Before 6.5, sendfile() and splice() pass no hook, so only their packets can be refused. */
SEC("fentry/udp_sendpage") int optional_udp_sendpage(u64 *ctx)
{
	const struct sock *sk = ARG(0);

	if (!watch_datagrams(sk, 0))
		remember(barred_print(bpf_get_socket_cookie(sk)));
	return 0;
}

/* A connection that the agent accepted follows its listener. */
INLINE int decide_open_inet(struct operation *o, const struct sock *sk, u64 print)
{
	u64 cookie = bpf_get_socket_cookie(sk);
	struct watched *known = find_watched(cookie);
	struct endpoint e = peer_endpoint(sk);

	/* It has been turned to another peer, of which nothing is known. */
	if (known && known->to.route == ROUTE_RESOLVER && !leads_to(known, &e.address, e.port)) {
		known = NULL;
		print = 0;
	}
	int must_ask = known && known->datagram && known->wait.question;
	int accepted = !known && sk->sk_max_ack_backlog;

	if (!e.port || (!must_ask && (!marks_print(o) || is_quiet(print) ||
				      (known && known->marks == marks_print(o)))))
		return 0;
	if (!begin(o, accepted ? OP_LISTEN : OP_CONNECT))
		return -EACCES;
	struct scratch *s = o->s;

	if (accepted)
		e = own_endpoint(sk);
	take_endpoint(s, &e);
	if (known)
		bpf_probe_read_kernel(&s->peer, sizeof s->peer, &known->to);
	s->only_marked = !must_ask;
	match_peer(s, o->t, 0);
	judge(s, o->t);
	int error = finish(o, 0);

	if (error)
		return error;
	if (known) {
		known->marks = marks_print(o);
		known->wait.question = must_ask ? 0 : known->wait.question;
	}
	remember(print);
	return 0;
}

/* A connected socket needs a verdict if its question is still to be asked, or once its tree is
 * marked: then it answers to the rules on that mark. */
LOCAL int decide_open_socket(const struct socket *socket)
{
	const struct sock *sk = socket->sk;
	struct tag *tag = current_tag();
	struct operation o;

	if (!tag || !sk || !socket->file || !admit(&o, tag) ||
	    (!marks_print(&o) && socket->type != SOCK_DGRAM))
		return 0;
	u64 print = socket_print(&o, sk);

	if (is_inet(sk))
		return hook_result(decide_open_inet(&o, sk, print));
	if (sk->__sk_common.skc_family != AF_UNIX || socket->type == SOCK_DGRAM || is_quiet(print))
		return 0;
	int error =
		decide_unix(tag, OP_UNIX_CONNECT, PEEK(struct unix_sock, address_of(sk), peer), 1);

	if (!error)
		remember(print);
	return hook_result(error);
}

HOOK(socket_sendmsg)
{
	const struct socket *socket = ARG(0);
	const struct msghdr *message = ARG(1);

	if (message->msg_controllen && is_inet(socket->sk) && current_tag() &&
	    carries_route(address_of(message->msg_control), message->msg_controllen) &&
	    refuse_route())
		return -EACCES;
	const struct sock *sk = socket->sk;
	int type = socket->type;

	if (message->msg_namelen && (type != SOCK_STREAM || message->msg_flags & MSG_FASTOPEN)) {
		int error = decide_peer(socket, message->msg_name, type == SOCK_STREAM, 1);

		if (error || !sk || !is_corked(sk))
			return hook_result(error);
	}
	if (type == SOCK_DGRAM && socket->file && is_inet(sk) && !watch_datagrams(sk, 1))
		return -EACCES;
	return hook_result(decide_open_socket(socket));
}

/* Before 6.5, this is the only hook that sendfile() and splice() pass on their way to a Unix
 * socket. */
HOOK_AS(optional_unix_stream_sendpage, file_permission, file_permission)
{
	const struct socket *socket = ctx[1] & MAY_WRITE ? bpf_sock_from_file(ARG(0)) : NULL;

	if (!socket || socket->sk->__sk_common.skc_family != AF_UNIX)
		return 0;
	return hook_result(decide_open_socket(socket));
}
