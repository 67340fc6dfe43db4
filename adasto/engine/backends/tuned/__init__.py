"""The fast back end: tiles of runs, noise drawn ahead, and its own batching rules."""
