/* Where each HTTP/1 request goes (RFC 9112). Bodies are followed, to find the request after them,
 * and one whose end a server might place elsewhere is nonsense. */
#pragma once
#include "tls.h"

enum http_phase {
	HTTP_METHOD,
	HTTP_TARGET,
	HTTP_SCHEME,
	HTTP_AUTHORITY,
	HTTP_PATH,
	HTTP_VERSION,
	/* From here on it is certain that this is HTTP. */
	HTTP_FIELD_NAME,
	HTTP_FIELD_VALUE,
	HTTP_HOST,
	HTTP_LENGTH,
	HTTP_ENCODING,
	HTTP_CHUNK_SIZE,
	HTTP_CHUNK_EXTENSION,
	HTTP_CHUNK_END,
	HTTP_TRAILER,
};

enum http_flag {
	HTTP_CONNECT = 1,
	HTTP_ABSOLUTE = 2,
	HTTP_HAS_LENGTH = 4,
	HTTP_CHUNKED = 8,
	HTTP_IN_PORT = 16,
	HTTP_BRACKETED = 32,
	HTTP_AFTER_CR = 64,
};

/* Up to eight letters as they stand in p->number. */
INLINE u64 word(const char *letters)
{
	u64 number = 0;

	for (int i = 0; i < 8 && letters[i]; i++)
		number = number << 8 | letters[i];
	return number;
}

INLINE enum finding next_word(struct parser *p, u8 phase)
{
	p->phase = phase;
	p->number = p->earlier = p->record_left = 0;
	return FOUND_NOTHING;
}

INLINE enum finding add_to_word(struct parser *p, u8 byte)
{
	if (!p->record_left++)
		p->record_type = byte;
	p->earlier = p->earlier << 8 | p->number >> 56;
	p->number = p->number << 8 | byte;
	return FOUND_NOTHING;
}

INLINE enum finding next_request(struct parser *p)
{
	p->protocol = PROTOCOL_UNKNOWN;
	p->flags = p->body = 0;
	return next_word(p, HTTP_METHOD);
}

/* Only a proxy must be spoken to in HTTP, and only until it has opened a tunnel. */
INLINE enum finding not_http(struct parser *p)
{
	return p->to_proxy && !p->tunnelled ? FOUND_NONSENSE : give_up(p);
}

INLINE void begin_authority(struct parser *p)
{
	begin_name(p);
	p->flags &= ~(HTTP_IN_PORT | HTTP_BRACKETED);
}

INLINE enum finding add_to_authority(struct parser *p, u8 byte)
{
	if (byte == '[')
		p->flags |= HTTP_BRACKETED;
	if (byte == ':' && !(p->flags & HTTP_IN_PORT)) {
		p->flags |= HTTP_IN_PORT;
		p->port = 0;
	} else if (p->flags & HTTP_IN_PORT) {
		p->port = p->port * 10 + byte - '0';
		p->odd |= !is_digit(byte) || p->port > 0xffff;
	} else {
		add_to_name(p, byte);
	}
	return FOUND_NOTHING;
}

INLINE enum finding request_line(struct parser *p, u8 byte)
{
	if (byte == '\n' && p->phase == HTTP_METHOD && !p->record_left)
		return FOUND_NOTHING;
	if (byte == '\n' && p->phase == HTTP_VERSION && p->record_left == 8 &&
	    p->number >> 8 == word("http/1.")) {
		next_word(p, HTTP_FIELD_NAME);
		if (p->flags & (HTTP_CONNECT | HTTP_ABSOLUTE))
			return end_name(p, p->to_proxy ? FOUND_REQUEST : FOUND_NAME);
		return p->to_proxy && !p->tunnelled ? FOUND_NONSENSE : FOUND_NOTHING;
	}
	int blank = byte == ' ' || byte == '\t';

	if (byte < ' ' && !blank)
		return not_http(p);
	switch (p->phase) {
	case HTTP_METHOD:
		if (!blank)
			return p->record_left < 32 ? add_to_word(p, lower(byte)) : not_http(p);
		if (p->record_left == 7 && p->number == word("connect"))
			p->flags |= HTTP_CONNECT;
		return next_word(p, HTTP_TARGET);
	case HTTP_TARGET:
		if (blank)
			return FOUND_NOTHING;
		begin_authority(p);
		p->port = 0;
		if (p->flags & HTTP_CONNECT) {
			p->phase = HTTP_AUTHORITY;
			return add_to_authority(p, byte);
		}
		p->phase = byte == '/' || byte == '*' ? HTTP_PATH : HTTP_SCHEME;
		return add_to_word(p, lower(byte));
	case HTTP_SCHEME:
		if (blank)
			return next_word(p, HTTP_VERSION);
		add_to_word(p, lower(byte));
		if ((p->number & 0xffffff) == word("://")) {
			int secure = p->number == word("https://");

			p->odd = !secure && p->number != word("http://");
			p->port = secure ? 443 : 80;
			p->flags |= HTTP_ABSOLUTE;
			p->phase = HTTP_AUTHORITY;
		}
		return FOUND_NOTHING;
	case HTTP_AUTHORITY:
		if (blank)
			return next_word(p, HTTP_VERSION);
		/* Servers differ on what ends it, so only '/' does; credentials make it odd. */
		if (byte == '/' && p->flags & HTTP_ABSOLUTE)
			return next_word(p, HTTP_PATH);
		return add_to_authority(p, byte);
	case HTTP_PATH:
		return blank ? next_word(p, HTTP_VERSION) : FOUND_NOTHING;
	}
	return blank ? FOUND_NOTHING : add_to_word(p, lower(byte));
}

