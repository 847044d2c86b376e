/* Programs. An exec is judged twice. Before it can fail cleanly, the only arguments within reach
 * are the caller's, which another thread may change; so that verdict only refuses or asks. The
 * verdict that is recorded comes from the new image's own copy, before its first instruction. */
#include "directories.h"
#include "selectors.h"

#define ELF_MAGIC 0x464c457f
#define PROT_EXEC 0x4
#define MAP_DENYWRITE 0x800 /* ld.so marks every library so, executable or not */

/* The kernel has closed a script by the time its interpreter's image is ready. */
struct script {
	struct link_key link;
	u32 argc;
	u32 outside;
	u32 depth;  /* of the interpreters that it has led to; 0 unless it has a `#!` line */
	u32 option; /* where in that line the interpreter's argument is, or 0 */
	u32 end;
	u8 line[256];
	struct text path;
};

MAP(scripts, TASK_STORAGE, 0, NO_PREALLOC, int, struct script);
MAP(callers, TASK_STORAGE, 0, NO_PREALLOC, int, struct caller);

INLINE void read_own_arguments(struct scratch *s, const struct tables *t, u32 skip)
{
	const struct mm_struct *mm = bpf_get_current_task_btf()->mm;

	s->arguments = (struct arguments){.at = mm->arg_start, .end = mm->arg_end, .skip = skip};
	if (learn_arguments(s, t))
		s->known |= FACT_ARGS;
}

INLINE int name_program(struct scratch *s, const struct file *file)
{
	consider_links(&s->link, file->f_inode);
	return resolve_path(s, &s->target, &file->f_path);
}

/* Finds the interpreter's argument as the kernel will: all that follows its name, less blanks. */
static enum step line_step(u32 round, struct script **held)
{
	struct script *script = *held;
	u32 at = round + 2;
	u8 byte = script->line[below(at, sizeof script->line)];

	if (!byte || byte == '\n')
		return DONE;
	if (byte == ' ' || byte == '\t')
		return AGAIN;
	if (script->end && script->end != at && !script->option)
		script->option = at;
	script->end = at + 1;
	return AGAIN;
}

/* Returns whether it could. */
INLINE int remember_script(struct scratch *s, const struct linux_binprm *bprm)
{
	struct script *script =
		bpf_task_storage_get(&scripts, bpf_get_current_task_btf(), NULL, STORAGE_CREATE);

	if (!script)
		return 0;
	__builtin_memcpy(script->line, bprm->buf, sizeof script->line);
	script->depth = script->line[0] == '#' && script->line[1] == '!';
	script->option = script->end = 0;
	struct script *held = script;

	bpf_loop(sizeof script->line - 3, line_step, &held, 0);
	script->line[below(script->end, sizeof script->line)] = 0;
	script->link = s->link;
	script->argc = bprm->argc;
	script->outside = s->target.outside;
	script->path.length = length_of(&s->target);
	bpf_probe_read_kernel(script->path.bytes, below(script->path.length, MAX_PATH),
			      text_of(&s->target));
	return 1;
}

/* Points s->arguments at those that the new image will have. Returns whether they are known. */
INLINE int foresee_arguments(struct scratch *s, const struct linux_binprm *bprm, int first)
{
	struct script *script = bpf_task_storage_get(&scripts, bpf_get_current_task_btf(), NULL, 0);
	struct arguments *a = &s->arguments;

	*a = (struct arguments){};
	a->vector = exec_argv(&a->pointer_size);
	if (!a->vector || (first && *(u32 *)bprm->buf == ELF_MAGIC))
		return 1;
	if (!first) {
		if (!script || !script->depth || script->depth++ > 1)
			return 0;
		a->leaders[below(a->leading++, MAX_LEADERS)] = address_of(bprm->interp);
		if (script->option)
			a->leaders[below(a->leading++, MAX_LEADERS)] =
				address_of(script->line) + script->option;
	}
	a->leaders[below(a->leading++, MAX_LEADERS)] = address_of(bprm->filename);
	return 1;
}

/* Runs for the file that was asked for, and again for each interpreter that it leads to. */
HOOK_AS(before_exec, bprm_check_security, bprm_check)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct linux_binprm *bprm = ARG(0);
	int turn = apply_selectors(address_of(bprm->file), address_of(bprm->interp));

	if (turn != GO)
		return hook_result(turn == WAIT ? -ERESTARTNOINTR : -EACCES);
	struct tag *tag = tag_of(task);
	struct operation o;

	if (!tag)
		return 0;
	if (task->pid != task->tgid) { /* this thread is about to become the leader */
		struct tag *own = bpf_task_storage_get(&tags, task, NULL, STORAGE_CREATE);

		if (!own)
			return -ENOMEM;
		*own = *tag;
	}
	struct caller *caller = bpf_task_storage_get(&callers, task, NULL, STORAGE_CREATE);

	if (!caller)
		return -ENOMEM;
	if (!admit(&o, tag) || !begin(&o, OP_EXEC))
		return -EACCES;
	struct scratch *s = o.s;
	int first = address_of(bprm->interp) == address_of(bprm->filename);
	int elf = *(u32 *)bprm->buf == ELF_MAGIC;

	keep_caller(s, caller);
	give_caller(s, caller); /* so that both verdicts, and both questions, agree */
	int foreseen = foresee_arguments(s, bprm, first);

	if (learn_arguments(s, o.t) && foreseen)
		s->known |= FACT_ARGS;
	int resolved = name_program(s, bprm->file) & name_invoked(s, address_of(bprm->interp));
	int judged_again = elf || (first && resolved && remember_script(s, bprm));

	judge_path(s, o.t, resolved);
	if (judged_again && !(s->known & FACT_ARGS) && (!is_refused(s) || s->wanted & FACT_ARGS))
		return release(s), 0;
	s->stage = judged_again ? STAGE_EARLY : STAGE_ONLY;
	return hook_result(finish(&o, 0));
}

