/* Rank 0 writes each rank's node as the job's objectives. It ends only once COUNT programs have come to FOLDER. */
#include <glob.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size;
    char own[32], all[16][32], path[4096];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    /* mpirun gives every rank its own variables, so only the helper that started this one knows the node. */
    snprintf(path, sizeof path, "grep -zoP '^SLURMD_NODENAME=\\K.*' /proc/%d/environ 2>/dev/null || echo ${SLURMD_NODENAME:-here}", getppid());
    if (fscanf(popen(path, "r"), "%31s", own) != 1) return 1;
    MPI_Gather(own, sizeof own, MPI_CHAR, all, sizeof own, MPI_CHAR, 0, MPI_COMM_WORLD);
    MPI_Finalize();
    if (rank) return 0;

    snprintf(path, sizeof path, "%s/%s.came", argv[1], getenv("HPC_JOB_NAME"));
    fclose(fopen(path, "w"));
    snprintf(path, sizeof path, "%s/*.came", argv[1]);
    for (glob_t found; glob(path, 0, NULL, &found) || found.gl_pathc < atoi(argv[2]);) usleep(100000);
    FILE *objectives = fopen(getenv("HPC_OBJECTIVES"), "w");
    for (int at = 0; at < size; at++) fprintf(objectives, "%c\"%s\"", at ? ',' : '[', all[at]);
    return fputc(']', objectives) == EOF;
}
