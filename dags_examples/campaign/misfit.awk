# The squared error of an exponential decay with the given rate against the measurements.
BEGIN { FS = "," }
NR > 1 { error += (1000 * exp(-rate * $1) - $2) ^ 2 }
END { printf "{\"rate\": %s, \"error\": %.3f}\n", rate, error }
