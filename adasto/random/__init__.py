"""Counter-based random numbers: a draw is a pure function of seed, run, step and coordinate."""
