/* Each rank adds up some numbers, and then all exchange their sums. Usage: reduce NUMBERS STEPS */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	double total = 0;
	int rank;

	if (argc != 3)
		return 2;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (long step = atol(argv[2]), numbers = atol(argv[1]); step > 0; step--) {
		double ours = 0, all;

		for (long at = 1; at <= numbers; at++)
			ours += 1.0 / (at + rank + step);
		MPI_Allreduce(&ours, &all, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
		total += all;
	}
	if (rank == 0)
		printf("%a\n", total);
	return MPI_Finalize();
}
