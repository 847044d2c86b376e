/* Times batches of one operation, for the benchmark and the stress tests.
 *
 * Usage: probe ENROLMENT_SOCKET. Each request on stdin is a line, "LABEL OPERATION FIRST COUNT
 * CLOCK PATTERN". The operation's subjects are PATTERN with its %d, if it has one, counting from
 * FIRST. The reply is a line, "FAILURES ERRNO NANOSECONDS READING". READING is CLOCK's value at the
 * batch's end: given the daemon's CPU clock, it lets the caller add the work that the daemon had
 * left to do. The process is called LABEL meanwhile, so that a profile can tell batches apart.
 *
 * One process serves many batches, so that starting it and enrolling it are in no figure.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/landlock.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Returns 0, or an errno. */
typedef int operation(char *subject);

static const char *self, *enrolment_socket;
static struct sockaddr_in sink = {AF_INET}, closed_port = {AF_INET};
static int sender;

static int open_file(const char *path, int flags)
{
	int fd = open(path, flags, 0644);

	return fd < 0 || close(fd) ? errno : 0;
}

static int read_file(char *path)
{
	return open_file(path, O_RDONLY);
}

static int create_file(char *path)
{
	return open_file(path, O_WRONLY | O_CREAT);
}

static int create_with_parents(char *path)
{

	if (!create_file(path))
		return 0;
	for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = 0;
		mkdir(path, 0755);
	}
	return create_file(path);
}

static int rename_file(char *path)
{
	char new[4096];

	strcpy(stpcpy(new, path), "~");
	return rename(path, new) ? errno : 0;
}

static int connect_socket(int type, const struct sockaddr_in *peer)
{
	int fd = socket(AF_INET, type, 0);
	int error = connect(fd, (const struct sockaddr *)peer, sizeof *peer) ? errno : 0;

	close(fd);
	return error == ECONNREFUSED ? 0 : error;
}

/* A datagram socket connects without a peer, and sends nothing. */
static int connect_datagrams(char *unused)
{
	return connect_socket(SOCK_DGRAM, &sink);
}

static int connect_stream(char *unused)
{
	return connect_socket(SOCK_STREAM, &closed_port);
}

static int send_datagram(char *unused)
{
	return sendto(sender, "x", 1, 0, (struct sockaddr *)&sink, sizeof sink) < 0 ? errno : 0;
}

static int in_child(operation *run, char *subject)
{
	int status;
	pid_t child = fork();

	if (!child)
		_exit(run(subject));
	if (child < 0 || waitpid(child, &status, 0) < 0)
		return errno;
	return WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
}

static int execute_self(char *unused)
{
	execl(self, self, NULL);
	return errno;
}

static int spawn_self(char *unused)
{
	return in_child(execute_self, NULL);
}

static int succeed(char *unused)
{
	return 0;
}

static int fork_self(char *unused)
{
	return in_child(succeed, NULL);
}

static int run_script(char *script)
{
	return system(script) ? EIO : 0;
}

/* Becomes an agent, or a sub-agent. */
static int enrol(char *request)
{
	struct sockaddr_un address = {AF_UNIX};
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);
	char reply[4096] = "";

	strncpy(address.sun_path, enrolment_socket, sizeof address.sun_path - 1);
	int failed = connect(fd, (struct sockaddr *)&address, sizeof address) ||
		     dprintf(fd, "%s\n", request) < 0 || read(fd, reply, sizeof reply - 1) < 0;
	int error = failed ? errno : strstr(reply, "\"instance\"") ? 0 : EPERM;

	close(fd);
	return error;
}

static int start_short_agent(char *request)
{
	return in_child(enrol, request);
}

/* It lives for as long as this process does. */
static int start_lasting_agent(char *request)
{
	int ends[2];
	unsigned char error = EINTR;

	if (pipe(ends))
		return errno;
	if (!fork()) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		error = enrol(request);
		if (write(ends[1], &error, 1) == 1 && !error)
			pause();
		_exit(0);
	}
	close(ends[1]);
	return read(ends[0], &error, 1) < 0 || close(ends[0]) ? errno : error;
}

/* Has Landlock allow files only in these directories, which ':' separates. */
static int confine(char *directories)
{
	struct landlock_ruleset_attr handled = {(LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1};
	int rules = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);

	for (char *directory; (directory = strsep(&directories, ":"));) {
		struct landlock_path_beneath_attr rule = {handled.handled_access_fs,
							  open(directory, O_PATH | O_CLOEXEC)};

		if (syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0))
			return errno;
	}
	return syscall(SYS_landlock_restrict_self, rules, 0) ? errno : 0;
}

static const struct kind {
	const char *name;
	operation *run;
} kinds[] = {
	{"open", read_file},
	{"create", create_file},
	{"prepare", create_with_parents},
	{"rename", rename_file},
	{"connect", connect_datagrams},
	{"tcp", connect_stream},
	{"send", send_datagram},
	{"spawn", spawn_self},
	{"fork", fork_self},
	{"script", run_script},
	{"enrol", enrol},
	{"short-agent", start_short_agent},
	{"lasting-agent", start_lasting_agent},
	{"landlock", confine},
	{},
};

static long long nanoseconds(clockid_t clock)
{
	struct timespec now = {};

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void batch(const char *label, operation *run, int first, int count, clockid_t clock,
		  const char *pattern)
{
	size_t size = strlen(pattern) + sizeof "1000000000",
	       stride = strchr(pattern, '%') ? size : 0;
	char *subjects = malloc(count * stride + size);
	int failures = 0, error = 0;

	for (int i = 0; i < (stride ? count : 1); i++)
		snprintf(subjects + i * size, size, pattern, first + i);
	prctl(PR_SET_NAME, label);

	long long start = nanoseconds(CLOCK_MONOTONIC);

	for (int i = 0; i < count; i++) {
		int result = run(subjects + i * stride);

		if (result) {
			failures++;
			error = result;
		}
	}

	long long elapsed = nanoseconds(CLOCK_MONOTONIC) - start;

	prctl(PR_SET_NAME, "probe");
	dprintf(STDOUT_FILENO, "%d %d %lld %lld\n", failures, error, elapsed, nanoseconds(clock));
	free(subjects);
}

/* Takes a port of loopback, and neither reads nor listens there. */
static int take_port(int type, struct sockaddr_in *address)
{
	int fd = socket(AF_INET, type | SOCK_CLOEXEC, 0);
	socklen_t size = sizeof *address;

	address->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	if (bind(fd, (struct sockaddr *)address, size) ||
	    getsockname(fd, (struct sockaddr *)address, &size))
		exit(2);
	return fd;
}

int main(int argc, char **argv)
{
	char label[16], name[16], pattern[4000];
	int first, count, clock;

	if (argc < 2) /* The child of spawn_self(). */
		return 0;
	self = argv[0];
	enrolment_socket = argv[1];
	sender = take_port(SOCK_DGRAM, &sink);
	take_port(SOCK_STREAM, &closed_port);
	while (scanf("%15s %15s %d %d %d %3999[^\n]", label, name, &first, &count, &clock,
		     pattern) == 6) {
		const struct kind *kind = kinds;

		while (kind->name && strcmp(kind->name, name))
			kind++;
		if (!kind->name) {
			fprintf(stderr, "probe: no operation is called %s\n", name);
			return 2;
		}
		batch(label, kind->run, first, count, clock, pattern);
	}
	return 0;
}
