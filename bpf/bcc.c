/* The bcc sensor, which the node compiles against its own kernel's headers. It follows lineage, and
 * reports what agents have done; ebpf_agent/kernel/bcc judges that. Nothing here is newer than
 * Linux 5.3. Kernel addresses are plain numbers, which keeps bcc from rewriting their uses. */
#include <linux/binfmts.h>
#include <linux/fdtable.h>
#include <linux/fs_struct.h>
#include <linux/mount.h>
#include <linux/sched.h>
#include <linux/unistd.h>
#include <net/sock.h>

#define key abi_key /* the kernel has a struct of this name */
#include "abi.h"
#undef key

#include "bcc.h"

#define INLINE static inline __attribute__((always_inline))
#define FETCH(type, address)                                                                       \
	({                                                                                         \
		type value = 0;                                                                    \
		bpf_probe_read_kernel(&value, sizeof value, (void *)(address));                    \
		value;                                                                             \
	})
#define AT(type, address, field) ((address) + __builtin_offsetof(struct type, field))
#define PEEK(type, address, field) FETCH(u64, AT(type, address, field))
#define PEEK32(type, address, field) FETCH(u32, AT(type, address, field))
#define PEEK16(type, address, field) FETCH(u16, AT(type, address, field))
/* What is read back from a map is unknown to the verifier, which can then merge its paths. */
#define FORGET() asm volatile("" ::: "memory")

#if defined(__x86_64__)
#define NUMBER(regs) PEEK32(pt_regs, regs, orig_ax)
#define ARGUMENTS(regs)                                                                            \
	PEEK(pt_regs, regs, di), PEEK(pt_regs, regs, si), PEEK(pt_regs, regs, dx),                 \
		PEEK(pt_regs, regs, r10), PEEK(pt_regs, regs, r8), PEEK(pt_regs, regs, r9)
#define IS_32_BIT(task, number)                                                                    \
	(PEEK32(task_struct, task, thread_info.status) & TS_COMPAT || (number) >> 30 == 1)
#elif defined(__aarch64__)
#define NUMBER(saved) PEEK32(pt_regs, saved, syscallno)
#define ARGUMENTS(saved)                                                                           \
	PEEK(pt_regs, saved, orig_x0), PEEK(pt_regs, saved, regs[1]),                              \
		PEEK(pt_regs, saved, regs[2]), PEEK(pt_regs, saved, regs[3]),                      \
		PEEK(pt_regs, saved, regs[4]), PEEK(pt_regs, saved, regs[5])
#define IS_32_BIT(task, number) (PEEK(task_struct, task, thread_info.flags) & 1 << TIF_32BIT)
#else
#error "the bcc sensor knows only x86-64 and arm64"
#endif

enum { NR_MOVE_MOUNT = 429, NR_OPENAT2 = 437, NR_FCHMODAT2 = 452 }; /* on every architecture */
enum { TAG_COMPAT = 1 << 16 }; /* its 32-bit calls have been reported */
enum { MAX_STEPS = 128, TEXT_MASK = 0xffff };

/* The start of the kernel's struct mount, which its headers leave out. */
struct mount_start {
	struct hlist_node hash;
	u64 parent;
	u64 mountpoint;
	struct vfsmount mnt;
};

/* A file as a system call names it. With no name, it is the descriptor's own. */
struct place {
	u64 name;
	int descriptor;
	u32 given;
};

struct scratch {
	struct place place, other;
	u64 address, address_length;
	u32 at; /* the end of the text so far */
	u32 pad;
	struct trace trace;
	char text[TEXT_MASK + 1 + TRACED_ARGS];
};

BPF_HASH(tags, u32, struct tag, 65536);
BPF_ARRAY(forks, u64, MAX_AGENTS);
BPF_ARRAY(losses, u64, 1);
BPF_ARRAY(scratches, struct scratch, CPUS); /* too big for a per-CPU map */
BPF_PERF_OUTPUT(traces);

INLINE void count_loss(void)
{
	int first = 0;
	u64 *count = losses.lookup(&first);

	if (count)
		__sync_fetch_and_add(count, 1);
}

/* ---- Lineage ---- */

