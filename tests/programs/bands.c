/* Cuts its work into a band for each CPU, and has each thread of a default team do its own band. It
   prints how much was done. COUNT is how it counts CPUs. With EARLY it has used OpenMP before that, with
   ASKS it also reads the default width, and with MEETS its threads wait for each other. It can be a
   library too, whose caller may give it the count. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#ifndef COUNT
#define COUNT given
#endif
#define AFFINITY ({ cpu_set_t set; sched_getaffinity(0, sizeof set, &set); CPU_COUNT(&set); })
#define ONLINE sysconf(_SC_NPROCESSORS_ONLN)
#define READ(file) ({ FILE *from = file; char line[4096]; int found = 0; while (fgets(line, sizeof line, from)) found += !strncmp(line, "processor", 9); found; })
#define CPUINFO READ(fopen("/proc/cpuinfo", "r"))
#define LISTED ({ char list[64] = ""; read(open("/sys/devices/system/cpu/online", O_RDONLY), list, 63) > 0 ? atoi(strrchr(list, '-') + 1) + 1 : 0; })
#define VARIABLE atoi(getenv("CORES"))
#define COMMAND READ(popen("seq -f processor%g $(nproc)", "r"))
unsigned concurrency(void) __asm__("_ZNSt6thread20hardware_concurrencyEv");

enum { ROWS = 1200 };

void fill(int given) {
  static char row[ROWS];
  int filled = 0;
  (void)given;
#ifdef ASKS
  if (omp_get_max_threads() < 1) abort();
#endif
#ifdef EARLY
#pragma omp parallel for
  for (int at = 0; at < ROWS; at++) row[at] = 0;
#endif
  int bands = COUNT;
#ifdef MEETS
  _Atomic int arrived = 0;
#pragma omp parallel
  {
    int band = arrived++;
    while (arrived < bands) sched_yield();
    for (int at = band; at < ROWS; at += bands) row[at] = 1;
  }
#else
#pragma omp parallel
  for (int at = omp_get_thread_num(); at < ROWS; at += bands) row[at] = 1;
#endif
  for (int at = 0; at < ROWS; at++) filled += row[at];
  printf("%d\n", filled);
}

int main(int count, char **arguments) {
  fill(count > 1 ? atoi(arguments[1]) : 0);
  return 0;
}
