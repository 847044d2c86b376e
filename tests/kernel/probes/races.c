/* Repeats an operation while other threads flip it between an allowed and a denied form, and prints
 * how often each form got through.
 *
 *   races open|connect|exec
 *
 * In the working directory, the file `1` and the argument `1` are allowed, and `0` is
 * denied; so are the ports 257 and 256. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char name[] = "1";
static struct sockaddr_in peer = {AF_INET, 0x0101};

static void *flip(void *unused)
{
	for (;;) {
		*(volatile char *)name ^= 1;
		*(volatile in_port_t *)&peer.sin_port ^= 0x0100;
	}
}

static void start_flipping(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, flip, NULL);
}

/* Each returns the form that took effect, or -1. */
static int try_open(void)
{
	int fd = open(name, O_RDONLY);
	char content = '0' - 1;

	if (fd >= 0 && read(fd, &content, 1))
		close(fd);
	return content - '0';
}

static int try_connect(void)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0), form = -1;
	struct sockaddr_in reached;

	if (!connect(fd, (void *)&peer, sizeof peer) &&
	    !getpeername(fd, (void *)&reached, &(socklen_t){sizeof reached}))
		form = ntohs(reached.sin_port) - 256;
	close(fd);
	return form;
}

static int try_exec(void)
{
	int status;

	if (!fork()) {
		start_flipping();
		usleep(2000);
		execl("/proc/self/exe", "races", name, NULL);
		_exit(2);
	}
	wait(&status);
	return WIFEXITED(status) && WEXITSTATUS(status) < 2 ? WEXITSTATUS(status) : -1;
}

int main(int argc, char **argv)
{
	int execs = !strcmp(argv[1], "exec"), through[2] = {};

	if (!argv[1][1])
		return argv[1][0] - '0';
	peer.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	if (!execs)
		start_flipping();
	for (int i = 0; i < (execs ? 100 : 2000); i++) {
		int form = execs		      ? try_exec()
			   : !strcmp(argv[1], "open") ? try_open()
						      : try_connect();

		if (form >= 0)
			through[form]++;
	}
	printf("%d %d\n", through[0], through[1]);
}
