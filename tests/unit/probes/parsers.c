/* The kernel's parsers as an ordinary program, so that sanitizers can watch them.
 *
 * Reads cases, each a protocol, a to_proxy flag, a 32-bit length and that many bytes. Prints each
 * case's findings on one line. */
#include <arpa/inet.h>
#include <stdio.h>

#define INLINE static inline
#define GLOBAL static
#include "../../../bpf/protocols.h"

static int show(struct parser *p, enum finding finding)
{
	char address[INET6_ADDRSTRLEN];

	if (finding == FOUND_NAME)
		printf("name=%s ", p->name.bytes);
	if (finding == FOUND_REQUEST)
		printf("request=%s:%u/%d ", p->name.bytes, p->port, read_literal(p));
	if (finding == FOUND_ADDRESS)
		printf("address=%s ", inet_ntop(AF_INET6, &p->address, address, sizeof address));
	if (finding == FOUND_NONSENSE)
		printf("nonsense ");
	return finding != FOUND_NONSENSE;
}

int main(void)
{
	u8 head[2];
	u32 length;

	while (fread(head, sizeof head, 1, stdin) && fread(&length, sizeof length, 1, stdin)) {
		struct parser parser = {.protocol = head[0], .to_proxy = head[1]};

		for (int reading = 1; length; length--) {
			u8 byte = getchar();

			if (parser.skip)
				parser.skip--;
			else if (reading)
				reading = show(&parser, feed(&parser, byte));
		}
		puts("");
	}
}
