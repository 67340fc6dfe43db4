"""The accelerator plan, several devices and several processes give the answers of one CPU."""

import socket
import time

import jax
import jax.export
import numpy as np
import optax
import pytest

import adasto
from adasto import Execution, Record, Status, datasets, landscapes, noise
from adasto.engine.backends import compiled
from adasto.engine.backends.protocol import Request
from adasto.engine.backends.tuned.kernel import TunedFunctions
from adasto.engine.backends.tuned.plan import plan_for
from adasto.studies.grid import one_cell
from tests.cases import assert_same_result, linear_escape, noisy_bowl, output_of, python

pytestmark = pytest.mark.slow

CPU, ACCELERATOR = Execution(devices="cpu"), Execution(plan="accelerator")
RUNNING = Record({"loss": lambda s: s.loss, "mean": adasto.running_mean(lambda s: s.step % 3)})
STUDIES = {
    "well": (landscapes.well(), adasto.annealed(0.1), lambda state: state.params[0] > 1),
    "wide": (landscapes.ripple(130, noise=noise.uniform()), optax.sgd(0.01), None),
    "growing batch": (datasets.robust_regression(adasto.power_law(1, -1)), optax.sgd(0.01), None),
    "mlp": (datasets.mlp(), optax.sgd(0.1), None),
}


@pytest.mark.parametrize("name", STUDIES)
def test_the_accelerator_plan_equals_the_cpu_plan(name):
    problem, optimizer, stop = STUDIES[name]
    size = {"steps": 141, "runs": 37, "record": RUNNING, "stop": stop}
    ours, theirs = (
        adasto.simulate(problem, optimizer, **size, execution=x) for x in (CPU, ACCELERATOR)
    )
    np.testing.assert_array_equal(ours.ended_at, theirs.ended_at)
    close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)  # noqa: E731
    jax.tree.map(close, (ours.params, ours.metrics), (theirs.params, theirs.metrics))


def test_sweeps_and_splitting_under_the_accelerator_plan():
    def both(function, **options):
        return [function(**options, execution=execution) for execution in (CPU, ACCELERATOR)]

    grid = {"rate": [0.1, 0.5, 5.0]}
    ours, theirs = both(
        adasto.sweep,
        build=lambda rate: (noisy_bowl(), optax.sgd(rate)),
        grid=grid,
        steps=50,
        runs=9,
    )
    assert (theirs.status[2] == Status.DIVERGED).all()
    np.testing.assert_array_equal(ours.ended_at, theirs.ended_at)
    np.testing.assert_allclose(ours.params[:2], theirs.params[:2], atol=1e-5)
    ours, theirs = both(adasto.tail_probability, **linear_escape(), steps=100, runs=4000)
    assert ours.low < theirs.value < ours.high


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_accelerator_plan_lowers(name, platform):
    problem, optimizer, stop = STUDIES[name]
    program = one_cell(problem, optimizer, 100, stop, Record()).parts[0].program
    hardware, _ = Execution(plan="accelerator", devices=jax.devices("cpu")[0]).placement()
    plan = plan_for(program, hardware, Request(1, 4096, bool(stop)), for_cpu=False)
    mesh = jax.sharding.Mesh(hardware.devices, "run")
    for function, args, _ in compiled.jitted(TunedFunctions(program, plan), mesh):
        text = jax.export.export(function, platforms=[platform])(*args).mlir_module()
        assert "callback" not in text
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert all("HIGHEST" in line for line in products)
    assert products or name != "mlp"


WORK = """
    def work(folder, name):
        import adasto, optax
        from tests.cases import linear_escape, noisy_bowl
        stop = lambda state: state.params[0] > 1.8
        job = adasto.landscapes.well(), optax.adam(0.05)
        well = adasto.simulate(*job, steps=300, runs=5003, stop=stop)
        build = lambda x: (noisy_bowl(), optax.sgd(x))
        grid = adasto.sweep(build, {"x": [0.1, 5.0]}, steps=50, runs=3)
        well.save(f"{folder}/{name}.well")
        grid.save(f"{folder}/{name}.grid")
        print("tail", adasto.tail_probability(**linear_escape(), steps=100, runs=2001).value)
"""
ON_CPUS = """
    import sys, jax
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
"""
JOINED = """
    jax.distributed.initialize(
        sys.argv[2], 2, int(sys.argv[3]),
        coordinator_bind_address=sys.argv[2], heartbeat_timeout_seconds=10
    )
"""


def two_processes(code, *args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [python(ON_CPUS + JOINED + code, 2, address, index, *args) for index in range(2)]


def test_one_device_eight_devices_and_two_processes_agree(tmp_path):
    alone = {
        n: python(ON_CPUS + WORK + "    work(sys.argv[2], sys.argv[1])", n, tmp_path)
        for n in (1, 8)
    }
    printed = {name: output_of(process) for name, process in alone.items()}
    joined = two_processes(WORK + "    work(sys.argv[4], 'process' + sys.argv[3])", tmp_path)
    printed |= {f"process{index}": output_of(process) for index, process in enumerate(joined)}
    assert len({text.split("tail")[1] for text in printed.values()}) == 1
    for name in printed:
        for study in ("well", "grid"):
            assert_same_result(*(adasto.load(tmp_path / f"{each}.{study}") for each in (1, name)))


LONG = """
    import adasto, optax
    from adasto.engine.host import session
    session._PAUSE_SECONDS, session._PAUSE_SHARE = 0.1, 1
    execution = adasto.Execution(snapshot=sys.argv[4])
    job = adasto.landscapes.well(), optax.adam(0.1)
    result = adasto.simulate(*job, steps=4e5, runs=4096, execution=execution)
    result.save(sys.argv[4] + sys.argv[3])
"""


def test_a_killed_process_ends_the_other_and_a_restart_resumes(tmp_path):
    path = tmp_path / "progress"
    for victim in (1, 0):
        before = path.read_bytes() if path.exists() else None
        processes = two_processes(LONG, path)
        while not path.exists() or path.read_bytes() == before:
            assert all(process.poll() is None for process in processes)
            time.sleep(0.02)
        processes[victim].kill()
        for process in processes:
            process.communicate(timeout=90)
            assert process.returncode != 0
    for process in two_processes(LONG, path):
        output_of(process)
    whole = adasto.simulate(landscapes.well(), optax.adam(0.1), steps=4e5, runs=4096, execution=CPU)
    for index in range(2):
        assert_same_result(adasto.load(f"{path}{index}", like=whole), whole)


def test_processes_with_different_studies_are_told_so():
    code = """
    import adasto, optax
    job = {"problem": adasto.landscapes.well(), "optimizer": optax.sgd(0.1), "steps": 5, "runs": 4}
    alone = adasto.Execution(devices=jax.local_devices())
    adasto.simulate(**job, seed=int(sys.argv[3]), execution=alone)
    adasto.simulate(**job, seed=int(sys.argv[3]))
    """
    for process in two_processes(code):
        assert "given different studies" in process.communicate(timeout=90)[1]
