/* The little of the kernel that we use. libbpf finds each field by name in the running kernel, and
 * a name with "___" is another version's form of the same type. */
#pragma once
#include "abi.h"

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
/* The verifier checks a global function once, not once a call, but its pointers may be null. */
#define GLOBAL __attribute__((noinline))
/* Is checked at each call, so it can take kernel pointers; it keeps its stack to itself. */
#define LOCAL static __attribute__((noinline))
#define NULL ((void *)0)

#define EACCES 13
#define ENOMEM 12
#define EBUSY 16
#define ENOSYS 38
#define ERESTARTNOINTR 513
#define SIGKILL 9
#define SIGCONT 18
#define SIGSTOP 19
#define PF_IO_WORKER 0x10
#define S_IFMT 0170000
#define S_IFBLK 0060000
#define S_IFCHR 0020000
#define S_IFDIR 0040000
#define S_IFLNK 0120000
#define PROC_MAGIC 0x9fa0
#define SYSFS_MAGIC 0x62656572
#define FUSE_MAGIC 0x65735546
#define INTERNAL_NAMESPACE ((u64)(-22)) /* MNT_NS_INTERNAL: pipes, memfds, an overlay's layers */

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct list_head {
	struct list_head *next;
};
struct qstr {
	u32 hash, len;
	const char *name;
};
struct seqcount {
	u32 sequence;
};
struct seqcount_spinlock {
	struct seqcount seqcount;
};
struct dentry {
	u32 d_flags;
	struct seqcount_spinlock d_seq;
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
	struct super_block *d_sb;
};
struct timespec64 {
	long tv_sec;
	long tv_nsec;
};
typedef struct {
	u32 val;
} kuid_t;
struct inode {
	u16 i_mode;
	kuid_t i_uid;
	struct super_block *i_sb;
	unsigned long i_ino;
	u32 i_nlink;
	u32 i_generation;
	long i_ctime_sec;
	u32 i_ctime_nsec;
};
struct inode___before_6_6 {
	struct timespec64 i_ctime;
};
struct inode___before_6_11 {
	struct timespec64 __i_ctime;
};
struct super_block {
	u32 s_dev;
	unsigned long s_magic;
	struct dentry *s_root;
	struct list_head s_mounts;
};
struct super_block___since_6_18 {
	struct mount *s_mounts;
};
struct vfsmount {
	struct dentry *mnt_root;
};
struct ns_common {
	u32 inum;
};
struct mnt_namespace {
	struct ns_common ns;
};
struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
	struct list_head mnt_instance;
	struct mount *mnt_next_for_sb; /* replaces mnt_instance in 6.18 */
	struct mnt_namespace *mnt_ns;
	int mnt_group_id;
};
struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};
struct file {
	struct path f_path;
	struct inode *f_inode;
	u32 f_flags;
	u32 f_mode;
};
struct nameidata {
	struct path path;
};
struct fs_struct {
	struct path root, pwd;
};
struct nsproxy {
	struct mnt_namespace *mnt_ns;
};
struct cred {
	kuid_t uid;
};
struct kernfs_node {
	const char *name;
};
struct cgroup_subsys_state {
	struct cgroup_subsys_state *parent;
};
struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};
struct css_set {
	struct cgroup *dfl_cgrp;
};
struct pid_namespace {
	struct task_struct *child_reaper;
};
struct mm_struct {
	unsigned long arg_start, arg_end, env_start, env_end;
	struct file *exe_file;
};
struct upid {
	int nr;
	struct pid_namespace *ns;
};
struct pid {
	u32 level;
	struct upid numbers[1];
};
typedef struct {
	int counter;
} atomic_t;
struct signal_struct {
	atomic_t live;
};
struct sigaction {
	void *sa_handler;
};
struct k_sigaction {
	struct sigaction sa;
};
struct sighand_struct {
	struct k_sigaction action[1];
};
struct thread_info {
	unsigned long flags;
};
struct task_struct {
	struct thread_info thread_info;
	struct task_struct *parent;
	struct sighand_struct *sighand;
	u32 flags;
	u32 ptrace;
	struct mm_struct *mm;
	int pid;
	int tgid;
	struct task_struct *real_parent;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	const struct cred *real_cred;
	const struct cred *cred;
	struct nameidata *nameidata;
	struct fs_struct *fs;
	struct nsproxy *nsproxy;
	struct css_set *cgroups;
	u64 start_boottime;
	struct signal_struct *signal;
	struct bpf_local_storage *bpf_storage;
};
struct linux_binprm {
	struct file *file;
	int argc;
	const char *filename;
	const char *interp;
	char buf[256];
};
struct pt_regs___x86 {
	unsigned long ax, cx, dx, si, orig_ax;
};
struct pt_regs___arm64 {
	u64 regs[31];
	int syscallno;
};
struct in6_addr {
	union {
		u32 u6_addr32[4];
	} in6_u;
};
typedef struct {
	long long counter;
} atomic64_t;
struct net {
	struct ns_common ns;
};
typedef struct {
	struct net *net;
} possible_net_t;
struct __sk_buff {
	u32 len;
	u32 gso_size;
};
struct sock_common {
	possible_net_t skc_net;
	atomic64_t skc_cookie;
	u32 skc_daddr;
	u16 skc_dport;
	struct in6_addr skc_v6_daddr;
	u32 skc_rcv_saddr;
	u16 skc_num;
	u16 skc_family;
	struct in6_addr skc_v6_rcv_saddr;
};
struct sk_buff_head {
	u32 qlen;
};
struct sock {
	struct sock_common __sk_common;
	struct sk_buff_head sk_write_queue;
	u32 sk_max_ack_backlog;
	u16 sk_protocol;
	struct socket *sk_socket;
};
union flowi_uli {
	struct {
		u16 dport;
	} ports;
};
struct flowi4 {
	u32 daddr;
	union flowi_uli uli;
};
struct flowi6 {
	struct in6_addr daddr;
	union flowi_uli uli;
};
struct flowi {
	union {
		struct flowi4 ip4;
		struct flowi6 ip6;
	} u;
};
struct inet_cork_full {
	struct flowi fl;
};
struct inet_sock {
	struct inet_cork_full cork;
};
struct udp_sock {
	int pending; /* the family of a datagram that is not yet complete */
};
struct socket {
	short type;
	struct file *file;
	struct sock *sk;
};
struct sockaddr_un {
	char sun_path[108];
};
struct unix_address {
	int len;
	struct sockaddr_un name[1];
};
struct unix_sock {
	struct unix_address *addr;
	struct sock *peer;
	struct path path;
};
struct msghdr {
	void *msg_name;
	int msg_namelen;
	u32 msg_flags;
	void *msg_control;
	unsigned long msg_controllen;
};
struct bpf_iter_meta {
	struct seq_file *seq;
};
struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
};
#pragma clang attribute pop

