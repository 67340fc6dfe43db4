"""`make gpu-compile`: what XLA makes of the goal rows for an H100, on a machine with no GPU.

Nothing runs, so these are counts and never timings. It fails if a count is worse than recorded.
"""

import contextlib
import io
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

import adasto
from experiments.benchmarks import cases, peers, workloads
from experiments.benchmarks.races import Race
from experiments.benchmarks.timing import print_table

# The card's published figures, in XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85049802752  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
_HEADER = "Work", "Code", "Launches a step", "Steps a read", "Memory", "Spilled", "Compiling"
_RUNS, _STEPS = 4096, 100_000
_LEAST_STEPS_A_READ = 256


class Loop(NamedTuple):
    depth: int
    launches: int
    """In one turn."""
    turns: int | None
    """None if the host must read its condition from the card at every turn."""
    outer: Loop | None


def loops(compiled: Any) -> list[Loop]:
    found = re.finditer(
        r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", compiled.as_text(), re.S | re.M
    )
    bodies = {"ENTRY" if match[1] else match[2]: match[3] for match in found}

    def walk(name: str, turns: int | None, outer: Loop | None) -> Iterator[Loop]:
        launches = len(re.findall(r" (?:fusion|custom-call|copy|sort)\(", bodies[name]))
        yield (loop := Loop(outer.depth + 1 if outer else 0, launches, turns, outer))
        for line in re.findall(r".* while\(.*", bodies[name]):
            known = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            body = re.findall(r"body=%?([\w.\-]+)", line)[0]
            yield from walk(body, int(known[1]) if known else None, loop)

    return list(walk("ENTRY", 1, None))


def counts(compiled: Any, steps_per_turn: int) -> tuple[float, int | None]:
    """Launches a step, and steps between two reads by the host, if it ever reads."""
    loop, launches, steps = max(loops(compiled)[1:], key=lambda x: x[:2]), 0.0, steps_per_turn
    while loop.outer:
        launches += loop.launches / steps
        if loop.turns is None:
            return launches, steps
        loop, steps = loop.outer, steps * loop.turns
    return launches, None


def rows() -> Iterator[tuple[Race, float]]:
    """Each with a little over the launches a step that it takes today."""

    def adam() -> Any:
        return optax.adam(0.01)

    size: dict[str, Any] = {"runs": _RUNS, "steps": _STEPS, "optimizer": adam}
    yield cases.additive("d = 2", 2, **size), 0.025
    yield cases.additive("d = 2, with stop", 2, **size, stop=lambda x: x[0] > 9), 0.025
    yield cases.additive("coupled chain, d = 7", 7, **size, loss=workloads.chain), 0.025
    yield cases.logistic("logistic regression", **size), 0.6
    yield cases.additive("d = 64, step by step", 64, **size), 4.2


def deep_network() -> adasto.Problem:
    """Its activations, which only the compiler can count, take far more than its parameters."""

    def loss(w: jax.Array, x: jax.Array) -> jax.Array:
        for _ in range(24):
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    return adasto.Problem.from_data(loss, jnp.eye(4), workloads.random_examples(256, 4)[0], 256)


def main() -> None:
    card, worse = _card(_H100), []

    def explain(*job: Any, on: Any = card, **size: Any) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            return adasto.explain(*job, **size, record=None, execution=adasto.Execution(devices=on))

    def ours(race: Race) -> tuple[Any, int]:
        found = explain(race.problem, race.task.optimizer(), **race.size())
        return found.compiled, found.steps_per_turn

    def peer(race: Race) -> tuple[Any, int]:
        there = jax.sharding.SingleDeviceSharding(card)
        key = jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=there)
        lowered = jax.jit(peers.vmap_of_scan(race.task)).lower(key)
        return lowered.compile({"xla_gpu_autotune_level": 0}), 1

    def table() -> Iterator[list[str]]:
        for race, most in rows():
            for name, code in (("adasto", ours), ("vmap of scan", peer)):
                launches, steps, rest = _measure(code, race)
                if code is ours and (launches > most or (steps or _STEPS) < _LEAST_STEPS_A_READ):
                    worse.append(race.name)
                yield [race.name, name, f"{launches:.3g}", f"{steps:,}" if steps else "none", *rest]

    print(f"Compiled for an H100 by JAX {jax.__version__}: Adam, {_RUNS:,} runs\n")
    print_table(_HEADER, table())
    # On the smaller card our own estimate is too low, and the compiler's figure must correct it.
    for on in (card, _card(_H100.replace("85049802752", "1600000000"))):
        deep = explain(deep_network(), optax.sgd(0.1), steps=100, runs=10**6, on=on)
        has = on.device_memory_bytes_limit
        print(
            f"A million runs of a 24-layer network on a card of {has / 1e9:.3g} GB: "
            f"tiles of {deep.tile:,} runs, and {deep.memory / 1e9:.2f} GB"
        )
        worse += ["the network's memory"] * (deep.memory > has * 3 / 8)
    if worse:
        sys.exit(f"Worse than recorded: {', '.join(worse)}")


def _card(description: str) -> Any:
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    )
    return found.devices[0]


def _measure(code: Callable[[Race], tuple[Any, int]], race: Race) -> tuple[Any, ...]:
    began = time.perf_counter()
    with _native_errors() as log:
        compiled, steps_per_turn = code(race)
    seconds, figures = time.perf_counter() - began, compiled.memory_analysis()
    memory = sum(getattr(figures, f"{x}_size_in_bytes") for x in ("argument", "output", "temp"))
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", "".join(log))))
    rest = f"{memory / 1e6:,.0f} MB", f"{spilled:,} B" if spilled else "none", f"{seconds:.1f} s"
    return *counts(compiled, steps_per_turn), rest


@contextlib.contextmanager
def _native_errors() -> Iterator[list[str]]:
    """What XLA writes to standard error, which is the only place where it reports spills."""
    log, usual = [], os.dup(2)
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("w") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        log.append(path.read_text())


if __name__ == "__main__":
    main()
