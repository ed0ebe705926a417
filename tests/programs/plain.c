/* A program with no pool of threads. It starts one thread, and prints what it can see of itself.
   Given a way and a directory, it enters that as its root, and starts its own copy there that way. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void *nothing(void *argument) { return argument; }

static int start_in(const char *way, const char *root) {
  char *self = "/plain", *words[] = {self, NULL};
  int status = 1;
  pid_t child;
  if (chroot(root)) return 1;
  if (!strcmp(way, "execv")) execv(self, words);
  if (!strcmp(way, "execve")) execve(self, words, environ);
  if (!strcmp(way, "execlp")) execlp(self, self, NULL);
  if (!strcmp(way, "execle")) execle(self, self, "1", "2", "3", "4", "5", "6", "7", NULL, environ);
  if (!strcmp(way, "spawn") && !posix_spawn(&child, self, NULL, NULL, words, environ)) wait(&status);
  return status != 0;
}

int main(int count, char **arguments) {
  int error = errno, threads = 0;
  if (count == 3) return start_in(arguments[1], arguments[2]);
  char line[256];
  FILE *status = fopen("/proc/self/status", "r");
  while (status && fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &threads);
  pthread_t thread;
  cpu_set_t cpus;
  if (pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL)) return 1;
  if (sched_getaffinity(0, sizeof cpus, &cpus)) return 1;
  printf("errno %d, %d arguments, %d threads, %d CPUs, descriptor %d, user %d\n", error, count,
         threads, CPU_COUNT(&cpus), dup(0), geteuid());
  return 0;
}
