"""Print the benchmark's tables. Arguments keep only the rows whose names hold one of them."""

import sys

from experiments.benchmarks import cases, races
from experiments.benchmarks.timing import machine, print_table


def wanted(name: str) -> bool:
    return not sys.argv[1:] or any(word in name for word in sys.argv[1:])


print(machine(), end="\n\n")
print_table(races.HEADER, (race.row() for race in cases.goals() if wanted(race.name)))
