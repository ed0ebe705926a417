/* Installs seccomp filters, and does what its arguments say, in order. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ON(call, action) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, action)
#define ALLOW(call) ON(call, SECCOMP_RET_ALLOW)
#define KILL(call) ON(call, SECCOMP_RET_KILL_PROCESS)
#define INSTALL(...) install((struct sock_filter[]){__VA_ARGS__}, sizeof((struct sock_filter[]){__VA_ARGS__}))

static void install(struct sock_filter *steps, size_t bytes) {
  struct sock_fprog filter = {bytes / sizeof *steps, steps};
  /* Root needs no more than the one call. */
  if (geteuid() && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) abort();
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter)) abort();
}

static void team(void) {
#ifdef _OPENMP
  long sum = 0;
#pragma omp parallel for reduction(+ : sum) num_threads(2)
  for (int at = 0; at < 100000000; at++) sum += at & 1;
  printf("%ld\n", sum);
#endif
}

/* For long enough that a watcher would look many times. */
static void multiply(void) {
  enum { SIZE = 300 };
  static double ones[SIZE * SIZE], product[SIZE * SIZE];
  static void *library;
  if (!library) library = dlopen("libopenblas.so.0", RTLD_NOW);
  void (*gemm)(const char *, const char *, int *, int *, int *, double *, double *, int *, double *,
               int *, double *, double *, int *) = dlsym(library, "dgemm_");
  int size = SIZE, (*width)(void) = dlsym(library, "openblas_get_num_threads");
  double one = 1, zero = 0;
  for (int at = 0; at < SIZE * SIZE; at++) ones[at] = 1;
  for (int again = 0; again < 100; again++)
    gemm("N", "N", &size, &size, &size, &one, ones, &size, ones, &size, &zero, product, &size);
  printf("%g %d\n", product[0], width() > 0);
}

int main(int count, char **words) {
  int status = 0;
  for (int at = 1; at < count; at++) {
    char *word = words[at];
    if (!strcmp(word, "no-open")) INSTALL(LOAD(nr), KILL(openat), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    else if (!strcmp(word, "no-watcher"))
      INSTALL(LOAD(nr), KILL(close_range), KILL(getpriority), KILL(getpgid), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    else if (!strcmp(word, "only-compute"))
      INSTALL(LOAD(nr), ALLOW(write), ALLOW(futex), ALLOW(sched_yield), ALLOW(mmap), ALLOW(munmap), ALLOW(madvise),
              ALLOW(brk), ALLOW(rt_sigprocmask), ALLOW(exit), ALLOW(exit_group), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS));
    /* As a kernel that is built for over 1,024 CPUs refuses a smaller mask. */
    else if (!strcmp(word, "many-cpus"))
      INSTALL(LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_sched_getaffinity, 0, 3), LOAD(args[1]),
              BPF_JUMP(BPF_JMP | BPF_JGE, 256, 1, 0), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EINVAL),
              BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    /* As on Linux before 5.9. */
    else if (!strcmp(word, "old-kernel"))
      INSTALL(LOAD(nr), ON(close_range, SECCOMP_RET_ERRNO | ENOSYS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    else if (!strcmp(word, "strict")) { if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT, 0, 0, 0)) abort(); }
    else if (!strcmp(word, "team")) team();
    else if (!strcmp(word, "multiply")) multiply();
    else if (!strcmp(word, "fork")) { if (!fork()) _exit(0); wait(&status); }
    else if (!strcmp(word, "leave")) syscall(SYS_exit, 0);
    else if (!strcmp(word, "exec")) execvp(words[at + 1], words + at + 1), abort();
    else abort();
    fflush(stdout);
  }
  return status != 0;
}
