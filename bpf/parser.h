/* What the parsers of DNS, TLS and HTTP share. Each takes one byte at a time, so it makes no
 * difference how a sender splits its data. They use nothing of the kernel's, and the tests also
 * build them as ordinary C. */
#pragma once
#include "abi.h"

enum protocol {
	PROTOCOL_UNKNOWN, /* at the start of a connection, or of a tunnel */
	PROTOCOL_OPAQUE,  /* there is nothing more to read */
	PROTOCOL_HTTP,
	PROTOCOL_TLS,
	PROTOCOL_DNS_QUERIES,
	PROTOCOL_DNS_ANSWERS,
};

enum finding {
	FOUND_NOTHING,
	FOUND_NAME,    /* a question, a server name or a Host */
	FOUND_REQUEST, /* a proxy is asked for `name` and `port` */
	FOUND_ADDRESS, /* an answer to the last question */
	FOUND_NONSENSE,
};

/* All zeros at the start, but for `protocol` and `to_proxy`. */
struct parser {
	u64 number;  /* the last bytes */
	u64 earlier; /* those before them */
	u64 skip;    /* bytes that the caller passes over without feeding them */
	u64 body;
	u32 left;	 /* of the message */
	u32 record_left; /* TLS: of the record; HTTP: the length of the word so far */
	u32 pass;	 /* bytes to ignore before the next field */
	u32 need;	 /* bytes that the field still lacks */
	u32 count;
	u32 port;
	u16 id;
	u8 protocol;
	u8 phase;
	u8 record_phase;
	u8 record_type;
	u8 to_proxy;
	u8 tunnelled;
	u8 flags; /* of the protocol's own */
	u8 odd;	  /* the name holds what no host name does */
	u8 length;
	u8 pad[5];
	struct address address;
	struct host_name name;
};

INLINE u8 lower(u8 byte)
{
	return byte >= 'A' && byte <= 'Z' ? byte | 0x20 : byte;
}

INLINE int is_digit(u8 byte)
{
	return byte >= '0' && byte <= '9';
}

INLINE void begin_name(struct parser *p)
{
	p->length = p->odd = 0;
}

INLINE void add_to_name(struct parser *p, u8 byte)
{
	byte = lower(byte);
	if (!(is_digit(byte) || (byte >= 'a' && byte <= 'z') || byte == '-' || byte == '_' ||
	      byte == '.') ||
	    p->length == MAX_HOST - 2)
		p->odd = 1;
	else
		p->name.bytes[p->length++] = byte;
}

INLINE enum finding end_name(struct parser *p, enum finding finding)
{
	u8 last = p->length - 1;

	if (p->length && p->name.bytes[last] == '.')
		p->length = last;
	p->name.bytes[p->length] = 0;
	return p->odd ? FOUND_NONSENSE : finding;
}

/* Says that after `pass` bytes comes a big-endian field of `size`, which `phase` is to handle. */
INLINE enum finding expect(struct parser *p, u32 pass, u32 size, u8 phase)
{
	p->pass = pass;
	p->need = size;
	p->number = 0;
	p->phase = phase;
	return FOUND_NOTHING;
}

/* Returns whether the byte completes the expected field, which is then in p->number. */
INLINE int completes(struct parser *p, u8 byte)
{
	if (p->pass) {
		p->pass--;
		return 0;
	}
	p->number = p->number << 8 | byte;
	return --p->need == 0;
}
