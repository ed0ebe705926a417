/* A user of OpenBLAS that does what its arguments say, in order, and checks every product. Built with
   -DLINKED it calls the setter directly, and otherwise it looks it up as threadpoolctl does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 160 };
static void (*multiply)(const char *, const char *, int *, int *, int *, double *, double *, int *,
                        double *, int *, double *, double *, int *);
/* The second is Fortran's name, which `fit` does not follow, so looking through it changes nothing. */
static int (*get)(void), (*look)(void);
static void (*set)(int);
void openblas_set_num_threads(int);

static void product(void) {
  int size = SIZE;
  double one = 1, zero = 0, *a = malloc(2 * SIZE * SIZE * sizeof *a), *c = a + SIZE * SIZE;
  for (int at = 0; at < SIZE * SIZE; at++) a[at] = at % SIZE, c[at] = -1;
  for (int again = 0; again < (getenv("SLOW") ? 1 : 20); again++)
    multiply("N", "N", &size, &size, &size, &one, a, &size, a, &size, &zero, c, &size);
  for (int at = 0; at < SIZE * SIZE; at++)
    if (c[at] != at % SIZE * (SIZE * (SIZE - 1) / 2)) abort();
  free(a);
}

/* threadpoolctl before 3.7 calls the getter like this, while the loader's list is locked. */
static int get_slowly(struct dl_phdr_info *object, size_t size, void *width) {
  (void)object, (void)size;
  product();
  return *(int *)width = get();
}

/* Multiplies until a file of this name exists, and keeps the width in the file `width.PID`. */
static void *work_until(void *file) {
  char name[32], link[16];
  sprintf(name, "width.%d", getpid());
  for (int last = 0; access(file, F_OK); product()) {
    int width = look();
    if (getenv("LOCKED")) dl_iterate_phdr(get_slowly, &width);
    if (width == last || gettid() != getpid()) continue;
    sprintf(link, "%d", last = width);
    unlink(name);
    if (symlink(link, name)) abort();
  }
  return NULL;
}

static int threads(void) {
  char line[256];
  int count = 0;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &count);
  fclose(status);
  return count;
}

int main(int count, char **words) {
  void *library = dlopen("libopenblas.so.0", RTLD_NOW);
  multiply = dlsym(library, "dgemm_");
  get = dlsym(library, "openblas_get_num_threads");
  look = dlsym(library, "openblas_get_num_threads_");
#ifdef LINKED
  set = openblas_set_num_threads;
#else
  set = dlsym(library, "openblas_set_num_threads");
#endif
  int saved = 0, status = 0;
  pthread_t other;
  for (int at = 1; at < count; at++) {
    char *word = words[at];
    if (!strcmp(word, "until")) work_until(words[++at]);
    else if (!strcmp(word, "thread-until")) pthread_create(&other, NULL, work_until, words[++at]);
    else if (!strcmp(word, "product")) product();
    else if (!strcmp(word, "read")) fopen(words[++at], "r");
    else if (!strcmp(word, "touch")) fclose(fopen(words[++at], "w"));
    else if (!strcmp(word, "save")) saved = get();
    else if (!strcmp(word, "set")) set(atoi(words[++at]));
    else if (!strcmp(word, "alias")) set = dlsym(library, "goto_set_num_threads");
    else if (!strcmp(word, "restore")) set(saved);
    else if (!strcmp(word, "width")) printf("width %d\n", get());
    else if (!strcmp(word, "threads")) printf("threads %d\n", threads());
    else if (!strcmp(word, "descriptor")) printf("descriptor %d\n", dup(0));
    else if (!strcmp(word, "unshare")) printf("unshare %d\n", unshare(CLONE_THREAD));
    else if (!strcmp(word, "unload")) dlclose(library), usleep(100000);
    else if (!strcmp(word, "end-thread")) pthread_exit(NULL);
    else if (!strcmp(word, "worker")) { if (fork()) return wait(&status), status != 0; }
    else if (!strcmp(word, "forks"))
      for (int left = atoi(words[++at]); left--; product()) {
        if (!fork()) product(), _exit(0);
        if (wait(&status) < 0 || status) abort();
      }
    else if (!strcmp(word, "fork")) { if (!fork()) _exit(0); wait(NULL); }
    else abort();
    fflush(stdout);
  }
  return 0;
}