int on_sched_process_fork(struct bpf_raw_tracepoint_args *ctx)
{
	u64 child = ctx->args[1];
	u32 parent = bpf_get_current_pid_tgid() >> 32, pid = PEEK32(task_struct, child, pid);
	struct tag *tag = tags.lookup(&parent);

	if (!tag || pid != PEEK32(task_struct, child, tgid)) {
		if (tags.lookup(&pid)) /* an earlier process's */
			tags.delete(&pid);
		return 0;
	}
	struct tag copy = {tag->instance, 0, PEEK(task_struct, child, start_time)};
	int slot = tag->instance % MAX_AGENTS;
	u64 *count = forks.lookup(&slot);

	if (tags.update(&pid, &copy))
		count_loss();
	if (count)
		__sync_fetch_and_add(count, 1);
	return 0;
}

/* By now the pid may have an heir, with another birth. The daemon removes the tags that it set. */
int on_sched_process_free(struct bpf_raw_tracepoint_args *ctx)
{
	u64 task = ctx->args[0];
	u32 pid = PEEK32(task_struct, task, pid);
	struct tag *tag = tags.lookup(&pid);

	if (tag && tag->birth == PEEK(task_struct, task, start_time))
		tags.delete(&pid);
	return 0;
}

/* ---- Traces ---- */

/* NULL unless the current process is an agent's. */
INLINE struct scratch *begin(void)
{
	u32 pid = bpf_get_current_pid_tgid() >> 32;
	struct tag *tag = tags.lookup(&pid);

	if (!tag)
		return NULL;
	int cpu = bpf_get_smp_processor_id();
	struct scratch *s = scratches.lookup(&cpu);

	if (!s)
		return NULL;
	__builtin_memset(s, 0, __builtin_offsetof(struct scratch, text));
	s->trace.event.instance = tag->instance;
	s->trace.event.birth = tag->birth;
	s->trace.event.pid = pid;
	return s;
}

INLINE char *cursor(struct scratch *s)
{
	FORGET();
	return &s->text[s->at & TEXT_MASK];
}

INLINE void advance(struct scratch *s, int length)
{
	if (length < 0)
		s->trace.event.flags |= EVENT_UNRESOLVED;
	else
		s->at += length;
}

INLINE void add_bytes(struct scratch *s, u64 address, u64 length)
{
	asm volatile(""
		     : "+r"(length)); /* or the compiler drops the mask that the verifier needs */
	length &= TRACED_ARGS - 1;
	advance(s, bpf_probe_read_user(cursor(s), length, (void *)address) ? -1 : length);
}

/* The names from a struct path up to the top of its mount namespace, each with its NUL. */
INLINE void add_path(struct scratch *s, u64 path)
{
	u64 mount = PEEK(path, path, mnt) - AT(mount_start, 0, mnt);
	u64 dentry = PEEK(path, path, dentry);
	u32 start = s->at;

#pragma nounroll
	for (int step = 0; step < MAX_STEPS && s->at - start < MAX_PATH; step++) {
		if (dentry == PEEK(mount_start, mount, mnt.mnt_root)) {
			u64 above = PEEK(mount_start, mount, parent);

			if (above == mount)
				return;
			dentry = PEEK(mount_start, mount, mountpoint);
			mount = above;
			continue;
		}
		u64 name = PEEK(dentry, dentry, d_name.name),
		    parent = PEEK(dentry, dentry, d_parent);

		s->at += bpf_probe_read_kernel_str(cursor(s), NAME_MAX + 1, (void *)name) & 0x1ff;
		if (parent == dentry) /* it is in no directory, like a memfd */
			return;
		dentry = parent;
	}
	s->trace.event.flags |= EVENT_UNRESOLVED;
}

INLINE void add_file(struct scratch *s, u64 file)
{
	u64 inode = PEEK(file, file, f_inode);

	s->trace.link.inode = PEEK(inode, inode, i_ino);
	s->trace.link.device = PEEK32(super_block, PEEK(inode, inode, i_sb), s_dev);
	add_path(s, AT(file, file, f_path));
}

INLINE u64 file_at(u32 descriptor)
{
	u64 files = PEEK(task_struct, bpf_get_current_task(), files);

	return FETCH(u64, PEEK(fdtable, PEEK(files_struct, files, fdt), fd) + descriptor * 8ull);
}

