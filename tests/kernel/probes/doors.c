/* Reaches one operation by an unusual system call, and exits with its errno.
 *
 *   doors DOOR PATH-or-PORT [ARG]
 *
 * Built without PIE, so that 32-bit calls can point at its data. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/openat2.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static char path[4096], argument[256];
static struct sockaddr_in peer = {AF_INET};
static unsigned words[3];

static long call32(long number, long a, long b, long c)
{
	int result;

	asm volatile("int $0x80"
		     : "=a"(result)
		     : "a"(number), "b"(a), "c"(b), "d"(c)
		     : "memory", "r8", "r9", "r10", "r11");
	return result;
}

static long checked(long result)
{
	return result < 0 ? -errno : result;
}

static long submit(struct io_uring_sqe request, unsigned mode)
{
	struct io_uring_params p = {.flags = mode};
	int ring = syscall(SYS_io_uring_setup, 1, &p);
	char *queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
	struct io_uring_sqe *slot =
		mmap(0, 64, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);

	*slot = request;
	__atomic_store_n((unsigned *)(queues + p.sq_off.tail), 1, __ATOMIC_RELEASE);
	syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS | IORING_ENTER_SQ_WAKEUP, 0,
		0);
	return ((struct io_uring_cqe *)(queues + p.cq_off.cqes))->res;
}

static long by_handle(void)
{
	struct file_handle *handle = calloc(1, sizeof *handle + MAX_HANDLE_SZ);
	int mount;

	handle->handle_bytes = MAX_HANDLE_SZ;
	name_to_handle_at(AT_FDCWD, path, handle, &mount, 0);
	*strrchr(path, '/') = 0;
	return checked(open_by_handle_at(open(path, O_RDONLY), handle, O_RDONLY));
}

static long enter(const char *door)
{
	char *argv[] = {path, argument, NULL};
	int udp = socket(AF_INET, SOCK_DGRAM, 0);
	unsigned mode = strstr(door, "-polled") ? IORING_SETUP_SQPOLL : 0;
	struct io_uring_sqe request = {.flags = strstr(door, "-worker") ? IOSQE_ASYNC : 0};

	if (strstr(door, "uring-open")) {
		request.opcode = IORING_OP_OPENAT;
		request.fd = AT_FDCWD;
		request.addr = (long)path;
		return submit(request, mode);
	}
	if (strstr(door, "uring-connect")) {
		request.opcode = IORING_OP_CONNECT;
		request.fd = udp;
		request.addr = (long)&peer;
		request.off = sizeof peer;
		return submit(request, mode);
	}
	if (!strcmp(door, "openat2"))
		return checked(syscall(SYS_openat2, AT_FDCWD, path, &(struct open_how){}, 24));
	if (!strcmp(door, "open-by-handle"))
		return by_handle();
	if (!strcmp(door, "open32"))
		return call32(5, (long)path, O_RDONLY, 0);
	if (!strcmp(door, "socketcall32")) {
		memcpy(words, (unsigned[]){udp, (long)&peer, sizeof peer}, sizeof words);
		return call32(102, 3, (long)words, 0);
	}
	if (!strcmp(door, "execve32")) {
		memcpy(words, (unsigned[]){(long)path, (long)argument, 0}, sizeof words);
		return call32(11, (long)path, (long)words, 0);
	}
	if (!strcmp(door, "execveat"))
		return checked(
			syscall(SYS_execveat, open(path, O_PATH), "", argv, 0, AT_EMPTY_PATH));
	return -ENOSYS;
}

int main(int argc, char **argv)
{
	strcpy(path, argv[2]);
	strcpy(argument, argc > 3 ? argv[3] : "");
	peer.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	peer.sin_port = htons(atoi(argv[2]));
	long result = enter(argv[1]);

	return result < 0 ? -result : 0;
}
