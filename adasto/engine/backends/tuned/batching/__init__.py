"""Runs a traced single-run function for a whole block of runs, in the layout that suits it."""
