/* An MPI program whose first rank always waits for the others, for ever. Each rank
   writes its PID to the file that its argument names, with its number added. It needs no header: define
   MPICH for that library, and nothing for Open MPI. */
#include <stdio.h>
#include <unistd.h>

#ifdef MPICH
typedef int Communicator;
#define WORLD 0x44000000
#else
typedef void *Communicator;
extern char ompi_mpi_comm_world[];
#define WORLD ompi_mpi_comm_world
#endif
int MPI_Init(int *, char ***), MPI_Comm_rank(Communicator, int *), MPI_Barrier(Communicator);

int main(int count, char **words) {
  int rank;
  char name[64];
  MPI_Init(&count, &words);
  MPI_Comm_rank(WORLD, &rank);
  snprintf(name, sizeof name, "%s%d", words[1], rank);
  FILE *file = fopen(name, "w");
  fprintf(file, "%d\n", getpid());
  fclose(file);
  for (;; MPI_Barrier(WORLD))
    for (volatile int left = rank * 300000; left > 0; left--) continue;
}
