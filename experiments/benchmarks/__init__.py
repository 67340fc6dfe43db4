"""adasto beside the ways people write the same work today. `make bench` runs it."""
