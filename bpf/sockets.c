/* Every way to send to a peer, and to wait for one. */
#include "operation.h"

enum family {
	AF_UNSPEC = 0,
	AF_UNIX = 1,
	AF_INET = 2,
	AF_INET6 = 10,
	AF_NETLINK = 16,
	AF_ALG = 38
};
enum socket_type {
	SOCK_STREAM = 1,
	SOCK_DGRAM = 2
};
enum protocol {
	ICMP = 1,
	TCP = 6,
	UDP = 17,
	ICMPV6 = 58,
	MPTCP = 262
};

#define MSG_FASTOPEN 0x20000000
#define MAPPED __builtin_bswap32(0xffff)

/* In network order, with IPv4 as ::ffff:a.b.c.d. */
struct endpoint {
	u32 address[4];
	u16 port;
};

/* A sockaddr_in or a sockaddr_in6. */
struct inet_address {
	u16 family;
	u16 port;
	u32 v4;
	u32 v6[4];
};

INLINE int is_v4(const struct endpoint *e)
{
	return !(e->address[0] | e->address[1]) && e->address[2] == MAPPED;
}

INLINE int is_inet(const struct sock *sk)
{
	return sk->__sk_common.skc_family == AF_INET || sk->__sk_common.skc_family == AF_INET6;
}

INLINE struct endpoint own_endpoint(const struct sock *sk)
{
	const struct sock_common *common = &sk->__sk_common;
	struct endpoint own = {{0, 0, MAPPED, common->skc_rcv_saddr},
			       __builtin_bswap16(common->skc_num)};

	if (common->skc_family == AF_INET6)
		bpf_probe_read_kernel(own.address, sizeof own.address, &common->skc_v6_rcv_saddr);
	return own;
}

/* Returns whether the address is one that the socket would use. */
INLINE int read_endpoint(struct endpoint *e, const struct sock *sk, const void *sockaddr,
			 int sending)
{
	struct inet_address given;

	bpf_probe_read_kernel(&given, sizeof given, sockaddr);
	/* To connect(), AF_UNSPEC means to hang up; elsewhere it means the socket's own family. */
	if (given.family == AF_UNSPEC && sending)
		given.family = sk->__sk_common.skc_family;
	*e = (struct endpoint){{0, 0, MAPPED, given.v4}, given.port};
	if (given.family == AF_INET6)
		__builtin_memcpy(e->address, given.v6, sizeof e->address);
	return given.family == AF_INET || given.family == AF_INET6;
}

/* The kernel sends what is meant for the unspecified address to this host. */
INLINE void specify(struct endpoint *peer, const struct sock *sk)
{
	u32 *address = peer->address;

	if (address[0] | address[1] | address[3] || (address[2] && address[2] != MAPPED))
		return;
	struct endpoint own = own_endpoint(sk);

	if (address[2] && is_v4(&own) && own.address[3]) {
		address[3] = own.address[3];
	} else if (address[2] || is_v4(&own)) {
		address[2] = MAPPED;
		address[3] = __builtin_bswap32(0x7f000001);
	} else {
		address[3] = __builtin_bswap32(1);
	}
}

INLINE int decide_endpoint(struct tag *tag, enum op op, const struct endpoint *e)
{
	struct operation o;

	if (!admit(&o, tag))
		return -EACCES;
	u64 print = mix(operation_print(&o), op << 16 | e->port);

	for (int i = 0; i < 4; i++)
		print = mix(print, e->address[i]);
	if (is_quiet(print))
		return 0;
	if (!begin(&o, op))
		return -EACCES;
	struct scratch *s = o.s;
	struct name *name = &s->target;
	int v4 = is_v4(e);

	__builtin_memcpy(&name->bytes[MAX_PATH - sizeof e->address], e->address, sizeof e->address);
	name->start = MAX_PATH - 3 - (v4 ? 4 : 16);
	u8 *head = text_of(name);

	head[0] = e->port;
	head[1] = e->port >> 8;
	head[2] = v4 ? 4 : 6;
	s->event.flags = EVENT_ADDRESS;
	clear_matches(&s->matches);
	scan(&s->matches, o.t, name, o.t->starts[AUTOMATON_PORT], name->start);
	scan(&s->matches, o.t, name, o.t->starts[AUTOMATON_ADDRESS], name->start + 2);
	s->matches.shared = s->matches.count;
	judge(s, o.t);
	return finish(&o, print) ? -EACCES : 0;
}

INLINE int decide_peer(const struct socket *socket, const void *sockaddr, int sending)
{
	struct tag *tag = current_tag();
	struct endpoint peer;

	/* A socket without a file is the kernel's own, such as that of an NFS mount. */
	if (!tag || !socket->file || !is_inet(socket->sk) ||
	    !read_endpoint(&peer, socket->sk, sockaddr, sending))
		return 0;
	specify(&peer, socket->sk);
	return decide_endpoint(tag, OP_CONNECT, &peer);
}

HOOK(socket_connect)
{
	return decide_peer(ARG(0), ARG(1), 0);
}

HOOK(socket_sendmsg)
{
	const struct socket *socket = ARG(0);
	const struct msghdr *message = ARG(1);

	if (!message->msg_namelen ||
	    (socket->type == SOCK_STREAM && !(message->msg_flags & MSG_FASTOPEN)))
		return 0;
	return decide_peer(socket, message->msg_name, 1);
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
INLINE int decide_unix(struct tag *tag, enum op op, u64 sk)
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
	judge_path(s, o.t, resolved);
	if (op == OP_UNIX_LISTEN)
		bpf_map_update_elem(&servers, &print, &s->instance, 0);
	return finish(&o, 0) ? -EACCES : 0;
}

HOOK(unix_stream_connect)
{
	struct tag *tag = current_tag();

	return tag ? decide_unix(tag, OP_UNIX_CONNECT, address_of(ARG(1))) : 0;
}

HOOK(unix_may_send)
{
	const struct socket *peer = ARG(1);
	struct tag *tag = current_tag();

	return tag ? decide_unix(tag, OP_UNIX_CONNECT, address_of(peer->sk)) : 0;
}

HOOK(socket_listen)
{
	const struct socket *socket = ARG(0);
	struct tag *tag = current_tag();

	if (tag && socket->sk->__sk_common.skc_family == AF_UNIX)
		return decide_unix(tag, OP_UNIX_LISTEN, address_of(socket->sk));
	if (!tag || !is_inet(socket->sk))
		return 0;
	struct endpoint own = own_endpoint(socket->sk);

	return decide_endpoint(tag, OP_LISTEN, &own);
}

/* A datagram socket listens by choosing its port. */
HOOK(socket_bind)
{
	const struct socket *socket = ARG(0);
	struct tag *tag = current_tag();
	struct endpoint own;

	if (!tag || socket->type != SOCK_DGRAM || !is_inet(socket->sk) ||
	    !read_endpoint(&own, socket->sk, ARG(1), 1) || !own.port)
		return 0;
	return decide_endpoint(tag, OP_LISTEN, &own);
}
