/* Reads, and the writes that concern one name. */
#include "operation.h"

#define FMODE_READ 0x1
#define FMODE_WRITE 0x2
#define FMODE_CREATED 0x100000
#define O_EXEC 0x20 /* the kernel's own open of a program */
#define O_TRUNC 01000

/* Judges an operation on a file. `inode` is given if the operation reaches the file itself, and
 * not just this name for it. */
INLINE int decide_file(struct operation *o, enum op op, u64 vfsmount, struct dentry *dentry,
		       struct inode *inode, u64 print)
{
	if (vfsmount && is_internal(vfsmount))
		return 0;
	if (!begin(o, op))
		return -EACCES;
	if (inode)
		consider_links(o->s, inode);
	judge_path(o->s, o->t, resolve(o->s, &o->s->target, vfsmount, address_of(dentry)));
	return finish(o, print);
}

/* Stands for this file under this name, until a rename, mount, rmdir or reload could change what
 * that means. 0 while one is under way. */
INLINE u64 open_print(const struct operation *o, const struct file *file)
{
	const struct counters *count = slot_of(&counters, 0);
	const struct dentry *dentry = file->f_path.dentry;
	const struct inode *inode = file->f_inode;
	u32 renames, mounts;

	if (!count || bpf_probe_read_kernel(&renames, sizeof renames, (void *)host.rename_lock) ||
	    bpf_probe_read_kernel(&mounts, sizeof mounts, (void *)host.mount_lock) ||
	    (renames | mounts) & 1)
		return 0;
	u64 print = mix(operation_print(o), (u64)renames << 32 | mounts);

	print = mix(print, address_of(file->f_path.mnt) + count->removals);
	print = mix(print, address_of(dentry));
	print = mix(print, address_of(dentry->d_parent));
	print = mix(print, (u64)dentry->d_name.len << 32 | dentry->d_name.hash);
	print = mix(print, inode->i_ino);
	return mix(print, (u64)inode->i_generation << 32 | inode->i_nlink);
}

HOOK(file_open)
{
	struct tag *tag = current_tag();
	struct file *file = ARG(0);
	struct operation o;

	if (!tag)
		return 0;
	if (!admit(&o, tag))
		return -EACCES;
	struct inode *inode = file->f_inode;
	u32 mode = file->f_mode, flags = file->f_flags;
	/* Before 6.5, an overlay opens its layer's file under the overlay's own path. */
	if (flags & O_EXEC || address_of(inode) != address_of(file->f_path.dentry->d_inode))
		return 0;
	if ((inode->i_mode & S_IFMT) == S_IFBLK && GUARD(tag, OP_KERNEL, "block device"))
		return -EACCES;
	u64 print = open_print(&o, file);
	/* A file that this call created was judged by path_mknod. */
	int writes = (mode & FMODE_WRITE || flags & O_TRUNC) && !(mode & FMODE_CREATED);

#pragma nounroll
	for (u32 op = OP_WRITE; op >= OP_READ; op--) {
		u64 own = print ? print + op : 0;

		if ((op == OP_WRITE ? writes : mode & FMODE_READ) && !is_quiet(own) &&
		    decide_file(&o, op, address_of(file->f_path.mnt), file->f_path.dentry, inode,
				own))
			return -EACCES;
	}
	return 0;
}

/* A removed directory's memory and inode number may be reused for another. */
SEC("fexit/vfs_rmdir") int after_rmdir(u64 *ctx)
{
	struct counters *count = slot_of(&counters, 0);

	if (count)
		__sync_fetch_and_add(&count->removals, 1);
	return 0;
}

INLINE int decide_write(struct vfsmount *vfsmount, struct dentry *dentry, struct inode *inode)
{
	struct tag *tag = current_tag();
	struct operation o;

	if (!tag)
		return 0;
	if (!admit(&o, tag) || decide_file(&o, OP_WRITE, address_of(vfsmount), dentry, inode, 0))
		return -EACCES;
	return 0;
}

/* A name comes or goes: the arguments are the directory's path and the entry. */
INLINE int decide_entry(u64 *ctx)
{
	const struct path *directory = ARG(0);

	return decide_write(directory->mnt, ARG(1), NULL);
}

/* A file changes: the argument is its path. */
INLINE int decide_change(u64 *ctx)
{
	const struct path *path = ARG(0);

	return decide_write(path->mnt, path->dentry, path->dentry->d_inode);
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
	return decide_write(NULL, dentry, dentry->d_inode);
}

HOOK(path_mknod)
{
	return decide_entry(ctx);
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
	return decide_change(ctx);
}

HOOK(path_chmod)
{
	return decide_change(ctx);
}

HOOK(path_chown)
{
	return decide_change(ctx);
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
