"""The Python loop that feeds blocks of runs to a back end, and keeps them between calls."""
