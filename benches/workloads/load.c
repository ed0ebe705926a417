/*
 * An open-loop client of memcached: requests are due at fixed times, and a request's latency counts
 * from when it was due, however late it was sent. The rate follows one day's curve from LOW to HIGH.
 *
 *     load PORT SECONDS LOW HIGH FILE
 *
 * Every quarter of a second it appends the p95 and the rate to FILE. At the end it prints each
 * second's p95, p99 and count, in microseconds, and then those of the whole run.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <math.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static const char SET[] = "set k 0 0 8\r\n12345678\r\n", GET[] = "get k\r\n";
static const char ANSWER[] = "VALUE k 0 8\r\n12345678\r\nEND\r\n";

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void check(int holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(1);
	}
}

static int ascending(const void *a, const void *b)
{
	return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static double quantile(const float *values, long count, double q)
{
	/* A bounded sample keeps the sort from delaying requests. */
	enum { MOST = 500 };
	float sample[MOST];
	long taken = count < MOST ? count : MOST;
	for (long i = 0; i < taken; i++)
		sample[i] = values[i * count / taken];
	qsort(sample, taken, sizeof(float), ascending);
	return sample[(long)(q * (taken - 1))];
}

static void print(float *values, long count)
{
	qsort(values, count, sizeof(float), ascending);
	printf("%.0f %.0f %ld\n", values[count * 95 / 100], values[count * 99 / 100], count);
}

int main(int argc, char **argv)
{
	check(argc == 6, "usage: load PORT SECONDS LOW HIGH FILE");
	double seconds = atof(argv[2]), low = atof(argv[3]), high = atof(argv[4]);
	long total = 0, most = seconds * high + 1;
	double *due = malloc(most * sizeof(double));
	float *latency = calloc(most, sizeof(float));
	for (double at = 0; at < seconds && total < most; total++) {
		due[total] = at;
		at += 1 / (low + (high - low) * (1 - cos(2 * M_PI * at / seconds)) / 2);
	}

	struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
	int server = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	char buffer[1 << 16];
	check(!connect(server, (void *)&address, sizeof(address)), "connect");
	setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	check(write(server, SET, strlen(SET)) > 0 && read(server, buffer, sizeof(buffer)) > 0, "set");
	FILE *file = fopen(argv[5], "a");
	check(file != NULL, argv[5]);
	prctl(PR_SET_TIMERSLACK, 1);

	long sent = 0, answered = 0, reported = 0, bytes = 0;
	double began = now(), report_at = 0.25;
	while (answered < total) {
		double at = now() - began;
		/* Past this many, the socket's buffers could fill both ways. */
		int may_send = sent < total && sent - answered < 1000;
		if (may_send && at >= due[sent]) {
			check(write(server, GET, strlen(GET)) > 0, "write");
			sent++;
		} else {
			double nap = may_send ? due[sent] - at : 0.5;
			struct pollfd input = {server, POLLIN, 0};
			if (ppoll(&input, 1, &(struct timespec){nap, fmod(nap, 1) * 1e9}, NULL) < 1)
				continue;
		}
		long got = recv(server, buffer, sizeof(buffer), MSG_DONTWAIT);
		check(got != 0, "the server has gone");
		bytes += got > 0 ? got : 0;
		for (at = now() - began; answered < bytes / (long)strlen(ANSWER); answered++)
			latency[answered] = (at - due[answered]) * 1e6;
		if (at >= report_at && answered > reported) {
			long count = answered - reported;
			fprintf(file, "%.0fus %ld\n", quantile(latency + reported, count, 0.95), count * 4);
			fflush(file);
			reported = answered;
			report_at = at + 0.25;
		}
	}
	for (long first = 0, end = 0; first < total; first = end) {
		while (end < total && (long)due[end] == (long)due[first])
			end++;
		print(latency + first, end - first);
	}
	print(latency, total);
}
