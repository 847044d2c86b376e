/* What would take an agent out from under its rules: reaching into other processes, changing the
 * mounts that name its files, and changing the kernel. */
#include "operation.h"

#define PTRACE_MODE_ATTACH 0x2
#define PTRACE_MODE_FSCREDS 0x8
#define MS_REMOUNT 0x20
#define MS_BIND 0x1000
#define MS_PROPAGATION 0x1e0000
#define TIOCSTI 0x5412
#define TIOCLINUX 0x541c
#define FIOSETOWN 0x8901
#define SIOCSPGRP 0x8902
#define F_SETOWN 8
#define F_SETOWN_EX 15
#define READING_FIRMWARE 1

INLINE int guard_process(struct tag *tag, enum op op, struct task_struct *other)
{
	static const char format[] = "process %u";
	u64 pid = pid_of(other);
	char words[24];
	u32 size = bpf_snprintf(words, sizeof words, format, &pid, sizeof pid);

	return guard(tag, op, words, size - 1) ? -EACCES : 0;
}

/* The other process's tag, if it belongs to this agent or to one of its sub-agents. */
INLINE struct tag *kin(const struct tag *tag, struct task_struct *other)
{
	struct tag *theirs = tag_of(other);

	return theirs && descends(theirs->instance, tag->instance) ? theirs : NULL;
}

INLINE int decide_signal(struct task_struct *other)
{
	struct tag *tag = current_tag();

	return !tag || kin(tag, other) ? 0 : guard_process(tag, OP_SIGNAL, other);
}

HOOK(task_kill)
{
	return (int)ctx[2] ? decide_signal(ARG(0)) : 0;
}

/* A limit on CPU time is a signal by other means. */
HOOK(task_setrlimit)
{
	return decide_signal(ARG(0));
}

/* A file signals its owner with no further check, so an agent may name only itself. */
INLINE int refuse_owner(void)
{
	struct tag *tag = current_tag();

	return tag && GUARD(tag, OP_SIGNAL, "file owner") ? -EACCES : 0;
}

HOOK(file_fcntl)
{
	if ((u32)ctx[1] != F_SETOWN)
		return (u32)ctx[1] == F_SETOWN_EX ? refuse_owner() : 0;
	const struct pid *pid = bpf_get_current_task_btf()->group_leader->thread_pid;
	int owner = ctx[2];

	return !owner || owner == number_at(pid, pid->level) ? 0 : refuse_owner();
}

/* Whether the /proc entry that is being opened or followed gives away more than `ps` shows. */
INLINE int is_private_entry(void)
{
	const struct nameidata *lookup = bpf_get_current_task_btf()->nameidata;
	char name[10] = {};

	bpf_probe_read_kernel_str(name, sizeof name, lookup->path.dentry->d_name.name);
	return !__builtin_memcmp(name, "environ", 8) || !__builtin_memcmp(name, "fd", 3) ||
	       !__builtin_memcmp(name, "ns", 3) || !__builtin_memcmp(name, "map_files", 10);
}

/* The system's ps tries every environment, though it shows one only when asked to. */
INLINE int is_ps(const struct tag *tag)
{
	const struct file *program = bpf_get_current_task_btf()->mm->exe_file;
	char name[4] = {};

	bpf_probe_read_kernel_str(name, sizeof name, program->f_path.dentry->d_name.name);
	return !(tag->flags & TAG_TAINTED) && !__builtin_memcmp(name, "ps", 3);
}

HOOK(ptrace_access_check)
{
	struct tag *tag = current_tag();
	u32 mode = ctx[1];

	if (!tag)
		return 0;
	struct tag *theirs = kin(tag, ARG(0));

	if (mode & PTRACE_MODE_ATTACH) {
		if (theirs && !(__sync_fetch_and_or(&theirs->flags, TAG_TAINTED) & TAG_TRUSTED))
			return 0;
	} else if (theirs || (mode & PTRACE_MODE_FSCREDS && !is_private_entry())) {
		return 0;
	} else if (is_ps(tag)) {
		return GUARD(tag, OP_TRACE, "") ? -EACCES : 0;
	}
	return guard_process(tag, OP_TRACE, ARG(0));
}

