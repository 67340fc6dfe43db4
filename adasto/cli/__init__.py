"""The `adasto` command: parsing and printing, one command a file."""