INLINE enum finding end_of_head(struct parser *p)
{
	if (p->flags & HTTP_CONNECT) {
		p->tunnelled = 1;
		return p->body || p->flags & HTTP_CHUNKED ? FOUND_NONSENSE : next_request(p);
	}
	if (p->flags & HTTP_CHUNKED)
		return p->flags & HTTP_HAS_LENGTH ? FOUND_NONSENSE : next_word(p, HTTP_CHUNK_SIZE);
	p->skip = p->body;
	return next_request(p);
}

INLINE enum finding field_name(struct parser *p, u8 byte)
{
	u32 length = p->record_left;

	if (byte == '\n' && !length)
		return end_of_head(p);
	if (byte <= ' ')
		return FOUND_NONSENSE;
	if (byte != ':')
		return add_to_word(p, lower(byte));
	if (length == 4 && p->number == word("host")) {
		begin_authority(p);
		return next_word(p, HTTP_HOST);
	}
	if (length == 14 && p->earlier == word("conten") && p->number == word("t-length"))
		return p->flags & HTTP_HAS_LENGTH ? FOUND_NONSENSE : next_word(p, HTTP_LENGTH);
	if (length == 17 && p->record_type == 't' && p->earlier == word("ransfer-") &&
	    p->number == word("encoding"))
		return next_word(p, HTTP_ENCODING);
	return next_word(p, HTTP_FIELD_VALUE);
}

INLINE enum finding field_value(struct parser *p, u8 byte)
{
	u8 phase = p->phase;

	if (byte == ' ' || byte == '\t') {
		p->record_type = ' ';
		return FOUND_NOTHING;
	}
	if (byte != '\n') {
		if (phase == HTTP_FIELD_VALUE)
			return FOUND_NOTHING;
		if (p->record_left && p->record_type == ' ') /* these hold one word */
			return FOUND_NONSENSE;
		add_to_word(p, lower(byte));
		if (phase == HTTP_HOST)
			return add_to_authority(p, byte);
		if (phase == HTTP_LENGTH)
			p->body = p->body * 10 + byte - '0';
		return phase == HTTP_LENGTH && (!is_digit(byte) || p->record_left > 18)
			       ? FOUND_NONSENSE
			       : FOUND_NOTHING;
	}
	if (phase == HTTP_ENCODING && (p->record_left != 7 || p->number != word("chunked")))
		return FOUND_NONSENSE;
	p->flags |= phase == HTTP_ENCODING ? HTTP_CHUNKED
		    : phase == HTTP_LENGTH ? HTTP_HAS_LENGTH
					   : 0;
	next_word(p, HTTP_FIELD_NAME);
	/* An IPv6 address in brackets names no host. */
	return phase == HTTP_HOST && !(p->flags & HTTP_BRACKETED) ? end_name(p, FOUND_NAME)
								  : FOUND_NOTHING;
}

INLINE enum finding chunks(struct parser *p, u8 byte)
{
	u8 letter = lower(byte);

	if (p->phase == HTTP_TRAILER) {
		if (byte != '\n')
			return add_to_word(p, byte);
		return p->record_left ? next_word(p, HTTP_TRAILER) : next_request(p);
	}
	if (p->phase == HTTP_CHUNK_END)
		return byte == '\n' ? next_word(p, HTTP_CHUNK_SIZE) : FOUND_NONSENSE;
	if (byte == '\n') {
		if (!p->record_left)
			return FOUND_NONSENSE;
		p->skip = p->number;
		return next_word(p, p->skip ? HTTP_CHUNK_END : HTTP_TRAILER);
	}
	if (byte == ';')
		p->phase = HTTP_CHUNK_EXTENSION;
	if (p->phase == HTTP_CHUNK_EXTENSION)
		return FOUND_NOTHING;
	if (!(is_digit(byte) || (letter >= 'a' && letter <= 'f')) || ++p->record_left > 15)
		return FOUND_NONSENSE;
	p->number = p->number << 4 | (is_digit(byte) ? byte - '0' : letter - 'a' + 10);
	return FOUND_NOTHING;
}

GLOBAL int feed_http(struct parser *p, u8 byte)
{
	if (!p)
		return FOUND_NONSENSE;
	int after_cr = p->flags & HTTP_AFTER_CR;

	p->flags &= ~HTTP_AFTER_CR;
	if (after_cr && byte != '\n')
		return p->phase < HTTP_FIELD_NAME ? not_http(p) : FOUND_NONSENSE;
	if (byte == '\r') {
		p->flags |= HTTP_AFTER_CR;
		return FOUND_NOTHING;
	}
	if (p->phase < HTTP_FIELD_NAME)
		return request_line(p, byte);
	if (p->phase == HTTP_FIELD_NAME)
		return field_name(p, byte);
	if (p->phase < HTTP_CHUNK_SIZE)
		return field_value(p, byte);
	return byte == '\n' && !after_cr ? FOUND_NONSENSE : chunks(p, byte);
}