/* Typing into a terminal hands a command to the shell that reads it next. */
INLINE int decide_ioctl(u32 command)
{
	if (command == FIOSETOWN || command == SIOCSPGRP)
		return refuse_owner();
	if (command != TIOCSTI && command != TIOCLINUX)
		return 0;
	struct tag *tag = current_tag();

	return tag && GUARD(tag, OP_TRACE, "terminal input") ? -EACCES : 0;
}

HOOK(file_ioctl)
{
	return decide_ioctl(ctx[1]);
}

OPTIONAL_HOOK(file_ioctl_compat)
{
	return decide_ioctl(ctx[1]);
}

/* An agent may arrange a mount namespace of its own as it likes, but not its view: neither
 * directly, nor through a mount whose changes spread to its peers. */
INLINE int decide_mount(u64 mount, int spreads)
{
	struct tag *tag = current_tag();

	if (!tag)
		return 0;
	const struct agent *agent = agent_at(tag->instance);

	if (agent && view_of(mount) != agent->view &&
	    !(spreads && PEEK(struct mount, mount, mnt_group_id)))
		return 0;
	return GUARD(tag, OP_MOUNT, "shared mounts") ? -EACCES : 0;
}

INLINE u64 mount_under(const struct path *path)
{
	return mount_of(address_of(path->mnt));
}

HOOK(sb_mount)
{
	u64 flags = ctx[3];

	return decide_mount(mount_under(ARG(1)),
			    !(flags & MS_REMOUNT) &&
				    (flags & MS_BIND || !(flags & MS_PROPAGATION)));
}

HOOK(sb_umount)
{
	return decide_mount(PEEK(struct mount, mount_of(address_of(ARG(0))), mnt_parent), 1);
}

HOOK(move_mount)
{
	return decide_mount(mount_under(ARG(1)), 1);
}

HOOK(sb_pivotroot)
{
	return decide_mount(mount_under(ARG(1)), 0);
}

/* A sandbox needs only filesystems that start empty or show the kernel's own files. Any other, such
 * as an overlay or a disk, would give existing files new names. */
HOOK(sb_kern_mount)
{
	const struct super_block *sb = ARG(0);
	struct tag *tag = current_tag();

	switch (sb->s_magic) {
	case PROC_MAGIC:
	case SYSFS_MAGIC:
	case FUSE_MAGIC:
	case 0x01021994: /* tmpfs */
	case 0x858458f6: /* ramfs */
	case 0x1cd1:	 /* devpts */
	case 0x19800202: /* mqueue */
	case 0x63677270: /* cgroup2 */
		return 0;
	}
	return tag && GUARD(tag, OP_MOUNT, "this type of filesystem") ? -EACCES : 0;
}

#define GUARD_KERNEL(words)                                                                        \
	({                                                                                         \
		struct tag *tag = current_tag();                                                   \
		tag &&GUARD(tag, OP_KERNEL, words) ? -EACCES : 0;                                  \
	})

HOOK(bpf)
{
	return GUARD_KERNEL("bpf");
}

HOOK(kernel_load_data)
{
	return (int)ctx[0] == READING_FIRMWARE ? 0 : GUARD_KERNEL("kernel code");
}

HOOK(kernel_read_file)
{
	return (int)ctx[1] == READING_FIRMWARE ? 0 : GUARD_KERNEL("kernel code");
}

/* The kernel asks this before everything else that could change it: /dev/mem, I/O ports, MSRs. */
HOOK(locked_down)
{
	if ((u32)ctx[0] >= ENUM_VALUE(enum lockdown_reason, LOCKDOWN_INTEGRITY_MAX))
		return 0;
	return GUARD_KERNEL("kernel memory");
}
