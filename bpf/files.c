/* Reads, and the writes that concern one name. */
#include "discovery.c"
#include "glances.h"

#define FMODE_READ 0x1
#define FMODE_WRITE 0x2
#define FMODE_CREATED 0x100000
#define O_ACCMODE 0x3
#define O_EXEC 0x20 /* the kernel's own open of a program */
#define O_TRUNC 01000
#define DCACHE_MOUNTED 0x18000 /* the higher bit before 6.15, and the lower since */

/* Judges an operation on a file. `inode` is given if the operation reaches the file itself, and
 * not just this name for it. */
INLINE int decide_file(struct operation *o, enum op op, const struct vfsmount *vfsmount,
		       const struct dentry *dentry, const struct inode *inode, u64 layout,
		       u64 print, enum stage stage)
{
	if (vfsmount && is_internal(address_of(vfsmount)))
		return 0;
	if (!begin(o, op))
		return -EACCES;
	o->s->stage = stage;
	o->s->unholdable = stage == STAGE_LATER;
	if (inode)
		consider_links(&o->s->link, inode);
	locate(o->s, o->t, layout, vfsmount, dentry);
	judge(o->s, o->t);
	if (op == OP_READ && !o->s->outcome.recorded && !o->s->matches.overflowed)
		o->s->alike = alike_print(o, o->s->matches.print);
	judge_links(o->s, o->t);
	return finish(o, print);
}

/* An agent's open that may not be a quiet one. */
LOCAL int decide_open(struct operation *o, const struct file *file, u64 layout, u64 print)
{
	const struct inode *inode = file->f_inode;
	u32 mode = file->f_mode;
	/* A file that this call created was judged by path_mknod. */
	int writes = (mode & FMODE_WRITE || file->f_flags & O_TRUNC) && !(mode & FMODE_CREATED);

	if ((inode->i_mode & S_IFMT) == S_IFBLK) {
		if (GUARD(o->tag, OP_KERNEL, "block device"))
			return -EACCES;
		layout = 0; /* so that it comes here every time */
	}
#pragma nounroll
	for (u32 op = OP_WRITE; op >= OP_READ; op--) {
		u64 own = layout ? print + op : 0;

		if (!(op == OP_WRITE ? writes : mode & FMODE_READ) || is_quiet(own))
			continue;
		int error = decide_file(o, op, file->f_path.mnt, file->f_path.dentry, inode, layout,
					own, mode & FMODE_CREATED ? STAGE_LATER : STAGE_ONLY);

		if (error)
			return error;
	}
	return 0;
}

HOOK(file_open)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct file *file = ARG(0);
	struct operation o;

	notice_open(task, file);
	struct tag *tag = tag_of(task);

	if (!tag)
		return 0;
	if (!admit(&o, tag))
		return -EACCES;
	const struct dentry *dentry = file->f_path.dentry;
	const struct inode *inode = file->f_inode;
	u32 flags = file->f_flags;

	/* Before 6.5, an overlay opens its layer's file under the overlay's own path. */
	if (flags & O_EXEC || address_of(inode) != address_of(dentry->d_inode))
		return 0;
	u64 layout = layout_print(), base = mix(operation_print(&o), layout);
	u32 moves = moves_of(dentry), changes = (layout + moves) & ~1; /* both only rise */
	u64 print = mix_entry(base, address_of(file->f_path.mnt), dentry, moves, inode);

	if (layout && !(flags & (O_ACCMODE | O_TRUNC))) {
		if (is_quiet(print + OP_READ))
			return 0;
		/* A move meanwhile could have paired the old directory with a new entry. */
		if (glance(&o, file, base) && directory_changes() + moves_of(dentry) == changes)
			return remember(print + OP_READ), 0;
	}
	return hook_result(decide_open(&o, file, layout, print));
}

INLINE int count_directory_change(void)
{
	struct counters *count = slot_of(&counters, 0);

	if (count)
		__sync_fetch_and_add(&count->directory_changes, 1);
	return 0;
}

