"""`make accelerator-check`: the tests of the device and the main races, in one table."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator

_TESTS = (
    "tests/studies/test_exact_values.py",
    "tests/random/test_variates.py",
    "tests/studies/test_splitting.py::test_one_in_ten_billion",
    "tests/engine/host/test_devices.py::test_the_accelerator_plan_equals_the_cpu_plan",
    "tests/engine/host/test_devices.py::test_sweeps_and_splitting_under_the_accelerator_plan",
    "tests/studies/test_simulate.py::test_stop_gives_the_exact_first_step_and_freezes_everything",
    "tests/engine/step/test_divergence.py::test_a_bad_gradient_ends_its_run_alone_at_the_exact_step",
    "tests/engine/step/test_rounding.py::test_rounding_never_looks_like_a_trap",
    "tests/engine/step/test_rounding.py::test_16_bits_round_as_in_the_users_loop",
)


def main() -> None:
    # The tests run in a second process, which needs room on the device too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from experiments.benchmarks import cases, races
    from experiments.benchmarks.timing import machine, print_table

    if jax.default_backend() == "cpu" and sys.argv[1:] != ["--rehearse"]:
        sys.exit("JAX sees no accelerator. To try this check on the CPU, pass ARGS=--rehearse.")
    began = time.monotonic()
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", *_TESTS]
    tests = subprocess.run(command, capture_output=True, text=True, check=False)
    if tests.returncode:
        print(tests.stdout, tests.stderr)

    def rows() -> Iterator[list[str]]:
        yield ["tests", tests.stdout.strip().rpartition("\n")[2], *[""] * (len(races.HEADER) - 2)]
        yield cases.additive("d = 2", 2, 4096, 16_000, goal=20).row()
        yield cases.additive("a million runs, d = 2", 2, 10**6, 300, goal=2).row()
        yield cases.additive("d = 256", 256, 1024, 500).row()
        yield cases.logistic("logistic regression", 2048, 1000).row()
        yield cases.early_stopping().row()

    print(machine(), end="\n\n")
    print_table(races.HEADER, rows())
    print(f"{time.monotonic() - began:.0f} s in all")
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
