/* Many threads open a denied file and an allowed one. Prints how often each went wrong.
 *
 *   hammer DENIED ALLOWED THREADS ROUNDS */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int got_in, kept_out;

static int opens(const char *path)
{
	int fd = open(path, O_RDONLY);

	return fd >= 0 && !close(fd);
}

static void *hammer(void *arguments)
{
	char **argv = arguments;

	for (int round = atoi(argv[4]); round; round--) {
		__sync_fetch_and_add(&got_in, opens(argv[1]));
		__sync_fetch_and_add(&kept_out, !opens(argv[2]));
	}
	return NULL;
}

int main(int argc, char **argv)
{
	int count = atoi(argv[3]);
	pthread_t threads[count];

	for (int i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, hammer, argv);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	printf("%d %d\n", got_in, kept_out);
}
