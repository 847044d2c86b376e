/* Times batches of one operation.
 *
 * Usage: probe PREFIX. File number N is PREFIX followed by N in six digits, or for "scatter" by
 * four digits and "/f", or for "import" by four digits and PACKAGE.
 * Each request on stdin is a line, "OPERATION FIRST_FILE COUNT CLOCK", and its reply is a line,
 * "ERRNO NANOSECONDS READING". READING is CLOCK's value at the batch's end: given the daemon's CPU
 * clock, it lets the caller add the work that the daemon had left to do.
 *
 * One process serves many batches, so that starting it and enrolling it are in no figure.
 */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PACKAGE "/__pycache__/__init__.cpython-311.pyc"

/* Returns 0, or an errno. */
typedef int operation(const char *path);

static const char *self;

static int open_file(const char *path, int flags)
{
	int fd = open(path, flags, 0644);

	return fd < 0 || close(fd) ? errno : 0;
}

static int create_file(const char *path)
{
	return open_file(path, O_WRONLY | O_CREAT);
}

static int read_file(const char *path)
{
	return open_file(path, O_RDONLY);
}

/* A datagram socket connects without a peer, and sends nothing. */
static int connect_socket(const char *unused)
{
	const struct sockaddr_in peer = {
		.sin_family = AF_INET,
		.sin_port = htons(9),
		.sin_addr.s_addr = htonl(INADDR_LOOPBACK),
	};
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	int error = connect(fd, (const struct sockaddr *)&peer, sizeof(peer)) ? errno : 0;

	close(fd);
	return error;
}

static int spawn_self(const char *unused)
{
	int status;
	pid_t child = fork();

	if (!child) {
		execl(self, self, NULL);
		_exit(errno);
	}
	if (child < 0 || waitpid(child, &status, 0) < 0)
		return errno;
	return WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
}

static const struct kind {
	const char *name;
	operation *run;
	int stride; /* 1 moves on to the next file each time */
	const char *format;
} kinds[] = {
	{"create", create_file, 1},
	{"open", read_file, 1},
	{"reopen", read_file, 0},
	{"scatter", read_file, 1, "%s%04d/f"},
	{"connect", connect_socket, 0},
	{"spawn", spawn_self, 0},
	{"import", read_file, 1, "%s%04d" PACKAGE},
};

static long long nanoseconds(clockid_t clock)
{
	struct timespec now = {};

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void batch(const struct kind *kind, const char *prefix, int first, int count,
		  clockid_t clock)
{
	size_t size = strlen(prefix) + sizeof("000000") + (kind->format ? strlen(kind->format) : 0);
	char *paths = calloc(count, size);
	int error = paths ? 0 : ENOMEM;

	for (int i = 0; !error && i <= (count - 1) * kind->stride; i++)
		snprintf(paths + i * size, size, kind->format ?: "%s%06d", prefix, first + i);

	long long start = nanoseconds(CLOCK_MONOTONIC);

	for (int i = 0; !error && i < count; i++)
		error = kind->run(paths + i * kind->stride * size);

	long long elapsed = nanoseconds(CLOCK_MONOTONIC) - start;

	dprintf(STDOUT_FILENO, "%d %lld %lld\n", error, elapsed, nanoseconds(clock));
	free(paths);
}

int main(int argc, char **argv)
{
	const struct kind *end = kinds + sizeof(kinds) / sizeof(*kinds);
	int first, count, clock;
	char name[16];

	if (argc < 2) /* The child of spawn_self(). */
		return 0;
	self = argv[0];
	while (scanf("%15s %d %d %d", name, &first, &count, &clock) == 4) {
		const struct kind *kind = kinds;

		while (kind < end && strcmp(kind->name, name))
			kind++;
		if (kind == end) {
			fprintf(stderr, "probe: no operation is called %s\n", name);
			return 2;
		}
		batch(kind, argv[1], first, count, clock);
	}
	return 0;
}
