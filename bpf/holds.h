/* Holds an operation until the daemon has an answer. A hook can't sleep, so it has the system call
 * start again, and each time the operation is named and judged afresh. An answer is keyed by a
 * fingerprint of all that was asked, and so serves nothing else. */
#pragma once
#include "reports.h"

enum {
	MAX_UNHEARD = 32, /* of one tree's pleas in the ring, so that it can't crowd out others';
			     pleas to park are small, and have more room */
	MAX_PLEAS = 200,  /* a daemon that has parked nothing by then is taken to be hung */
	FIRST_PLEA = 2000000, /* nanoseconds */
	PLEA_INTERVAL = 100000000,
	MAX_GRANTS = 4,
	LOGGED = 1, /* a fingerprint's lowest bit, in a grant that the daemon has recorded */
};

enum turn { GO, WAIT, STOP };

/* One call can meet several questions, and one question in several hooks, so a thread keeps the
 * last few that were granted. Each serves again only in a later hook, or once after a restart. */
struct asker {
	struct wait wait;
	u64 grants[MAX_GRANTS];
	u32 granted;
	u32 replays; /* a bit for each grant */
};

MAP(askers, TASK_STORAGE, 0, NO_PREALLOC, int, struct asker);
MAP(replies, LRU_HASH, 1 << 13, 0, u64, struct reply); /* by ticket */
MAP(permits, LRU_HASH, 1 << 13, 0, u64, struct reply); /* by question */
RING(pleas, 4 << 20);

GLOBAL int notify(u32 kind, u32 pid)
{
	struct plea plea = {.kind = kind, .pid = pid};

	return bpf_ringbuf_output(&pleas, &plea, sizeof plea, 0);
}

static enum step mix_text(u32 index, struct judging *j)
{
	struct scratch *s = j->s;
	u64 word = word_within(&s->text[below(index, sizeof s->text / 8) * 8], index * 8,
			       text_length(&s->event));

	s->print = mix(mix(s->print, (u32)word), word >> 32);
	return AGAIN;
}

static enum step mix_rule(u32 index, struct judging *j)
{
	j->s->print = mix(j->s->print, j->s->outcome.asks.rules[below(index, MAX_LISTED)]);
	return AGAIN;
}

/* Of the operation that s->event describes. */
GLOBAL int fingerprint_question(struct scratch *s)
{
	if (!s)
		return 0;
	const struct event *e = &s->event;
	struct judging judging = {s};

	s->print = mix(mix(host.seed, (u64)s->era << 32 | e->instance), s->marks);
	s->print = mix(mix(s->print, e->uid), e->args_length << 8 | e->op);
	s->print = mix(s->print, e->target_length << 16 | e->program_length);
	s->print = mix(s->print, text_length(e) << 1 | !(e->flags & EVENT_TRUNCATED));
	bpf_loop(s->outcome.asks.count, mix_rule, &judging, 0);
	bpf_loop((text_length(e) + 7) / 8, mix_text, &judging, 0);
	s->plea.question = s->print & ~LOGGED;
	return 0;
}

/* Returns whether it reached the daemon's ring. */
GLOBAL int plead(struct scratch *s, u64 ticket, u32 kind)
{
	struct agent *root = s ? agent_at(s->root) : NULL;

	if (!s || !root ||
	    root->pleaded - root->heard >= (kind == PLEA_PARK ? 64 : 1) * MAX_UNHEARD)
		return 0;
	u64 size = sizeof s->event + below(text_length(&s->event), sizeof s->text);

	s->plea.ticket = ticket;
	s->plea.kind = kind;
	s->plea.marks = s->marks;
	s->plea.root = s->root;
	s->plea.pid = s->event.pid;
	s->plea.asks = s->outcome.asks;
	__sync_fetch_and_add(&root->pleaded, 1);
	if (!bpf_ringbuf_output(&pleas, &s->plea, sizeof s->plea + (kind == PLEA_PARK ? 0 : size),
				0))
		return 1;
	__sync_fetch_and_add(&root->pleaded, -1);
	return 0;
}

INLINE enum turn refuse(struct scratch *s, enum event_flag why)
{
	s->outcome.enforced = (struct verdict){s->outcome.asks.rules[0], ACTION_DENY, why};
	return STOP;
}

/* Whether a yes that the daemon left in the kernel serves. */
INLINE int is_permitted(struct scratch *s)
{
	u64 question = s->plea.question;
	const struct reply *permit = bpf_map_lookup_elem(&permits, &question);

	if (!permit || permit->until < s->event.time)
		return 0;
	return !permit->once || !bpf_map_delete_elem(&permits, &question);
}