enum lockdown_reason { LOCKDOWN_INTEGRITY_MAX };

#define HELPER(number, result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)number
HELPER(1, void *, bpf_map_lookup_elem, const void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(8, u32, bpf_get_smp_processor_id, void);
HELPER(14, u64, bpf_get_current_pid_tgid, void);
HELPER(15, u64, bpf_get_current_uid_gid, void);
HELPER(26, long, bpf_skb_load_bytes, const void *packet, u32 offset, void *to, u32 size);
HELPER(46, u64, bpf_get_socket_cookie, const void *socket_or_packet);
HELPER(80, u64, bpf_get_current_cgroup_id, void);
HELPER(109, long, bpf_send_signal, u32 signal);
HELPER(112, long, bpf_probe_read_user, void *to, u32 size, u64 from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 size, const void *from);
HELPER(114, long, bpf_probe_read_user_str, void *to, u32 size, u64 from);
HELPER(115, long, bpf_probe_read_kernel_str, void *to, u32 size, const void *from);
HELPER(117, long, bpf_send_signal_thread, u32 signal);
HELPER(125, u64, bpf_ktime_get_boot_ns, void);
HELPER(127, long, bpf_seq_write, struct seq_file *seq, const void *data, u32 size);
HELPER(130, long, bpf_ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(134, u64, bpf_ringbuf_query, void *ring, u64 what);
HELPER(156, void *, bpf_task_storage_get, void *map, struct task_struct *, void *value, u64 flags);
HELPER(157, long, bpf_task_storage_delete, void *map, struct task_struct *task);
HELPER(158, struct task_struct *, bpf_get_current_task_btf, void);
HELPER(162, struct socket *, bpf_sock_from_file, struct file *file);
HELPER(165, long, bpf_snprintf, char *to, u32 size, const char *format, u64 *data, u32 data_size);
HELPER(175, void *, bpf_task_pt_regs, struct task_struct *task);
HELPER(179, long, bpf_kallsyms_lookup_name, const char *name, int size, int flags, u64 *address);
HELPER(181, long, bpf_loop, u32 count, void *step, void *context, u64 flags);

enum { STORAGE_CREATE = 1, ONLY_IF_ABSENT = 1, ONLY_IF_PRESENT = 2 };
enum step { AGAIN, DONE }; /* what a bpf_loop callback returns */

#define OFFSET(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)
#define HAS_FIELD(type, field) __builtin_preserve_field_info(((type *)0)->field, 2)
#define SIZE(type) __builtin_preserve_type_info(*(type *)0, 1)
#define ENUM_VALUE(type, name) __builtin_preserve_enum_value(*(typeof(type) *)name, 1)

/* A field of the `type` at a plain address, as a number; 0 if it can't be read. */
#define PEEK(type, address, field)                                                                 \
	({                                                                                         \
		typeof(((type *)0)->field) value;                                                  \
		bpf_probe_read_kernel(&value, sizeof value,                                        \
				      (void *)((u64)(address) + OFFSET(type, field)));             \
		(u64) value;                                                                       \
	})

/* The verifier allows no arithmetic on a pointer, but takes a negated one for a number. */
INLINE u64 address_of(const void *pointer)
{
	u64 address = (u64)pointer;

	asm volatile("%0 = -%0; %0 = -%0" : "+r"(address));
	return address;
}

/* An index below `size`, a power of two, in a form that the compiler can't hide from the verifier.
 */
INLINE u64 below(u64 index, u64 size)
{
	asm volatile("" : "+r"(index));
	return index & (size - 1);
}

/* The verifier must see that a callback returns 0 or 1. */
INLINE enum step again_if(u64 condition)
{
	return below(!condition, 2);
}

/* The same of a hook, which gives one of these three. */
INLINE int hook_result(int error)
{
	asm volatile("" : "+r"(error));
	if (error == -ERESTARTNOINTR)
		return -ERESTARTNOINTR;
	return error ? -EACCES : 0;
}

/* A hook's arguments are ARG(0) and so on. The two sensors differ only in where they attach. */
#define ARG(index) ((void *)ctx[index])
#ifdef FMOD_RET
#define HOOK_AS(program, hook, function) SEC("fmod_ret/security_" #function) int program(u64 *ctx)
#define NOTICE_AS(hook, function) SEC("fentry/security_" #function) int on_##hook(u64 *ctx)
#define MMAP_FLAGS_ARG 2
#else
#define HOOK_AS(program, hook, function) SEC("lsm/" #hook) int program(u64 *ctx)
#define NOTICE_AS(hook, function) HOOK(hook)
#define MMAP_FLAGS_ARG 3
#endif
#define HOOK(hook) HOOK_AS(on_##hook, hook, hook)
#define NOTICE(hook) NOTICE_AS(hook, hook) /* for a hook that can't refuse */
/* Left out on a kernel that lacks the hook; there, another hook sees the same operation. */
#define OPTIONAL_HOOK(hook) HOOK_AS(optional_security_##hook, hook, hook)

INLINE u64 changed_at(struct inode *inode)
{
	const u64 second = 1000000000;
	struct inode___before_6_6 *oldest = (void *)inode;
	struct inode___before_6_11 *older = (void *)inode;

	if (HAS_FIELD(struct inode___before_6_6, i_ctime))
		return oldest->i_ctime.tv_sec * second + oldest->i_ctime.tv_nsec;
	if (HAS_FIELD(struct inode___before_6_11, __i_ctime))
		return older->__i_ctime.tv_sec * second + older->__i_ctime.tv_nsec;
	/* The top bit of the nanoseconds is a flag since 6.13. */
	return inode->i_ctime_sec * second + (inode->i_ctime_nsec & 0x7fffffff);
}

/* The mounts of one filesystem form a list. Each of these returns 0 at its end. */
INLINE u64 mount_at_link(u64 sb, u64 link)
{
	if (!link || link == sb + OFFSET(struct super_block, s_mounts))
		return 0;
	return link - OFFSET(struct mount, mnt_instance);
}

INLINE u64 first_mount(u64 sb)
{
	if (HAS_FIELD(struct mount, mnt_instance))
		return mount_at_link(sb, PEEK(struct super_block, sb, s_mounts.next));
	return PEEK(struct super_block___since_6_18, sb, s_mounts);
}

INLINE u64 next_mount(u64 sb, u64 mount)
{
	if (HAS_FIELD(struct mount, mnt_instance))
		return mount_at_link(sb, PEEK(struct mount, mount, mnt_instance.next));
	return PEEK(struct mount, mount, mnt_next_for_sb);
}

INLINE u64 mount_of(u64 vfsmount)
{
	return vfsmount - OFFSET(struct mount, mnt);
}

INLINE u32 view_of(u64 mount)
{
	return PEEK(struct mnt_namespace, PEEK(struct mount, mount, mnt_ns), ns.inum);
}

INLINE u64 user_registers(void)
{
	return address_of(bpf_task_pt_regs(bpf_get_current_task_btf()));
}

INLINE int is_interrupted(void)
{
	u32 pending = HAS_FIELD(struct pt_regs___x86, orig_ax) ? 4 : 1; /* TIF_SIGPENDING */

	return (*(volatile unsigned long *)&bpf_get_current_task_btf()->thread_info.flags &
		pending) != 0;
}

/* Whether a hook's error is that of a system call, and not of work that io_uring does. */
INLINE int is_restartable(void)
{
	const int io_uring_enter = 426;
	u64 at = user_registers();

	if (bpf_get_current_task_btf()->flags & PF_IO_WORKER)
		return 0;
	if (HAS_FIELD(struct pt_regs___x86, orig_ax))
		return (int)PEEK(struct pt_regs___x86, at, ax) == -ENOSYS &&
		       (int)PEEK(struct pt_regs___x86, at, orig_ax) != io_uring_enter;
	int call = PEEK(struct pt_regs___arm64, at, syscallno);

	return call >= 0 && call != io_uring_enter;
}

/* Whether the current call is known to be an open for reading. */
INLINE int opens_to_read(void)
{
	const u64 access = 3, write_only = 1;
	u64 at = user_registers();

	if (!HAS_FIELD(struct pt_regs___x86, orig_ax))
		return PEEK(struct pt_regs___arm64, at, syscallno) == 56 && /* openat */
		       (PEEK(struct pt_regs___arm64, at, regs[2]) & access) != write_only;
	switch (PEEK(struct pt_regs___x86, at, orig_ax)) {
	case 2: /* open */
		return (PEEK(struct pt_regs___x86, at, si) & access) != write_only;
	case 257: /* openat */
		return (PEEK(struct pt_regs___x86, at, dx) & access) != write_only;
	}
	return 0;
}

/* The user's argv during an exec, and the size of its pointers; 0 if the call is unknown. */
INLINE u64 exec_argv(u32 *pointer_size)
{
	u64 at = user_registers();

	*pointer_size = 8;
	if (HAS_FIELD(struct pt_regs___x86, orig_ax)) {
		switch (PEEK(struct pt_regs___x86, at, orig_ax)) {
		case 59: /* execve */
			return PEEK(struct pt_regs___x86, at, si);
		case 322: /* execveat */
			return PEEK(struct pt_regs___x86, at, dx);
		case 11: /* the same two, from 32-bit code */
			*pointer_size = 4;
			return (u32)PEEK(struct pt_regs___x86, at, cx);
		case 358:
			*pointer_size = 4;
			return (u32)PEEK(struct pt_regs___x86, at, dx);
		}
	} else if (HAS_FIELD(struct pt_regs___arm64, syscallno)) {
		switch (PEEK(struct pt_regs___arm64, at, syscallno)) {
		case 221:
			return PEEK(struct pt_regs___arm64, at, regs[1]);
		case 281:
			return PEEK(struct pt_regs___arm64, at, regs[2]);
		}
	}
	return 0;
}
