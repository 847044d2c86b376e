/* Evidence of agents that nobody registered. It refuses nothing. */
#include "discovery_contacts.h"
#include "discovery_exec.h"
#include "discovery_opens.h"

HOOK_AS(notice_any_open, file_open, file_open)
{
	u32 pid = key_of(bpf_get_current_task_btf());

	if (is_opener(pid))
		look_at_open(pid, ARG(0));
	return 0;
}

HOOK_AS(notice_connect, socket_connect, socket_connect)
{
	enum { UNIX = 1, INET = 2, INET6 = 10, STREAM = 1 };
	const struct socket *socket = ARG(0);
	const struct sock *sk = socket->sk;
	u64 sockaddr = address_of(ARG(1));
	struct {
		u16 family, port;
		u32 v4;
		struct address v6;
	} peer;

	if (socket->type != STREAM || !sk || !socket->file)
		return 0;
	bpf_probe_read_kernel(&peer, sizeof peer, (void *)sockaddr);
	if (peer.family == UNIX)
		notice_unix_socket(sockaddr + sizeof peer.family, (u32)ctx[2] - sizeof peer.family);
	if (peer.family == INET)
		peer.v6 = (struct address){{0, 0, MAPPED, peer.v4}};
	if (peer.family == INET || peer.family == INET6)
		notice_connection(bpf_get_socket_cookie(sk), &peer.v6,
				  __builtin_bswap16(peer.port));
	return 0;
}
