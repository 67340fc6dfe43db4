"""The theory's tools, against the paper's statements and closed forms."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto import Problem, landscapes, noise, theory
from tests.cases import assert_mean, bowl


@pytest.mark.parametrize(
    ("beta", "r", "s", "p_limit", "converges", "avoids_traps"),
    [
        (0.6, 0.5, 0, 0, True, True),
        (0.5, 0.9, 0, 0, False, False),
        (0.5 + 1e-9, 0.5, 0, 0, True, True),
        (1, 0.6, 0, 0, True, False),
        (1.01, 0.6, 0, 0, False, False),
        (1, 0, 0, 0, False, False),
        (0.7, 0.3, 0, 0, False, False),  # 1 − 0.7 is 0.30000000000000004
        (0.9, 0.1, 0, 0, False, False),  # 1 − 0.9 is 0.09999999999999998
        (0.7, 0.1, 0.1, 0, False, False),
        (0.7, 0.1 + 0.2, 0, 0, False, False),
        (np.float32(0.6), np.float32(0.4), 0, 0, False, False),
        (0.6, 0.6, 0, 0, True, False),
        (0.8, 0.4, 0, 0, True, False),
        (0.8, 0.6, 0.1, 0, True, True),  # s = (1 − β)/2 is allowed
        (0.8, 0.6, 0.101, 0, True, False),
        (0.8, 0.5, 0.1, 0, True, False),
        (2 / 3, 0.6, 1 / 6, 0, True, True),
        (Fraction(2, 3), Fraction(1, 3), 0, 0, False, False),
        (0.6, 0.5, 0, 1, False, False),  # RMSProp and Adagrad with a fixed batch
        (0.6, 0.5, 0, 1e-20, False, False),
        (0.6, 0.5, 0.2, 1, False, False),
        (0.6, 0, 0.21, 1, True, False),
        (0.9, 0.8, -0.1, 0, False, False),
    ],
)
def test_guarantees_on_and_near_the_boundaries(beta, r, s, p_limit, converges, avoids_traps):
    found = theory.guarantees(beta=beta, r=r, s=s, p_limit=p_limit)
    assert (found.converges, found.avoids_traps) == (converges, avoids_traps)
    assert "fail" not in str(found).lower()


@pytest.mark.slow
@given(*[st.floats(-0.5, 2)] * 3, st.sampled_from([0, 0.5]))
def test_the_nearby_setting_is_covered(beta, r, s, p_limit):
    found = theory.guarantees(beta=beta, r=r, s=s, p_limit=p_limit)
    assert found.converges or not found.avoids_traps
    for name in ("convergence", "trap_avoidance"):
        verdict = getattr(found, name)
        assert verdict.covered or getattr(theory.guarantees(**verdict.nearby), name).covered


def test_reasons_give_numbers_and_their_basis():
    found = theory.guarantees(beta=0.6, r=0.3, s=0)
    assert "r + 2s > 1 − β: 0.3 > 0.4 does not hold (stated)" in "".join(found.reasons)
    assert found.trap_avoidance.basis == found.convergence.basis == "stated"
    assert theory.guarantees(beta=0.6, r=0.5, s=0.1).trap_avoidance.basis == "derived"
    assert theory.guarantees(beta=0.6, r=0.5, p_limit=1).convergence.basis == "derived"
    assert theory.guarantees(beta=0.6, r=0.65).trap_avoidance.nearby["s"] == 0


def test_a_regime_ties_noise_and_batch_together():
    regime = theory.Regime(0.7, 0.5, 0.15, gamma1=0.2, p_limit=0.1, sigma1=2, first_index=1000)
    n = 1000 + 23
    assert regime.gamma(23) == pytest.approx(0.2 * n**-0.7)
    assert regime.p(23) == pytest.approx(0.1 + n**-0.5)
    assert regime.noise(noise.student_t, df=5).sigma(23) == pytest.approx(2 * n**-0.15)
    assert regime.batch_size(4)(23) * regime.sigma(23) ** 2 == pytest.approx(16)
    assert not regime.guarantees.converges
    updates, _ = regime.optimizer().update(1.0, regime.optimizer().init(0.0))
    assert float(updates) == pytest.approx(-0.2 * 1000**-0.7 / 2**0.5)


def test_tunings_and_their_costs():
    found = {k: (t.gamma, t.p, t.variance, t.rate) for k, t in theory.tunings(4, 1e4).items()}
    assert found == {
        "i": (1 / 400, 0.01, 1, 0.04),
        "ii": (0.01, 1, 1 / 400, 0.01),
        "iii": (1 / 200, 1 / 200, 1, 0.02),
        "iv": (0.01, 0.01, 1 / 4, 0.01),
    }
    d, delta = 7, 0.01
    costs = theory.tunings_for(delta, d)
    expected = [d**2 / delta**2, d / delta**3, d / delta**2, d / delta**2]
    assert [tuning.samples for tuning in costs.values()] == pytest.approx(expected)
    assert all("unknown" in str(t) and t.rate <= delta * 1.000001 for t in costs.values())


def test_the_lyapunov_function_and_the_series_equal_numpy():
    regime = theory.Regime(0.6, 0.5, eps=0.3)
    metrics = {
        "point": theory.LimitFlow.metric,
        "V": theory.lyapunov(eps=0.3, p_max=1),
        "gradients": theory.gradient_series(regime.gamma),
        "w": theory.w_series(regime.gamma, 2),
    }
    problem = Problem(lambda x: 1 + bowl(x), [1, -2], regime.noise())
    record = adasto.Record(metrics, at=range(1, 41))
    optimizer = optax.chain(optax.identity(), regime.optimizer())
    found = adasto.simulate(problem, optimizer, steps=40, runs=3, record=record).metrics
    (x, w), gamma = np.split(found["point"], 2, axis=-1), 0.5 * np.arange(2, 42) ** -0.6
    f = 1 + np.sum(x**2, axis=-1) / 2
    lyapunov = np.sum(w + 0.3, axis=-1) + 1.5 * f**2 + 3 * f * np.sqrt(w + 0.3).sum(axis=-1)
    np.testing.assert_allclose(found["V"], lyapunov, rtol=1e-5)
    np.testing.assert_allclose(
        found["gradients"], np.cumsum(gamma * np.abs(x).sum(-1) ** 2, 1), 1e-5
    )
    np.testing.assert_allclose(found["w"], np.cumsum(gamma * 2 * w.sum(axis=-1), axis=1), rtol=1e-5)


def test_the_flow_against_its_closed_form():
    q, eps, times = 2.0, 0.5, np.array([0, 0.5, 3])
    path = theory.LimitFlow(Problem(bowl, 0.0), q=q, eps=eps).solve([[1.5, 4.0]], times)[0]
    w = 4 * np.exp(-q * times)
    clock = 2 / (q * eps**0.5) * np.arcsinh(np.sqrt(eps / w))  # ∫ dt / sqrt(w + ε)
    np.testing.assert_allclose(path.T, [1.5 * np.exp(clock[0] - clock), w], rtol=1e-7)


def test_the_lyapunov_function_falls_along_the_flow():
    problem = landscapes.ripple()
    starts = np.abs(np.random.default_rng(0).normal(size=(20, 4))) * 3
    path = theory.LimitFlow(problem, p_limit=1, eps=0.1).solve(starts, np.linspace(0, 3, 40))
    stepper = adasto.Stepper(problem, adasto.adaptive(0.1, 1, 1))

    def value(point):
        run = stepper.init()
        run = run._replace(iterate=point[:2], opt_state=run.opt_state._replace(w=point[2:]))
        return theory.lyapunov(eps=0.1, p_max=1)(stepper.state(run))

    assert np.diff(jax.vmap(jax.vmap(value))(path.astype("f"))).max() < 0


def test_the_jacobian_at_an_equilibrium():
    jacobian = theory.LimitFlow(landscapes.well(), p_limit=1, q=3, eps=0.25).jacobian(np.zeros(4))
    np.testing.assert_allclose(jacobian, np.diag([2, -2, -3, -3]), atol=1e-12)


def test_the_distance_to_the_flow_is_that_of_a_brownian_path():
    """On a flat loss the flow stands still, and one checkpoint gives a normal of known variance."""
    flow = theory.LimitFlow(Problem(lambda x: 0 * x, 0.0, noise.gaussian()), eps=1)
    optimizer = adasto.adaptive(0.01, 0, 1, eps=1, w0=0)
    record = adasto.Record({"point": flow.metric}, at=[10, 60, 200])
    result = adasto.simulate(flow.problem, optimizer, steps=200, runs=4000, record=record)
    assert_mean(flow.distance(result, 0.01, start=10, window=1) ** 2, 50 * 0.01**2)
    with pytest.raises(ValueError, match="must fill a window"):
        flow.distance(result, 0.01, start=10, window=5)


@pytest.mark.parametrize("dim", [2, 2000])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_classify(dim, scale):
    def kind(problem, first):
        point = np.pad([first], (0, dim - 1))
        return theory.classify(lambda x: scale * problem.objective(x), point).kind

    well = landscapes.well(dim)
    assert kind(well, 0.0) == "strict saddle"
    assert kind(well, np.float32(3**0.5)) == "minimum"
    assert kind(well, 1.7) == "not critical"
    assert kind(landscapes.maximum(dim), 0.0) == "maximum"
    assert kind(landscapes.degenerate_saddle(dim), 0.0) == "degenerate"


@pytest.mark.slow
def test_classify_finds_one_weak_direction_among_many():
    curvatures = np.append(np.linspace(0.1, 5, 49_999), -0.01)
    found = theory.classify(lambda p: jnp.sum(curvatures * p["x"] ** 2) / 2, {"x": 0 * curvatures})
    assert found.kind == "strict saddle"
    assert (found.lowest, found.highest) == pytest.approx((-0.01, 5), rel=1e-3)


BIASED = noise.custom(lambda key, x: jax.random.normal(key, x.shape) + 0.05)
SAMPLED = Problem.from_sampler(
    lambda x, rows: 1 + jnp.mean((rows - x[None]) ** 2),
    [0, 0],
    lambda key: jax.random.normal(key, 2),
    8,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "flagged"),
    [
        (landscapes.well(), []),
        (landscapes.ripple(5, noise=noise.student_t(df=8)), []),
        (adasto.datasets.logistic_regression(), []),
        (SAMPLED, []),
        (landscapes.rosenbrock(), ["growth", "lipschitz"]),
        (landscapes.well(noise=noise.gaussian([0, 1])), ["ellipticity"]),
        (landscapes.well(noise=noise.gaussian(covariance=np.ones((2, 2)))), ["ellipticity"]),
        (landscapes.well(noise=None), ["ellipticity"]),
        (landscapes.well(noise=noise.student_t(df=3)), ["moments"]),
        (landscapes.well(noise=BIASED), ["bias"]),
        (landscapes.saddle(50), ["coercive", "growth"]),
        (Problem(lambda x: 1 + jnp.abs(x).sum(), [0.3, 0.2], noise.uniform()), ["lipschitz"]),
    ],
)
def test_the_audit_flags_what_it_should_and_nothing_else(problem, flagged):
    found = theory.audit(problem)
    assert found.flagged == flagged
    assert "cannot prove" in str(found)


def test_the_audit_measures_the_constants_of_the_well():
    findings = theory.audit(landscapes.well()).findings
    assert (findings["lipschitz"].value, findings["growth"].value) == pytest.approx(
        (1, 2), rel=0.01
    )


@pytest.mark.parametrize("dim", [1, 2, 400])
@pytest.mark.parametrize("offset", [1e-3, -1e-3])
def test_a_point_beside_a_degenerate_saddle_is_degenerate(dim, offset):
    problem, point = adasto.landscapes.degenerate_saddle(dim), np.eye(dim)[0]
    tolerance = 1e-3 if dim == 1 else 1e-5
    assert theory.classify(problem, offset * point, tolerance=tolerance).kind == "degenerate"
    assert theory.classify(problem, (1e-6 - 1) * point).kind == "minimum"


def test_a_regime_needs_more_than_its_exponents():
    no_decay = theory.Regime(0.6, 0.5, q=0).guarantees
    assert not no_decay.converges
    assert "q > 0: 0 > 0 does not hold" in str(no_decay)
    no_noise = theory.Regime(0.6, 0.5, sigma1=0).guarantees
    assert (no_noise.converges, no_noise.avoids_traps) == (True, False)
    assert any("sigma1 > 0" in reason for reason in no_noise.reasons)
