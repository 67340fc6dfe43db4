"""`make accelerator-check`: the tests of the device and the main races, in one table."""

import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

_TESTS = (
    "tests/studies/test_exact_values.py",
    "tests/random/test_variates.py",
    "tests/studies/test_splitting.py::test_one_in_ten_billion",
    "tests/engine/backends/test_accelerator.py::test_a_fold_is_a_scan",
    "tests/engine/backends/test_accelerator.py::test_many_chunks_equal_the_plain_loop",
    "tests/engine/backends/test_accelerator.py::test_where_calls_end_changes_no_bit",
    "tests/engine/host/test_devices.py::test_the_accelerator_plan_equals_the_cpu_plan",
    "tests/engine/host/test_devices.py::test_sweeps_and_splitting_under_the_accelerator_plan",
    "tests/studies/test_simulate.py::test_stop_gives_the_exact_first_step_and_freezes_everything",
    "tests/engine/step/test_divergence.py::test_a_bad_gradient_ends_its_run_alone_at_the_exact_step",
    "tests/engine/step/test_rounding.py::test_rounding_never_looks_like_a_trap",
    "tests/engine/step/test_rounding.py::test_16_bits_round_as_in_the_users_loop",
)


def _races(shorter: int) -> Iterator[Any]:
    """Their sizes are fixed, since on a card the peer may take a hundred times as long as we do."""
    from experiments.benchmarks import cases

    def steps(count: int) -> int:
        return count // shorter

    yield cases.additive("d = 2", 2, 4096, steps(500_000), goal=20)
    yield cases.additive("d = 2, with stop", 2, 4096, steps(500_000), stop=lambda x: x[0] > 99)
    yield cases.additive("a million runs, d = 2", 2, 10**6, steps(20_000), goal=2)
    yield cases.additive("d = 256", 256, 1024, steps(40_000))
    yield cases.logistic("logistic regression", 4096, steps(100_000))


def main() -> None:
    """A TPU serves one process at a time, so this one starts JAX only after the others end."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    platform = subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-1]
    if platform == "cpu" and sys.argv[1:] != ["--rehearse"]:
        sys.exit("JAX sees no accelerator. To try this check on the CPU, pass ARGS=--rehearse.")
    began, command = time.monotonic(), [sys.executable, "-m", "pytest", "-q", *_TESTS]
    tests = subprocess.run(command, capture_output=True, text=True, check=False)
    if tests.returncode:
        print(tests.stdout, tests.stderr)

    from experiments.benchmarks import races
    from experiments.benchmarks.timing import machine, print_table

    def rows() -> Iterator[list[str]]:
        yield ["tests", tests.stdout.strip().rpartition("\n")[2], *[""] * (len(races.HEADER) - 2)]
        for race in _races(1 if platform != "cpu" else 100):
            yield race.row(seconds=0)

    print(machine(), end="\n\n")
    print_table(races.HEADER, rows())
    print(f"{time.monotonic() - began:.0f} s in all")
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
