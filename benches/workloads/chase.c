/*
 * Each thread follows a random cycle through KIB of its own, so its speed depends on what stays in
 * the cache. The count of rounds done goes to FILE. Usage: chase KIB ROUNDS FILE
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { HOPS_PER_ROUND = 100000 };

struct line {
	struct line *next;
	char padding[56];
};

int main(int argc, char **argv)
{
	int fd = argc == 4 ? open(argv[3], O_WRONLY | O_CREAT | O_TRUNC, 0644) : -1;
	if (fd < 0)
		return 2;
	long lines = atol(argv[1]) * 1024 / sizeof(struct line), rounds = atol(argv[2]), done = 0;
	int failed = 0;

#pragma omp parallel reduction(|: failed)
	{
		struct line *ring = calloc(lines, sizeof *ring), *at = ring;
		unsigned seed = 1;

		/* Inserting each line after a random earlier one leaves a single cycle. */
		ring->next = ring;
		for (long i = 1; i < lines; i++) {
			struct line *before = ring + rand_r(&seed) % i;
			ring[i].next = before->next;
			before->next = ring + i;
		}
#pragma omp for schedule(dynamic)
		for (long round = 0; round < rounds; round++) {
			for (int hop = 0; hop < HOPS_PER_ROUND; hop++)
				at = at->next;
			char text[24];
			int length = sprintf(text, "%20ld\n", __atomic_add_fetch(&done, 1, __ATOMIC_RELAXED));
			failed |= !at || pwrite(fd, text, length, 0) != length;
		}
	}
	return failed;
}
