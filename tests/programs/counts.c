/* An OpenMP program whose result depends on its width. It works until the file `end` exists, or for as
   many steps as its argument says. Whenever the file `count` appears, it prints how many CPUs it finds
   in the way that the file names. Its other threads work on meanwhile. */
#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_t last;

static void *print_own(void *unused) {
  cpu_set_t cpus = {0};
  syscall(SYS_sched_getaffinity, 0, sizeof cpus, &cpus);
  printf("%d\n", CPU_COUNT(&cpus));
  return unused;
}

static void count_by(const char *way) {
  cpu_set_t cpus;
  pthread_t thread;
  if (!strcmp(way, "syscall")) print_own(NULL);
  if (!strcmp(way, "openmp")) printf("%d\n", omp_get_num_procs());
  if (!strcmp(way, "affinity")) sched_getaffinity(0, sizeof cpus, &cpus), printf("%d\n", CPU_COUNT(&cpus));
  if (!strcmp(way, "other")) pthread_getaffinity_np(last, sizeof cpus, &cpus), printf("%d\n", CPU_COUNT(&cpus));
  if (!strcmp(way, "thread")) pthread_create(&thread, NULL, print_own, NULL), pthread_join(thread, NULL);
  if (!strcmp(way, "system") && system("nproc")) abort();
  if (!strcmp(way, "popen")) pclose(popen("nproc", "w"));
  if (!strcmp(way, "fork") && !fork()) execlp("nproc", "nproc", NULL);
  if (!strcmp(way, "vfork") && !vfork()) execlp("nproc", "nproc", NULL);
  wait(NULL);
  fflush(stdout);
}

int main(int count, char **words) {
  double total = 0;
  for (long step = 0; count > 1 ? step < atol(words[1]) : access("end", F_OK); step++) {
    double parts[1024] = {0};
#pragma omp parallel
    {
      double part = 0;
#pragma omp for schedule(static)
      for (int at = 1; at < 100000; at++) part += 1.0 / (at + step);
      parts[omp_get_thread_num()] = part;
      if (omp_get_thread_num() == omp_get_num_threads() - 1) last = pthread_self();
    }
    for (int at = 0; at < 1024; at++) total += parts[at] * (1 + at * 1e-9);
    char way[32];
    FILE *asked = count > 1 ? NULL : fopen("count", "r");
    if (asked && fscanf(asked, "%31s", way) == 1) {
      atomic_int is_done = 0;
      unlink("count");
#pragma omp parallel
      if (omp_get_thread_num() == 0) count_by(way), is_done = 1;
      else while (!is_done) continue;
    }
    if (asked) fclose(asked);
  }
  if (count > 1) printf("%a\n", total);
  return 0;
}
