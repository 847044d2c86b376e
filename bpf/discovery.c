/* Evidence of agents that nobody registered. It refuses nothing. Where operations are frequent, the
 * hooks that enforce call it, since a second program costs 190 instructions each time. */
#pragma once
#include "discovery_contacts.h"
#include "discovery_exec.h"
#include "discovery_opens.h"

INLINE void notice_open(struct task_struct *task, const struct file *file)
{
	u32 pid = key_of(task);

	if (is_opener(pid))
		look_at_open(pid, file);
}

LOCAL void notice_connect(const struct socket *socket, u64 sockaddr, u32 length)
{
	enum { UNIX = 1, INET = 2, INET6 = 10 };
	const struct sock *sk = socket->sk;
	struct {
		u16 family, port;
		u32 v4;
		struct address v6;
	} peer;

	if (!sk || !socket->file)
		return;
	bpf_probe_read_kernel(&peer, sizeof peer, (void *)sockaddr);
	if (peer.family == UNIX)
		notice_unix_socket(sockaddr + sizeof peer.family, length - sizeof peer.family);
	if (peer.family == INET)
		peer.v6 = (struct address){{0, 0, MAPPED, peer.v4}};
	if (peer.family == INET || peer.family == INET6)
		notice_connection(bpf_get_socket_cookie(sk), &peer.v6,
				  __builtin_bswap16(peer.port));
}
