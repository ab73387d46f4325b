/* The program `collectives`, on MPI: `collectives check|time`. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const NAMES[] = {"barrier", "broadcast", "all-gather", "all-reduce", "all-to-all"};
static int rank, size;

/* `len` is the number of elements that each rank has, or sends to each. */
static void run(int collective, uint64_t *own, uint64_t *all, int len) {
  switch (collective) {
  case 0:
    MPI_Barrier(MPI_COMM_WORLD);
    break;
  case 1:
    MPI_Bcast(own, len, MPI_UINT64_T, size - 1, MPI_COMM_WORLD);
    break;
  case 2:
    MPI_Allgather(own, len, MPI_UINT64_T, all, len, MPI_UINT64_T, MPI_COMM_WORLD);
    break;
  case 3:
    MPI_Allreduce(MPI_IN_PLACE, own, len, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    break;
  default:
    MPI_Alltoall(own, len, MPI_UINT64_T, all, len, MPI_UINT64_T, MPI_COMM_WORLD);
  }
}

static void work(int collective, int len, int times) {
  size_t total = (size_t)len * size;
  uint64_t *own = malloc(8 * total), *all = calloc(total, 8), hash = 0;
  for (size_t i = 0; i < total; i++)
    own[i] = (i + 1) * 1000003 * (rank + 1);
  run(collective, own, all, len);
  for (size_t i = 0; i < total; i++)
    hash = (hash * 31 + own[i]) * 31 + all[i];
  if (times) {
    int rounds = len > 1 ? 40 : 20000;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int round = 0; round < rounds; round++)
      run(collective, own, all, len);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
      printf("%s %d %.2f\n", NAMES[collective], 8 * len, (MPI_Wtime() - start) * 1e6 / rounds);
  } else {
    printf("%s %d %d %llx\n", NAMES[collective], 8 * len, rank, (unsigned long long)hash);
  }
  fflush(stdout);
  free(own);
  free(all);
}

int main(int argc, char **argv) {
  int times = argc > 1 && !strcmp(argv[1], "time");
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (int collective = 0; collective < 5; collective++) {
    work(collective, 1, times);
    if (collective > 0)
      work(collective, times ? 1 << 19 : 30011, times);
  }
  return MPI_Finalize();
}