/* Asks if it has yet to, and sees whether the reply has come. The daemon records what it says. */
GLOBAL int poll_daemon(struct scratch *s, struct wait *wait)
{
	struct counters *count = slot_of(&counters, 0);

	if (!s || !wait || !count)
		return STOP;
	u64 ticket = wait->ticket;
	int same = wait->question == s->plea.question && wait->answerer == count->answerer;

	if (!count->answerer || (same && wait->pleas > MAX_PLEAS))
		return refuse(s, EVENT_UNANSWERED);
	const struct reply *reply = same && ticket ? bpf_map_lookup_elem(&replies, &ticket) : NULL;

	if (reply && reply->until >= s->event.time) {
		s->outcome.recorded = 0;
		if (reply->allowed)
			return GO;
		s->unrecorded = 1;
		return refuse(s, 0);
	}
	if (!same || reply)
		*wait = (struct wait){s->plea.question, 0, s->event.time + FIRST_PLEA,
				      count->answerer};
	if (!wait->ticket) {
		ticket = __sync_fetch_and_add(&count->tickets, 1) + 1;
		wait->ticket = plead(s, ticket, PLEA_ASK) ? ticket : 0;
	}
	return WAIT;
}

static enum step try_signal(u32 round, u32 *signal)
{
	/* Under a spinlock the kernel defers a signal, and is busy until it has sent it. */
	return again_if(bpf_send_signal_thread(*signal) == -EBUSY);
}

/* The kernel restarts a call only on its way to a signal. This pair sends it that way, and cancels
 * out before the thread can stop. Returns whether it worked. */
GLOBAL int interrupt(void)
{
	u32 signal = SIGSTOP;

	if (!is_interrupted()) {
		bpf_loop(MAX_ROUNDS, try_signal, &signal, 0);
		signal = SIGCONT;
		bpf_loop(MAX_ROUNDS, try_signal, &signal, 0);
	}
	return is_interrupted();
}

/* A thread that goes on waiting asks to be parked, so that it uses no CPU. */
INLINE void plead_for_rest(struct scratch *s, struct wait *wait)
{
	struct tag *tag = current_tag();

	if (!tag || s->event.time < wait->next_plea)
		return;
	__sync_fetch_and_or(&tag->flags, TAG_PARKED);
	if (is_interrupted())
		return;
	wait->next_plea = s->event.time + PLEA_INTERVAL;
	wait->pleas++;
	if (wait->ticket)
		plead(s, wait->ticket, PLEA_PARK);
}

/* A grant that can't serve is spent, and goes: or the restart that follows would revive it. */
INLINE int take_grant(struct scratch *s, struct asker *asker)
{
	for (int i = 0; i < MAX_GRANTS; i++) {
		if ((asker->grants[i] & ~LOGGED) != s->plea.question)
			continue;
		if (s->stage != STAGE_LATER && !(asker->replays >> i & 1))
			return asker->grants[i] = 0;
		asker->replays &= ~(1 << i);
		s->outcome.recorded &= !(asker->grants[i] & LOGGED);
		return 1;
	}
	return 0;
}

INLINE void add_grant(struct scratch *s, struct asker *asker, u64 logged)
{
	if (s->op <= OP_WRITE)
		asker->grants[below(asker->granted++, MAX_GRANTS)] = s->plea.question | logged;
}

/* Settles the outcome's questions for the current thread, which s->event describes. */
GLOBAL int consult(struct scratch *s)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct asker *asker = bpf_task_storage_get(&askers, task, NULL, STORAGE_CREATE);

	if (!s)
		return STOP;
	if (!asker)
		return refuse(s, EVENT_UNRESOLVED);
	fingerprint_question(s);
	s->plea.thread = thread_id(task);
	s->plea.cookie = 0;
	if (take_grant(s, asker))
		return GO;
	if (is_permitted(s))
		return add_grant(s, asker, 0), GO;
	if (s->unholdable || !is_restartable())
		return plead(s, 0, PLEA_UNHELD), refuse(s, EVENT_UNHELD);
	int turn = poll_daemon(s, &asker->wait);

	if (turn == WAIT) {
		plead_for_rest(s, &asker->wait);
		asker->replays = -1;
		if (interrupt())
			return WAIT;
		turn = refuse(s, EVENT_UNHELD);
	}
	asker->wait.question = asker->replays = 0;
	if (turn == GO)
		add_grant(s, asker, LOGGED);
	return turn;
}

/* The same for a packet. It waits by being dropped, since TCP sends it again. */
INLINE enum turn consult_for_packet(struct scratch *s, struct wait *wait)
{
	fingerprint_question(s);
	s->plea.thread = 0;
	s->plea.cookie = s->segment.cookie;
	return is_permitted(s) ? GO : poll_daemon(s, wait);
}
