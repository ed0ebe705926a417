/* Analyses one sparse matrix with MKL's PARDISO, and solves it until the file `end` exists. Between two
   solves it multiplies dense matrices. It aborts on a wrong answer, or if MKL's own width changes. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { GRID = 60, N = GRID * GRID, DENSE = 300 };
void pardisoinit(void *, int *, int *);
void pardiso(void *, int *, int *, int *, int *, int *, double *, int *, int *, int *, int *, int *,
             int *, double *, double *, int *);
void cblas_dgemm(int, int, int, int, int, int, double, double *, int, double *, int, double, double *, int);
double cblas_ddot(int, double *, int, double *, int);
int LAPACKE_dsyevr(int, char, char, char, int, double *, int, double, double, int, int, double, int *,
                   double *, double *, int, int *);
int MKL_Get_Max_Threads(void);

/* This routine has the most floating-point arguments. The last, its tolerance, is set to show. */
static double rough_eigenvalue(void) {
  enum { COLUMN_MAJOR = 102 };
  double a[] = {2, 1, 0, 1, 3, 1, 0, 1, 5}, values[3], unused[9];
  int found, support[6];
  if (LAPACKE_dsyevr(COLUMN_MAJOR, 'N', 'V', 'U', 3, a, 3, 0, 2, 0, 0, 0.5, &found, values, unused, 3, support)) abort();
  return values[0];
}

static void multiply(void) {
  enum { ROW_MAJOR = 101, AS_IT_IS = 111 };
  static double ones[DENSE * DENSE], product[DENSE * DENSE];
  for (int at = 0; at < DENSE * DENSE; at++) ones[at] = product[at] = 1;
  cblas_dgemm(ROW_MAJOR, AS_IT_IS, AS_IT_IS, DENSE, DENSE, DENSE, 2, ones, DENSE, ones, DENSE, 3, product, DENSE);
  if (cblas_ddot(DENSE * DENSE, ones, 1, product, 1) != (2.0 * DENSE + 3) * DENSE * DENSE) abort();
}

int main(void) {
  /* Nothing is redirected before MKL has started. */
  double eigenvalue = rough_eigenvalue();
  static int rows[N + 1], columns[5 * N], options[64];
  static double a[5 * N], b[N], x[N];
  static void *handle[64];
  int n = N, type = 11, one = 1, zero = 0, error, used = 0, width = MKL_Get_Max_Threads();
  for (int i = 0; i < N; i++) {
    int near[] = {i - GRID, i % GRID ? i - 1 : -1, i, (i + 1) % GRID ? i + 1 : -1, i + GRID};
    rows[i] = used + 1;
    for (int k = 0; k < 5; k++) {
      if (near[k] < 0 || near[k] >= N) continue;
      columns[used] = near[k] + 1, a[used] = k == 2 ? 4.1 : -1;
      b[i] += a[used++] * sin(near[k]);
    }
  }
  rows[N] = used + 1;
  pardisoinit(handle, &type, options);
  for (int phase = 11; access("end", F_OK); phase = 23) {
    pardiso(handle, &one, &one, &type, &phase, &n, a, rows, columns, NULL, &one, options, &zero, b, x, &error);
    for (int i = 0; i < N && phase == 23; i++) error |= !(fabs(x[i] - sin(i)) < 1e-8);
    if (error || MKL_Get_Max_Threads() != width || rough_eigenvalue() != eigenvalue) abort();
    multiply();
    fflush(stdout);
  }
  return 0;
}
