/* For each path on stdin, has an io_uring worker open it. Prints the errno, or 0. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/io_uring.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
	struct io_uring_params p = {};
	int ring = syscall(SYS_io_uring_setup, 1, &p);
	char *queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
	struct io_uring_sqe *slot =
		mmap(0, 64, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
	struct io_uring_cqe *results = (void *)(queues + p.cq_off.cqes);
	unsigned one_worker[] = {1, 1};
	char path[4096];

	syscall(SYS_io_uring_register, ring, IORING_REGISTER_IOWQ_MAX_WORKERS, one_worker, 2);
	for (unsigned done = 0; scanf("%4095s", path) == 1; done++) {
		*slot = (struct io_uring_sqe){.opcode = IORING_OP_OPENAT,
					      .flags = IOSQE_ASYNC,
					      .fd = AT_FDCWD,
					      .addr = (long)path};
		__atomic_store_n((unsigned *)(queues + p.sq_off.tail), done + 1, __ATOMIC_RELEASE);
		syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0, 0);
		int result = results[done % p.cq_entries].res;

		__atomic_store_n((unsigned *)(queues + p.cq_off.head), done + 1, __ATOMIC_RELEASE);
		printf("%d\n", result < 0 ? -result : 0);
		fflush(stdout);
	}
	return 0;
}
