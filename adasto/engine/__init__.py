"""The Monte Carlo engine: one step, compiled for blocks of runs and driven from the host."""
