# The squared error of an exponential decay with the given rate against the measurements, reported after each of them.
BEGIN { FS = "," }
NR > 1 {
    # The pause stands for the simulation that a real model needs for each point.
    system("sleep " pause)
    error += (1000 * exp(-rate * $1) - $2) ^ 2
    printf "{\"step\": %d, \"error\": %.3f}\n", NR - 1, error >> ENVIRON["HPC_REPORTS"]
    close(ENVIRON["HPC_REPORTS"])
}
END { printf "{\"rate\": %s, \"error\": %.3f}\n", rate, error }