/* Two pieces: where the lookup started, and the name. */
INLINE void add_place(struct scratch *s, struct place *place, enum piece piece)
{
	u64 fs = PEEK(task_struct, bpf_get_current_task(), fs), file = file_at(place->descriptor);
	u64 start = place->descriptor == AT_FDCWD ? AT(fs_struct, fs, pwd) : AT(file, file, f_path);
	char first = 0;

	bpf_probe_read_user(&first, 1, (void *)place->name);
	if (place->given)
		add_path(s, first == '/' ? AT(fs_struct, fs, root) : start);
	s->trace.ends[piece] = s->at;
	if (place->name)
		advance(s, bpf_probe_read_user_str(cursor(s), MAX_PATH, (void *)place->name));
	s->trace.ends[piece + 1] = s->at;
}

INLINE void add_program(struct scratch *s)
{
	u64 file = PEEK(mm_struct, PEEK(task_struct, bpf_get_current_task(), mm), exe_file);

	if (PEEK32(inode, PEEK(file, file, f_inode), i_uid))
		s->trace.traits |= TRAIT_USERS_PROGRAM;
	add_path(s, AT(file, file, f_path));
	s->trace.ends[PIECE_PROGRAM] = s->at;
}

INLINE int submit(void *ctx, struct scratch *s)
{
	u64 parent = PEEK(task_struct, bpf_get_current_task(), real_parent);

	s->trace.ends[PIECE_DATA] = s->at;
	s->trace.event.ppid = PEEK32(task_struct, parent, tgid);
	s->trace.event.uid = bpf_get_current_uid_gid();
	s->trace.event.time = bpf_ktime_get_ns();
	FORGET();
	u64 size = sizeof(struct trace) + (s->at & TEXT_MASK);

	if (traces.perf_submit(ctx, &s->trace, size))
		count_loss();
	return 0;
}

/* ---- Programs ---- */

int on_sys_enter(struct bpf_raw_tracepoint_args *ctx)
{
	u32 number = ctx->args[1];
	struct scratch *s = number == __NR_execve || number == __NR_execveat ? begin() : NULL;

	if (!s)
		return 0;
	s->trace.kind = TRACE_CALLER;
	add_program(s);
	return submit(ctx, s);
}

int on_sched_process_exec(struct bpf_raw_tracepoint_args *ctx)
{
	u64 task = ctx->args[0], bprm = ctx->args[2];
	struct scratch *s = begin();

	if (!s)
		return 0;
	u64 mm = PEEK(task_struct, task, mm), invoked = PEEK(linux_binprm, bprm, filename);
	u64 args = PEEK(mm_struct, mm, arg_start), length = PEEK(mm_struct, mm, arg_end) - args;

	s->trace.kind = invoked == PEEK(linux_binprm, bprm, interp) ? TRACE_EXEC : TRACE_SCRIPT;
	add_file(s, PEEK(linux_binprm, bprm, file));
	s->trace.ends[PIECE_START] = s->trace.ends[PIECE_NAME] = s->at;
	add_path(s, AT(fs_struct, PEEK(task_struct, task, fs), pwd));
	s->trace.ends[PIECE_OTHER_START] = s->at;
	advance(s, bpf_probe_read_kernel_str(cursor(s), MAX_PATH, (void *)invoked));
	s->trace.ends[PIECE_OTHER_NAME] = s->at;
	if (length >= TRACED_ARGS) {
		s->trace.event.flags |= EVENT_TRUNCATED;
		length = TRACED_ARGS - 1;
	}
	add_bytes(s, args, length);
	return submit(ctx, s);
}

/* ---- System calls ---- */

INLINE enum trace_kind opened(struct scratch *s, int descriptor, u64 flags)
{
	u64 file = file_at(descriptor), inode = PEEK(file, file, f_inode);
	u32 mode = PEEK32(file, file, f_mode);

	if (mode & (u32)FMODE_PATH)
		return TRACE_NONE;
	/* A pipe, say, that was opened through /proc. */
	if (PEEK32(vfsmount, PEEK(file, file, f_path.mnt), mnt_flags) & MNT_INTERNAL)
		return TRACE_NONE;
	if (mode & (u32)FMODE_READ)
		s->trace.traits |= TRAIT_READS;
	if (mode & (u32)(FMODE_WRITE | FMODE_CREATED) || flags & O_TRUNC)
		s->trace.traits |= TRAIT_WRITES;
	s->trace.link.inode = PEEK(inode, inode, i_ino);
	s->trace.link.device = PEEK32(super_block, PEEK(inode, inode, i_sb), s_dev);
	s->place = (struct place){0, descriptor, 1};
	return s->trace.traits ? TRACE_OPEN : TRACE_NONE;
}

