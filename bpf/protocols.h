/* Hands each byte that an agent sends, or that a resolver returns, to its protocol's parser. */
#pragma once
#include "dns.h"
#include "http.h"

INLINE enum finding feed(struct parser *p, u8 byte)
{
	if (p->protocol == PROTOCOL_UNKNOWN) {
		if (may_start_tls(byte) && (!p->to_proxy || p->tunnelled))
			begin_tls(p);
		else
			p->protocol = PROTOCOL_HTTP;
	}
	switch (p->protocol) {
	case PROTOCOL_OPAQUE:
		return FOUND_NOTHING;
	case PROTOCOL_HTTP:
		return feed_http(p, byte);
	case PROTOCOL_TLS:
		return feed_tls(p, byte);
	}
	return feed_dns(p, byte);
}

enum literal { NO_LITERAL, IPV4_LITERAL, ODD_LITERAL };

/* Whether the name is really an address, which then goes in p->address. Resolvers take much else
 * for one, such as 0x7f.1, but no top-level domain starts with a digit. */
GLOBAL int read_literal(struct parser *p)
{
	if (!p)
		return ODD_LITERAL;
	/* The state is kept in memory, where the verifier does not follow its every value. */
	volatile u32 *state = p->address.words;
	enum { PART, DIGITS, DOTS, ADDRESS };
	u8 last = 0;

	state[PART] = state[DIGITS] = state[DOTS] = state[ADDRESS] = 0;
	for (u32 i = 0; i < MAX_HOST - 1 && i < p->length; i++)
		if (!i || p->name.bytes[i - 1] == '.')
			last = p->name.bytes[i];
	if (!is_digit(last))
		return NO_LITERAL;
	for (u32 i = 0; i < sizeof "255.255.255.255" && i <= p->length; i++) {
		u8 byte = p->name.bytes[i];

		if (is_digit(byte) && (state[PART] || !state[DIGITS])) {
			state[PART] = state[PART] * 10 + byte - '0';
			state[DIGITS] += 1;
			continue;
		}
		if ((byte && byte != '.') || !state[DIGITS] || state[DIGITS] > 3 ||
		    state[PART] > 255)
			break;
		state[ADDRESS] = state[ADDRESS] << 8 | state[PART];
		state[PART] = state[DIGITS] = 0;
		state[DOTS] += 1;
		if (!byte && state[DOTS] == 4) {
			u64 address = state[ADDRESS];

			set_words(p, 0, 0);
			set_words(p, 2, 0xffffull << 32 | address);
			return IPV4_LITERAL;
		}
	}
	return ODD_LITERAL;
}
