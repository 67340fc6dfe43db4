"""`python -m adasto`."""

from adasto.cli.main import main

main()