INLINE enum trace_kind wrote(struct scratch *s, int descriptor, u64 name, int follows)
{
	s->place = (struct place){name, descriptor, 1};
	s->trace.traits = follows ? TRAIT_FOLLOWS : 0;
	return TRACE_WRITE;
}

INLINE enum trace_kind renamed(struct scratch *s, int from, u64 old, int to, u64 new,
			       enum trace_kind kind)
{
	s->place = (struct place){old, from, 1};
	s->other = (struct place){new, to, 1};
	return kind;
}

INLINE u64 socket_at(int descriptor)
{
	return PEEK(file, file_at(descriptor), private_data);
}

INLINE enum trace_kind addressed(struct scratch *s, int descriptor, u64 address, u32 length,
				 enum trace_kind kind)
{
	u64 socket = socket_at(descriptor);
	u16 family = PEEK16(sock_common, PEEK(socket, socket, sk), skc_family);

	if (!address || !length || (family != AF_UNIX && family != AF_INET && family != AF_INET6))
		return TRACE_NONE;
	s->trace.family = family;
	s->trace.traits = PEEK16(socket, socket, type) == SOCK_DGRAM ? TRAIT_DATAGRAM : 0;
	s->place = (struct place){0, AT_FDCWD, family == AF_UNIX};
	s->address = address;
	s->address_length =
		length < sizeof(struct sockaddr_storage) ? length : sizeof(struct sockaddr_storage);
	return kind;
}

INLINE enum trace_kind sent(struct scratch *s, int descriptor, u64 message)
{
	struct user_msghdr header = {};

	bpf_probe_read_user(&header, sizeof header, (void *)message);
	return addressed(s, descriptor, (u64)header.msg_name, header.msg_namelen, TRACE_SEND);
}

INLINE enum trace_kind listened(struct scratch *s, int descriptor)
{
	u64 sk = PEEK(socket, socket_at(descriptor), sk);

	s->trace.family = PEEK16(sock_common, sk, skc_family);
	s->trace.port = PEEK16(sock_common, sk, skc_num);
	s->trace.address.words[0] = PEEK32(sock_common, sk, skc_rcv_saddr);
#if IS_ENABLED(CONFIG_IPV6)
	if (s->trace.family == AF_INET6)
		bpf_probe_read_kernel(&s->trace.address, sizeof s->trace.address,
				      (void *)AT(sock_common, sk, skc_v6_rcv_saddr));
#endif
	return s->trace.family == AF_INET || s->trace.family == AF_INET6 ? TRACE_LISTEN
									 : TRACE_NONE;
}

/* Whether a socket reaches its peers in ways that the calls above don't show. */
INLINE int is_raw(int family, int type, int protocol)
{
	if (family != AF_INET && family != AF_INET6)
		return family != AF_UNIX && family != AF_NETLINK && family != AF_ALG;
	return (type != SOCK_STREAM && type != SOCK_DGRAM) || protocol == IPPROTO_SCTP;
}

