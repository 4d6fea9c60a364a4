import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import IV_B, IV_B_PROBLEM, PROBE, relative

import neuralq as nq
from neuralq.losses.eligibility import Eligibility
from neuralq.losses.residual import residual


@given(st.lists(st.integers(0, 700), max_size=5), st.floats(0, 300), st.booleans(), st.booleans())
def test_chunks_give_the_same_output_as_the_whole(cuts, beta, hold, even):
    random = np.random.default_rng(0)
    y, time = (
        torch.tensor(random.normal(size=(2, 700, 3))),
        torch.tensor(random.uniform(0.001, 0.1, 700).cumsum()),
    )
    starts = torch.tensor(random.random(700) < 0.005)

    def run(cuts):
        resolvent = nq.ResolventFilter(beta, hold=hold)
        parts = zip(y.tensor_split(cuts, 1), time.tensor_split(cuts), starts.tensor_split(cuts), strict=True)
        return torch.cat([resolvent(a, **{"period": 0.03} if even else {"time": t}, starts=s) for a, t, s in parts], 1)

    torch.testing.assert_close(run(sorted(cuts)), run([]), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("beta", [1e-4, 0.7, 2000.0])
def test_a_ramp_is_filtered_exactly_on_uneven_steps(beta, rng):
    t = torch.tensor(np.r_[0, rng.uniform(0.001, 0.2, 5000).cumsum()])
    exact = (beta * t + torch.expm1(-beta * t)) / beta**2
    torch.testing.assert_close(nq.ResolventFilter(beta)(t[:, None], t)[:, 0], exact, rtol=1e-8, atol=1e-12)


def test_a_held_signal_matches_scipy(rng):
    y, decay = rng.normal(size=(1000, 4)), np.exp(-0.2)
    exact = scipy.signal.lfilter([0, (1 - decay) / 2], [1, -decay], y, axis=0)
    np.testing.assert_allclose(nq.ResolventFilter(2, hold=True)(torch.tensor(y), period=0.1), exact, atol=1e-13)


def test_its_state_is_saved_and_gradients_flow(rng):
    y = torch.tensor(rng.normal(size=(80, 2)), requires_grad=True)
    first, second = nq.ResolventFilter(1.0), nq.ResolventFilter(1.0)
    first(y, period=0.1)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(y, period=0.1), second(y, period=0.1))
    assert torch.autograd.gradcheck(lambda y: nq.ResolventFilter(1.0)(y, period=0.1), y)


def test_proposition_2_1():
    beta, t = 0.8, torch.arange(400_000, dtype=torch.float64) * 0.01
    g, h = (t.sin() + (np.e * t).cos() + 0.3)[:, None], ((t + 1).sin() + (np.e * t).sin() ** 3 + 1)[:, None]

    def adjoint(y):
        return nq.ResolventFilter(beta)(y, period=0.01)

    def resolvent(y):
        return adjoint(y.flip(0)).flip(0)

    def inner(a, b):
        return float((a * b).mean())

    assert inner(resolvent(g), resolvent(g)) <= inner(g, g) / beta**2
    assert inner(resolvent(g), h) == pytest.approx(inner(g, adjoint(h)), rel=1e-4)
    assert inner(resolvent(g), h) != pytest.approx(inner(g, resolvent(h)), rel=0.05)
    both = (inner(g, adjoint(h)) + inner(h, adjoint(g))) / (2 * beta)
    assert inner(resolvent(g), resolvent(h)) == pytest.approx(both, rel=2e-3)


def test_the_five_terms_of_29_are_the_gradient_of_the_smoothed_error():
    data = nq.simulate(IV_B, PROBE, duration=1000, period=0.05, start=[0, 0], tolerance=1e-5)
    basis = nq.Formulas(["x1**2", "x2**2", "x1*x2"], ["x1", "x2"])
    q, beta = nq.LinearQ(IV_B_PROBLEM, data, basis, tied=True), 0.4
    q.theta.data = torch.tensor([0.3, -0.2, 0.1, 0.5, -0.4], dtype=torch.float64)
    steps = q.domain.excerpt(data)
    windows = steps.windows(steps.firsts[:-400:11], 400, beta)
    # The forward resolvent (27), by quadrature over windows in which it fades to nothing.
    smoothed = residual(q, windows) * 400 * 0.05
    (exact,) = torch.autograd.grad(smoothed.square().mean() / 2, q.theta)
    assert relative(Eligibility(q, beta)(steps.rows).mean(0), exact) < 0.03
