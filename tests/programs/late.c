/* An OpenMP program that is loaded long before it works. First it does what its argument says. Then it
   waits for the pipe `wake`, and forks a worker, which prints the width that each of two threads reads
   and the size of a team. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void *read_width(void *width) {
  *(int *)width = omp_get_max_threads();
  return NULL;
}

int main(int count, char **arguments) {
  int width, others, team = 0;
  if (count > 1 && !strcmp(arguments[1], "read")) read_width(&width);
  if (count > 1 && !strcmp(arguments[1], "set")) omp_set_num_threads(omp_get_num_procs());
  fclose(fopen("loaded", "w"));
  fclose(fopen("wake", "r"));
  if (fork()) return wait(NULL) < 0;
  pthread_t other;
  read_width(&width);
  pthread_create(&other, NULL, read_width, &others);
  pthread_join(other, NULL);
#pragma omp parallel reduction(+ : team)
  team++;
  printf("%d %d %d\n", width, others, team);
  return 0;
}
