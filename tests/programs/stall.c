/* A library that holds a thread up on its way into each call that counts CPUs or passes them on, as a
   crowded machine can. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STALLED(name) (usleep(300000), (__typeof__(&name))dlsym(RTLD_NEXT, #name))

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cpus) { return STALLED(sched_getaffinity)(pid, size, cpus); }

int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *cpus) {
  return STALLED(pthread_getaffinity_np)(thread, size, cpus);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
  return STALLED(pthread_create)(thread, attributes, start, argument);
}

int system(const char *command) { return STALLED(system)(command); }

FILE *popen(const char *command, const char *mode) { return STALLED(popen)(command, mode); }