SEC("fexit/vfs_rmdir") int after_rmdir(u64 *ctx)
{
	return count_directory_change();
}

INLINE int leads_to_others(const struct dentry *dentry)
{
	return (dentry->d_inode->i_mode & S_IFMT) == S_IFDIR || dentry->d_flags & DCACHE_MOUNTED;
}

/* Every rename ends here, also one that a network filesystem learns of from its server. */
SEC("fexit/__d_move") int optional___d_move(u64 *ctx)
{
	return leads_to_others(ARG(0)) || leads_to_others(ARG(1)) ? count_directory_change() : 0;
}

INLINE int decide_path(enum op op, struct vfsmount *vfsmount, struct dentry *dentry,
		       struct inode *inode, enum stage stage)
{
	struct tag *tag = current_tag();
	struct operation o;

	if (!tag)
		return 0;
	if (!admit(&o, tag))
		return -EACCES;
	return hook_result(decide_file(&o, op, vfsmount, dentry, inode, layout_print(), 0, stage));
}

/* A name comes or goes: the arguments are the directory's path and the entry. */
INLINE int decide_entry(u64 *ctx)
{
	const struct path *directory = ARG(0);

	return decide_path(OP_WRITE, directory->mnt, ARG(1), NULL, STAGE_ONLY);
}

/* A file changes: the argument is its path. */
INLINE int decide_change(u64 *ctx, enum stage stage)
{
	const struct path *path = ARG(0);

	return decide_path(OP_WRITE, path->mnt, path->dentry, path->dentry->d_inode, stage);
}

/* An attribute, such as an ACL, changes: the second argument is the file's entry. */
INLINE int decide_attribute(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct dentry *dentry = ARG(1);

	/* An overlay changes its layers under borrowed credentials, once its own file has passed.
	 */
	if (address_of(task->cred) != address_of(task->real_cred) && !(task->flags & PF_IO_WORKER))
		return 0;
	return decide_path(OP_WRITE, NULL, dentry, dentry->d_inode, STAGE_ONLY);
}

HOOK(path_mknod)
{
	u32 major = ctx[3] >> 8 & 0xfff;

	/* A new node is a second name for a device. Whiteouts and terminals are harmless, and the
	 * kernel itself asks about /dev/null's neighbour, /dev/mem. */
	if ((ctx[2] & S_IFMT) == S_IFCHR && major > 1 && major != 5) {
		struct tag *tag = current_tag();

		if (tag && GUARD(tag, OP_KERNEL, "device node"))
			return -EACCES;
	}
	const struct path *directory = ARG(0);
	int error = decide_entry(ctx);

	/* By the time that file_open judges the read, the file is made. */
	if (error || !current_tag() || !opens_to_read())
		return hook_result(error);
	return decide_path(OP_READ, directory->mnt, ARG(1), NULL, STAGE_EARLY);
}

HOOK(path_mkdir)
{
	return decide_entry(ctx);
}

HOOK(path_unlink)
{
	return decide_entry(ctx);
}

HOOK(path_rmdir)
{
	return decide_entry(ctx);
}

HOOK(path_truncate)
{
	/* Within a lookup, it is an open that truncates. */
	return decide_change(ctx, address_of(bpf_get_current_task_btf()->nameidata) ? STAGE_LATER
										    : STAGE_ONLY);
}

HOOK(path_chmod)
{
	return decide_change(ctx, STAGE_ONLY);
}

HOOK(path_chown)
{
	return decide_change(ctx, STAGE_ONLY);
}

HOOK(inode_setxattr)
{
	return decide_attribute(ctx);
}

HOOK(inode_removexattr)
{
	return decide_attribute(ctx);
}

OPTIONAL_HOOK(inode_set_acl)
{
	return decide_attribute(ctx);
}

OPTIONAL_HOOK(inode_remove_acl)
{
	return decide_attribute(ctx);
}
