/* What an exec gives away: the program, its script, and what its ancestor is up to. */
#pragma once
#include "discovery_trails.h"

enum {
	MAX_HOPS = 8, /* Codex's sandbox takes five execs to reach a shell */
	MAX_OPTIONS = 16,
	MAX_VARIABLES = 4096,
};

/* Lies in the scratch's text, where it is as hidden from the verifier as other loop state. */
struct draft {
	struct trail trail;
	u64 at, end;
	u32 skip; /* the next string is of no interest */
	u32 module;
	u32 found;
};

INLINE struct draft *draft_in(struct scratch *s)
{
	return (void *)&s->text[-__builtin_offsetof(struct scratch, text) % 8];
}

struct drafting {
	struct scratch *s;
};

/* Reads the next string, or the next part of a long one, into s->spare. Returns its size. */
INLINE long next_string(struct scratch *s)
{
	struct draft *d = draft_in(s);
	long size = d->at < d->end ? bpf_probe_read_user_str(s->spare.bytes, MAX_PATH, d->at) : -1;

	if (!size) { /* an empty string, before 6.16 */
		s->spare.bytes[0] = 0;
		size = 1;
	}
	d->at += size - (size == MAX_PATH);
	return size;
}

static enum step variable_step(u32 round, struct drafting *c)
{
	struct scratch *s = c->s;
	struct draft *d = draft_in(s);
	u32 skip = d->skip;
	long size = next_string(s);

	d->skip = size == MAX_PATH;
	if (size < 0)
		return DONE;
	if (!skip && match_phrase(&d->trail.environment, (void *)s->spare.bytes,
				  start_of(SENSE_VARIABLE), 0, size) &
			     SIGN_CLAIM)
		bpf_probe_read_kernel_str(d->trail.claim, MAX_CLAIM, s->spare.bytes);
	return AGAIN;
}

INLINE int precedes_code(u8 letter)
{
	return letter == 'c' || letter == 'e' || letter == 'p';
}

/* Stops with the interpreter's script in s->spare, but never with code, which may hold secrets. */
static enum step option_step(u32 round, struct drafting *c)
{
	struct draft *d = draft_in(c->s);
	const u8 *word = c->s->spare.bytes;
	long size = next_string(c->s);

	if (size < 0 || size == MAX_PATH)
		return DONE;
	if (d->skip) {
		d->skip = 0;
		return AGAIN;
	}
	if (word[0] != '-') {
		d->found = size > 1;
		return DONE;
	}
	if (signs_of(&d->trail.clues) & SIGN_SHELL) /* any of its options may hide a -c */
		return DONE;
	if (word[1] == '-') /* --eval, --print */
		return again_if(!((word[2] == 'e' && word[3] == 'v') ||
				  (word[2] == 'p' && word[3] == 'r' && word[4] == 'i')));
	u8 last = word[below(size - 2, MAX_PATH)];

	d->module = last == 'm';
	d->skip = size == 3 && (last == 'W' || last == 'X' || last == 'r');
	return again_if(size > 2 && !precedes_code(word[1]) && !precedes_code(last));
}

/* Names and matches the script at the kernel address `path`, or else that in the arguments. */
GLOBAL int draft_script(struct scratch *s, u64 path)
{
	if (!s)
		return 0;
	const struct mm_struct *mm = bpf_get_current_task_btf()->mm;
	struct drafting drafting = {s};
	struct draft *d = draft_in(s);
	struct trail *trail = &d->trail;

	if (!path) {
		d->at = mm->arg_start;
		d->end = mm->arg_end;
		d->skip = 1;
		d->module = d->found = 0;
		bpf_loop(MAX_OPTIONS, option_step, &drafting, 0);
		if (!d->found)
			return 0;
		if (d->module)
			return bpf_probe_read_kernel_str(trail->script, MAX_HOST, s->spare.bytes),
			       0;
		path = address_of(s->spare.bytes);
	}
	name_invoked(s, path);
	u64 signs = signs_of(&trail->clues);
	u32 length = keep_path(trail->script, &s->second);

	MATCH(&trail->clues, trail->script, start_of(SENSE_PROGRAM), length);
	trail->clues.words[0] = signs; /* a script called python is no interpreter */
	return 0;
}

