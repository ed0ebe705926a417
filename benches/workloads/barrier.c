/* Threads that integrate a part of a curve each, and spin at a barrier of their own after every step.
 * Usage: barrier THREADS STEPS */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static atomic_long arrivals;
static long threads, steps;

static void *work(void *result)
{
	double sum = 0;

	for (long step = 1; step <= steps; step++) {
		for (int at = 0; at < 100000; at++)
			sum += 1.0 / (1.0 + at * 1e-5 * step);
		arrivals++;
		while (arrivals < step * threads)
			;
	}
	*(double *)result = sum;
	return NULL;
}

int main(int argc, char **argv)
{
	if (argc != 3)
		return 2;
	threads = atol(argv[1]);
	steps = atol(argv[2]);
	pthread_t ids[threads];
	double sums[threads];

	for (long at = 1; at < threads; at++)
		pthread_create(&ids[at], NULL, work, &sums[at]);
	work(&sums[0]);
	for (long at = 1; at < threads; at++)
		pthread_join(ids[at], NULL);
	printf("%f\n", sums[0]);
}
