/* DNS messages, each after its length as over TCP (RFC 1035). Every address in an answer counts for
 * the question's name, which is all that following a chain of CNAMEs comes to. */
#pragma once
#include "parser.h"

enum dns_phase {
	DNS_LENGTH,
	DNS_ID_AND_FLAGS,
	DNS_COUNTS,
	DNS_LABEL,
	DNS_LETTER,
	DNS_QUESTION_END,
	DNS_OWNER,
	DNS_TYPE,
	DNS_DATA_LENGTH,
	DNS_IPV4,
	DNS_IPV6_HIGH,
	DNS_IPV6_LOW,
	DNS_REST,
};

enum { DNS_A = 1, DNS_AAAA = 28 };

INLINE void begin_dns_message(struct parser *p, u32 length)
{
	p->left = length;
	begin_name(p);
	expect(p, 0, 4, DNS_ID_AND_FLAGS);
}

/* Whether the data so far stops in the middle of a question's name. */
INLINE int is_within_question(const struct parser *p)
{
	return p->left && p->phase >= DNS_LABEL && p->phase <= DNS_QUESTION_END;
}

INLINE enum finding next_dns_record(struct parser *p, u32 pass)
{
	if (!p->count)
		return expect(p, 0, 1, DNS_REST);
	p->count--;
	return expect(p, pass, 1, DNS_OWNER);
}

INLINE void set_words(struct parser *p, int first, u64 both)
{
	p->address.words[first] = __builtin_bswap32(both >> 32);
	p->address.words[first + 1] = __builtin_bswap32(both);
}

INLINE enum finding dns_field(struct parser *p)
{
	int answer = p->protocol == PROTOCOL_DNS_ANSWERS;
	u64 field = p->number;

	switch (p->phase) {
	case DNS_ID_AND_FLAGS:
		p->id = field >> 16;
		/* Only a standard query, or the answer to one. */
		if ((field >> 11 & 0x1f) != (answer ? 0x10 : 0))
			return FOUND_NONSENSE;
		return expect(p, 0, 8, DNS_COUNTS);
	case DNS_COUNTS:
		p->count = field >> 32 & 0xffff;
		/* A query has one question, and at most a record for EDNS. */
		if (field >> 48 != 1 || (!answer && (field & 0xffffffffffff) > 1))
			return FOUND_NONSENSE;
		return expect(p, 0, 1, DNS_LABEL);
	case DNS_LABEL:
		if (!field)
			return expect(p, 0, 4, DNS_QUESTION_END);
		if (field > 63)
			return FOUND_NONSENSE;
		if (p->length)
			add_to_name(p, '.');
		p->record_left = field;
		return expect(p, 0, 1, DNS_LETTER);
	case DNS_LETTER:
		p->odd |= field == '.';
		add_to_name(p, field);
		return expect(p, 0, 1, --p->record_left ? DNS_LETTER : DNS_LABEL);
	case DNS_QUESTION_END:
		next_dns_record(p, 0);
		return end_name(p, FOUND_NAME);
	case DNS_OWNER:
		if (field && field < 0xc0)
			return expect(p, field, 1, DNS_OWNER);
		return expect(p, field != 0, 2, DNS_TYPE);
	case DNS_TYPE:
		p->body = field;
		return expect(p, 6, 2, DNS_DATA_LENGTH);
	case DNS_DATA_LENGTH:
		if (p->body == DNS_A && field == 4)
			return expect(p, 0, 4, DNS_IPV4);
		if (p->body == DNS_AAAA && field == 16)
			return expect(p, 0, 8, DNS_IPV6_HIGH);
		return next_dns_record(p, field);
	case DNS_IPV6_HIGH:
		set_words(p, 0, field);
		return expect(p, 0, 8, DNS_IPV6_LOW);
	case DNS_IPV4:
		set_words(p, 0, 0);
		field |= 0xffffull << 32;
		__attribute__((fallthrough));
	case DNS_IPV6_LOW:
		set_words(p, 2, field);
		next_dns_record(p, 0);
		return FOUND_ADDRESS;
	}
	return expect(p, 0, 1, DNS_REST);
}

GLOBAL int feed_dns(struct parser *p, u8 byte)
{
	if (!p)
		return FOUND_NONSENSE;
	if (!p->left) {
		if (p->phase != DNS_LENGTH || !p->need)
			expect(p, 0, 2, DNS_LENGTH);
		if (completes(p, byte))
			begin_dns_message(p, p->number);
		return FOUND_NOTHING;
	}
	p->left--;
	enum finding finding = completes(p, byte) ? dns_field(p) : FOUND_NOTHING;

	return !p->left && p->phase <= DNS_QUESTION_END ? FOUND_NONSENSE : finding;
}