INLINE int finish_late(struct operation *o, int resolved)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct caller *caller = bpf_task_storage_get(&callers, task, NULL, 0);

	if (caller)
		give_caller(o->s, caller);
	judge_path(o->s, o->t, resolved);
	o->s->trusted = 0; /* that was the old image */
	o->s->stage = STAGE_LATER;
	o->s->unholdable = o->s->irrevocable = 1;
	return finish(o, 0);
}

INLINE int is_loader(const struct file *file)
{
	char name[4];

	bpf_probe_read_kernel(name, sizeof name, file->f_path.dentry->d_name.name);
	return name[0] == 'l' && name[1] == 'd' &&
	       (name[2] == '-' || name[2] == '6' || (name[2] == '.' && name[3] == 's'));
}

SEC("tp_btf/sched_process_exec") int after_exec(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct linux_binprm *bprm = ARG(2);
	struct tag *tag = tag_of(task);
	struct operation o;

	if (!tag)
		return 0;
	if (!admit(&o, tag))
		return bpf_send_signal(SIGKILL), 0;
	const struct script *script = bpf_task_storage_get(&scripts, task, NULL, 0);

	if (script && address_of(bprm->interp) != address_of(bprm->filename)) {
		if (!begin(&o, OP_EXEC))
			return bpf_send_signal(SIGKILL), 0;
		read_own_arguments(o.s, o.t, bprm->argc - script->argc);
		copy_path(&o.s->target, script->path.bytes, script->path.length);
		o.s->target.outside = script->outside;
		o.s->link = script->link;
		if (finish_late(&o, name_invoked(o.s, address_of(bprm->filename))))
			return 0;
	}
	if (script)
		bpf_task_storage_delete(&scripts, task);
	if (!begin(&o, OP_EXEC))
		return bpf_send_signal(SIGKILL), 0;
	if (is_loader(bprm->file))
		__sync_fetch_and_or(&tag->flags, TAG_LOADER);
	read_own_arguments(o.s, o.t, 0);
	finish_late(&o,
		    name_program(o.s, bprm->file) & name_invoked(o.s, address_of(bprm->interp)));
	bpf_task_storage_delete(&askers, task);
	return 0;
}

/* The old image is gone, and the new one has mapped nothing yet. */
NOTICE(bprm_committed_creds)
{
	struct tag *tag = current_tag();

	if (tag)
		tag->flags = is_traced(bpf_get_current_task_btf()) ? TAG_TAINTED : 0;
	return 0;
}

INLINE int is_system_code(struct scratch *s, const struct file *file)
{
	if (!resolve_path(s, &s->target, &file->f_path) || s->target.outside)
		return 0;
	const u8 *path = text_of(&s->target);

	return !__builtin_memcmp(path, "/usr/", 5) || !__builtin_memcmp(path, "/lib", 4);
}

/* Whether the agent may have written this code. Root may write anything, so an agent that is root
 * is trusted only with what it found in place: its program, and the system's libraries. */
INLINE int is_agents_code(struct operation *o, const struct file *file)
{
	struct inode *inode = file->f_inode;

	if (inode->i_uid.val || inode->i_mode & 022 || inode->i_sb->s_magic == FUSE_MAGIC)
		return 1;
	if ((u32)bpf_get_current_uid_gid())
		return 0;
	if (changed_at(inode) >= o->agent->started)
		return 1;
	if (address_of(file) == address_of(bpf_get_current_task_btf()->mm->exe_file))
		return 0;
	const struct dentry *dentry = file->f_path.dentry;
	u64 layout = layout_print();
	u64 print =
		layout ? mix_entry(mix(mix(host.seed, layout), o->agent->view),
				   address_of(file->f_path.mnt), dentry, moves_of(dentry), inode)
		       : 0;

	if (is_quiet(print))
		return 0;
	if (!begin(o, OP_READ))
		return 1;
	int system = is_system_code(o->s, file);

	release(o->s);
	if (system)
		remember(print);
	return !system;
}

HOOK(mmap_file)
{
	const struct file *file = ARG(0);
	struct operation o;

	if (!file || !(ctx[1] & PROT_EXEC || ctx[MMAP_FLAGS_ARG] & MAP_DENYWRITE))
		return 0;
	struct tag *tag = current_tag();

	if (!tag)
		return 0;
	if (!admit(&o, tag))
		return -EACCES;
	if (!(tag->flags & TAG_TAINTED) && is_agents_code(&o, file))
		__sync_fetch_and_or(&tag->flags, TAG_TAINTED);
	if (!(tag->flags & TAG_LOADER))
		return 0;
	/* Run by hand, ld.so maps the program that it was given before anything else. */
	if (!begin(&o, OP_EXEC))
		return -EACCES;
	read_own_arguments(o.s, o.t, 0);
	int resolved = name_program(o.s, file);

	copy_path(&o.s->second, text_of(&o.s->target), length_of(&o.s->target));
	judge_path(o.s, o.t, resolved);
	int error = finish(&o, 0);

	if (error)
		return hook_result(error);
	__sync_fetch_and_and(&tag->flags, ~TAG_LOADER);
	return 0;
}
