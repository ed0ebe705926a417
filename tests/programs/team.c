/* An OpenMP program. It prints its default width and the size of a team. With an argument
   it then keeps a team of that many threads busy at barriers, where the first always waits. With a
   second argument, the first thread works alone before that, until the file of that name exists. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments) {
  int width = omp_get_max_threads(), team = 0;
#pragma omp parallel reduction(+ : team)
  team++;
  printf("%d %d\n", width, team);
  fflush(stdout);
  while (count > 2 && access(arguments[2], F_OK))
    for (volatile int left = 100000; left > 0; left--) continue;
  if (count > 1) {
#pragma omp parallel num_threads(atoi(arguments[1]))
    for (;;) {
      for (volatile int left = omp_get_thread_num() * 100000; left > 0; left--) continue;
#pragma omp barrier
    }
  }
  return 0;
}
