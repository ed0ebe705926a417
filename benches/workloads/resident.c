/* Starts a team of OpenMP threads, and then waits for ever. */
#include <unistd.h>

int main(void) {
#pragma omp parallel num_threads(2)
  usleep(1);
  return pause();
}
