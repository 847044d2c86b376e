/* The server names in a TLS ClientHello, which may be spread over many records (RFC 8446, 6066). */
#pragma once
#include "parser.h"

enum tls_phase {
	TLS_MESSAGE_TYPE,
	TLS_MESSAGE_LENGTH,
	TLS_SESSION,
	TLS_CIPHERS,
	TLS_COMPRESSION,
	TLS_EXTENSIONS,
	TLS_EXTENSION,
	TLS_NAME_HEADER,
	TLS_LETTER,
};

enum { TLS_FIRST_TYPE = 20, TLS_HANDSHAKE = 22, TLS_HEADER_SIZE = 5, TLS_CLIENT_HELLO = 1 };

INLINE int may_start_tls(u8 byte)
{
	return byte >= TLS_FIRST_TYPE && byte <= TLS_HANDSHAKE;
}

INLINE void begin_tls(struct parser *p)
{
	p->protocol = PROTOCOL_TLS;
	p->record_left = p->record_phase = 0;
	p->left = -1;
	expect(p, 0, 1, TLS_MESSAGE_TYPE);
}

INLINE enum finding give_up(struct parser *p)
{
	p->protocol = PROTOCOL_OPAQUE;
	return FOUND_NOTHING;
}

INLINE enum finding hello_field(struct parser *p)
{
	u64 field = p->number;

	switch (p->phase) {
	case TLS_MESSAGE_TYPE:
		return field == TLS_CLIENT_HELLO ? expect(p, 0, 3, TLS_MESSAGE_LENGTH) : give_up(p);
	case TLS_MESSAGE_LENGTH:
		p->left = field;
		return expect(p, 2 + 32, 1, TLS_SESSION); /* past the version and the random */
	case TLS_SESSION:
		return expect(p, field, 2, TLS_CIPHERS);
	case TLS_CIPHERS:
		return expect(p, field, 1, TLS_COMPRESSION);
	case TLS_COMPRESSION:
		return expect(p, field, 2, TLS_EXTENSIONS);
	case TLS_EXTENSIONS:
		return expect(p, 0, 4, TLS_EXTENSION);
	case TLS_EXTENSION:
		p->count = field & 0xffff;
		if (field >> 16)
			return expect(p, p->count, 4, TLS_EXTENSION);
		return expect(p, 2, 3, TLS_NAME_HEADER);
	case TLS_NAME_HEADER:
		/* One host name fills the extension, so no server can find another in it. */
		if (!field || field >> 16 || field + 5 != p->count || p->count > p->left + 5)
			return FOUND_NONSENSE;
		p->count = field;
		begin_name(p);
		return expect(p, 0, 1, TLS_LETTER);
	}
	add_to_name(p, field);
	if (--p->count)
		return expect(p, 0, 1, TLS_LETTER);
	expect(p, 0, 4, TLS_EXTENSION);
	return end_name(p, FOUND_NAME);
}

INLINE enum finding record_header(struct parser *p, u8 byte)
{
	if (p->record_phase == 0)
		p->record_type = byte;
	if (p->record_phase == 1 && byte != 3 && p->phase == TLS_MESSAGE_TYPE)
		return give_up(p);
	p->earlier = p->earlier << 8 | byte;
	if (++p->record_phase == TLS_HEADER_SIZE) {
		p->record_phase = 0;
		p->record_left = p->earlier & 0xffff;
	}
	return FOUND_NOTHING;
}

GLOBAL int feed_tls(struct parser *p, u8 byte)
{
	if (!p)
		return FOUND_NONSENSE;
	if (!p->record_left)
		return record_header(p, byte);
	p->record_left--;
	if (p->record_type != TLS_HANDSHAKE) /* some servers overlook a warning before the hello */
		return FOUND_NOTHING;
	p->left--;
	enum finding finding = completes(p, byte) ? hello_field(p) : FOUND_NOTHING;

	if (!p->left)
		give_up(p);
	return finding;
}
