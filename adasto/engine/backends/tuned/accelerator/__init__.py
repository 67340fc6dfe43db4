"""The tuned back end on a GPU or TPU, where a launch costs more than a small step does."""