GLOBAL int draft_program(struct scratch *s)
{
	if (!s)
		return 0;
	const struct mm_struct *mm = bpf_get_current_task_btf()->mm;
	struct drafting drafting = {s};
	struct draft *d = draft_in(s);
	struct trail *trail = &d->trail;

	__builtin_memset(trail, 0, __builtin_offsetof(struct trail, host));
	trail->host.bytes[0] = trail->claim[0] = trail->script[0] = 0;
	u32 length = keep_program(s, trail);

	MATCH(&trail->clues, trail->program, start_of(SENSE_PROGRAM), length);
	d->at = mm->env_start;
	d->end = mm->env_end;
	d->skip = 0;
	bpf_loop(MAX_VARIABLES, variable_step, &drafting, 0);
	return 0;
}

/* busybox is a shell only by that name. */
INLINE int is_called_sh(struct scratch *s, u64 path)
{
	long size = bpf_probe_read_kernel_str(s->spare.bytes, MAX_PATH, (void *)path);
	const u8 *tail = &s->spare.bytes[below(size - 4, MAX_PATH)];

	return size >= 4 && tail[0] == '/' && tail[1] == 's' && tail[2] == 'h';
}

/* Credits an owner with the marker variables that it gave its tool, and with a tool that is a
 * shell.
 */
GLOBAL int credit(struct trail *owner, const struct trail *tool, int shell)
{
	u64 news = 0;

	if (!owner || !tool)
		return 0;
	for (int i = FIRST_CLUE / 64; i < MAX_CLUES / 64; i++) {
		u64 given = tool->environment.words[i] & ~owner->environment.words[i];

		news |= given & ~__sync_fetch_and_or(&owner->clues.words[i], given);
	}
	/* A build that it starts is one tool, however many shells that takes. */
	if (shell && owner->last_branch != tool->branch) {
		owner->last_branch = tool->branch;
		if (owner->shells < ENOUGH_SHELLS)
			news |= ++owner->shells;
		if (signs_of(&owner->clues) & SIGN_CONTACT &&
		    owner->shells_since_contact < ENOUGH_SHELLS)
			news |= ++owner->shells_since_contact;
	}
	return news ? sight(owner) : 0;
}

SEC("tp_btf/sched_process_exec") int notice_exec(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct linux_binprm *bprm = ARG(2);
	u32 pid = key_of(task);

	if (!pid)
		return 0;
	struct scratch *s = slot_of(&scratches, claim_scratch());

	if (!s)
		return count_lost_sighting(), drop_trail(pid), 0;
	struct trail *new = &draft_in(s)->trail;
	u64 invoked = address_of(bprm->filename);
	u64 shebang = address_of(bprm->interp) != invoked;
	const struct trail *old = slot_of(&trails, pid);
	u64 before = old ? signs_of(&old->clues) : 0;
	/* `#!/usr/bin/env bash` takes two execs, and is a script like any other. */
	u64 interpreters = SIGN_INTERPRETER | (before & SIGN_SHEBANG ? SIGN_SHELL : 0);

	draft_program(s);
	if (shebang || signs_of(&new->clues) & interpreters)
		draft_script(s, shebang ? invoked : 0);
	struct trail *owner = old && old->owner ? slot_of(&trails, old->owner) : NULL;

	if (old && owner && signs_of(&owner->clues) & SIGN_DESCRIBED &&
	    owner->start <= start_time(task)) {
		int shell = !new->script[0] &&
			    (signs_of(&new->clues) & SIGN_SHELL || is_called_sh(s, invoked));

		new->branch = old->branch;
		new->hops = old->hops + 1;
		new->owner = shell || new->hops > MAX_HOPS ? 0 : old->owner;
		credit(owner, new, shell);
	}
	if (shebang)
		new->clues.words[0] |= SIGN_SHEBANG;
	if (signs_of(&new->environment) & SIGN_CLAIM) {
		int first = !(before & SIGN_CLAIM) ||
			    (before & SIGN_FIRST_CLAIMANT && !(before & SIGN_INTERPRETER));

		new->clues.words[0] |= SIGN_CLAIM | (first ? SIGN_FIRST_CLAIMANT : 0);
	}
	u64 signs = signs_of(&new->clues);
	int known = has_clues(&new->clues);
	struct trail *trail = NULL;

	if (known || new->owner || new->script[0] || signs &(SIGN_INTERPRETER | SIGN_CLAIM) ||
	    has_clues(&new->environment))
		trail = store_trail(pid, new);
	release(s);
	if (!trail)
		return drop_trail(pid), 0;
	set_opener(pid, signs & SIGN_INTERPRETER);
	if (known || (signs & SIGN_FIRST_CLAIMANT && signs & SIGN_INTERPRETER)) {
		describe_process(trail);
		sight(trail);
	}
	return 0;
}