/* What a system call that succeeded has done. */
INLINE enum trace_kind classify(struct scratch *s, u32 number, const u64 *a, int result)
{
	u64 flags = 0;

	switch (number) {
#ifdef __NR_open
	case __NR_open:
		return opened(s, result, a[1]);
	case __NR_creat:
		return opened(s, result, 0);
	case __NR_unlink:
	case __NR_rmdir:
	case __NR_mkdir:
	case __NR_mknod:
	case __NR_lchown:
		return wrote(s, AT_FDCWD, a[0], 0);
	case __NR_chmod:
	case __NR_chown:
		return wrote(s, AT_FDCWD, a[0], 1);
	case __NR_symlink:
		return wrote(s, AT_FDCWD, a[1], 0);
	case __NR_link:
		return renamed(s, AT_FDCWD, a[0], AT_FDCWD, a[1], TRACE_LINK);
	case __NR_rename:
		return renamed(s, AT_FDCWD, a[0], AT_FDCWD, a[1], TRACE_RENAME);
#endif
	case NR_OPENAT2:
		bpf_probe_read_user(&flags, sizeof flags, (void *)a[2]);
		return opened(s, result, flags);
	case __NR_openat:
	case __NR_open_by_handle_at:
		return opened(s, result, a[2]);
	case __NR_unlinkat:
	case __NR_mkdirat:
	case __NR_mknodat:
		return wrote(s, a[0], a[1], 0);
	case __NR_symlinkat:
		return wrote(s, a[1], a[2], 0);
	case __NR_truncate:
	case __NR_setxattr:
	case __NR_removexattr:
		return wrote(s, AT_FDCWD, a[0], 1);
	case __NR_lsetxattr:
	case __NR_lremovexattr:
		return wrote(s, AT_FDCWD, a[0], 0);
	case __NR_fchmod:
	case __NR_fchown:
	case __NR_fsetxattr:
	case __NR_fremovexattr:
		return opened(s, a[0], O_TRUNC) ? wrote(s, a[0], 0, 0) : TRACE_NONE;
	case __NR_fchmodat:
		return wrote(s, a[0], a[1], 1);
	case NR_FCHMODAT2:
		return wrote(s, a[0], a[1], !(a[3] & AT_SYMLINK_NOFOLLOW));
	case __NR_fchownat:
		return wrote(s, a[0], a[1], !(a[4] & AT_SYMLINK_NOFOLLOW));
	case __NR_linkat:
		s->trace.traits = a[4] & AT_SYMLINK_FOLLOW ? TRAIT_FOLLOWS : 0;
		return renamed(s, a[0], a[1], a[2], a[3], TRACE_LINK);
	case __NR_renameat:
		return renamed(s, a[0], a[1], a[2], a[3], TRACE_RENAME);
	case __NR_renameat2:
		s->trace.traits = a[4] & RENAME_EXCHANGE ? TRAIT_EXCHANGES : 0;
		return renamed(s, a[0], a[1], a[2], a[3], TRACE_RENAME);
	case __NR_connect:
		return addressed(s, a[0], a[1], a[2], TRACE_CONNECT);
	case __NR_sendto:
		return addressed(s, a[0], a[4], a[5], TRACE_SEND);
	case __NR_sendmsg:
	case __NR_sendmmsg:
		return sent(s, a[0], a[1]);
	case __NR_bind:
		return addressed(s, a[0], a[1], a[2], TRACE_BIND);
	case __NR_listen:
		return listened(s, a[0]);
	case __NR_socket:
		return is_raw(a[0], a[1] & SOCK_TYPE_MASK, a[2]) ? TRACE_RAW_SOCKET : TRACE_NONE;
	case __NR_bpf:
	case __NR_init_module:
	case __NR_finit_module:
	case __NR_kexec_load:
	case __NR_kexec_file_load:
		return TRACE_KERNEL;
	case __NR_mount:
	case NR_MOVE_MOUNT:
		return TRACE_MOUNT;
	case __NR_io_uring_setup:
		return TRACE_IO_URING;
	}
	return TRACE_NONE;
}

/* A call that fails has done nothing, unless it has sent packets by then. */
INLINE int has_reached_out(u32 number, long error)
{
	if (number != __NR_connect && number != __NR_sendto && number != __NR_sendmsg)
		return 0;
	return error == EINPROGRESS || error == ECONNREFUSED || error == ETIMEDOUT ||
	       error == EHOSTUNREACH || error == EINTR || error == ERESTARTSYS;
}

int on_sys_exit(struct bpf_raw_tracepoint_args *ctx)
{
	u64 saved = ctx->args[0];
	long result = ctx->args[1];
	struct scratch *s = begin();

	if (!s)
		return 0;
	u32 number = NUMBER(saved);

	if (IS_32_BIT(bpf_get_current_task(), number)) {
		u32 pid = s->trace.event.pid;
		struct tag *tag = tags.lookup(&pid);

		if (!tag || tag->flags & TAG_COMPAT)
			return 0;
		tag->flags |= TAG_COMPAT;
		s->trace.kind = TRACE_COMPAT;
	} else if (result >= 0 || has_reached_out(number, -result)) {
		u64 arguments[] = {ARGUMENTS(saved)};

		s->trace.kind = classify(s, number, arguments, result);
	}
	FORGET();
	if (s->trace.kind == TRACE_NONE || (result < 0 && s->trace.family == AF_UNIX))
		return 0;
	add_program(s);
	add_place(s, &s->place, PIECE_START);
	add_place(s, &s->other, PIECE_OTHER_START);
	if (s->address)
		add_bytes(s, s->address, s->address_length);
	return submit(ctx, s);
}
