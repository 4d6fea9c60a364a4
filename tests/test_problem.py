import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import held_log, recording

import neuralq as nq
from neuralq.problem import box_qp
from neuralq.problem.formula import Formula

leaves = st.sampled_from(["x", "y", "pi", "2", "0.5", "1e-1"])
formulas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("{}({})".format, st.sampled_from(["sin", "cos", "tanh", "abs", "-"]), inner),
        st.builds("({})**2 / (1 + ({})**2)".format, inner, inner),
    ),
    max_leaves=8,
)


@given(formulas, st.floats(-2, 2), st.floats(-2, 2))
def test_a_formula_means_what_python_means(text, x, y):
    found = Formula(text)(["x", "y"], torch.tensor([[x, y]], dtype=torch.float64))
    assert float(found) == pytest.approx(eval(text, vars(math) | {"x": x, "y": y}), rel=1e-9, abs=1e-12)


@given(st.text("xy0123456789.+-*/()[]{}'\"_,:=<>@ \n\\\0é", max_size=25))
def test_any_text_is_arithmetic_or_a_clear_error(text):
    try:
        formula = Formula(text)
        formula.require(["x", "y"])
    except nq.InputError:
        return
    assert formula(["x", "y"], torch.ones(3, 2)).shape == (3,)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "x.real",
        "x[0]",
        "(lambda: 1)()",
        "'a'*9",
        "x if x else 1",
        "x^2",
        "sin",
        "sin(x, x)",
        "x # u",
        "-" * 999 + "x",
        "x" * 30_000,
    ],
    ids=lambda text: text[:20],
)
def test_a_formula_does_nothing_but_arithmetic(text):
    with pytest.raises(nq.InputError):
        Formula(text).require(["x"])


def test_a_huge_power_overflows_at_once():
    assert Formula("9**9**9**9")(["x"], torch.ones(1, 1)).isinf().all()


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("batched", [False, True])
def test_the_box_minimiser_is_exact(size, batched, rng):
    factors, slopes = rng.normal(size=(200, size + 1, size)), 3 * rng.normal(size=(200, size))
    lower, upper = -rng.uniform(0.1, 1, size), rng.uniform(0.1, 1, size)
    upper[0] = np.inf
    curvatures = factors.transpose(0, 2, 1) @ factors

    def minimise(slope, curvature):
        return box_qp.minimise(slope, curvature, torch.tensor(lower), torch.tensor(upper))

    found = (torch.vmap(minimise) if batched else minimise)(torch.tensor(slopes), torch.tensor(curvatures))
    for v, slope, curvature in zip(found, slopes, curvatures, strict=True):
        root = np.linalg.cholesky(curvature)
        exact = scipy.optimize.lsq_linear(root.T, -np.linalg.solve(root, slope), (lower, upper), "bvls", 1e-14).x
        np.testing.assert_allclose(v, exact, atol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"cost": "x1**2 + abs(u)"}, "quadratic in the input"),
        ({"cost": "x1**2 + u**4"}, "quadratic in the input"),
        ({"cost": "x1**2 + u"}, "strictly convex"),
        ({"cost": "x1**2 - u**2"}, "strictly convex"),
        ({"cost": "log(x1) + u**2"}, "not finite at x1"),
        ({"cost": "x3**2 + u**2"}, "uses x3"),
        ({"cost": "1 + x1**2 + u**2", "discount": 0}, "Give a discount"),
        ({"cost": "(x1 - 0.2)**2 + u**2", "discount": 0}, "Give a discount"),
        ({"Q": np.eye(3), "R": 1}, "Q is 3 x 3"),
        ({"Q": -np.eye(2), "R": 1}, "negative eigenvalue"),
        ({"cost": "u**2", "limits": {"u": (1, -1)}}, "lowest first"),
        ({"cost": "u**2", "angles": ["u"]}, "angles names"),
        ({"cost": "u**2", "discount": -1}, "discount"),
        ({"cost": lambda x, u: (x**2).sum() + (u**2).sum()}, "one number for each row"),
        ({}, "no cost"),
    ],
)
def test_a_bad_problem_names_its_cause(arguments, complaint):
    with pytest.raises(nq.InputError, match=complaint):
        nq.fit(nq.Problem(**{"discount": 0.1} | arguments), recording(*held_log(rows=300)))


def test_three_ways_to_state_a_cost_agree():
    data = recording(*held_log())
    ways = [{"cost": "x1**2 + 2*x2**2 + 3*u**2"}, {"Q": np.diag([1, 2]), "R": 3}]
    ways.append({"cost": lambda x, u: x[:, 0] ** 2 + 2 * x[:, 1] ** 2 + 3 * u[:, 0] ** 2})
    first, *others = (nq.fit(nq.Problem(**way, discount=0.1), data).gain for way in ways)
    np.testing.assert_allclose(others, [first, first], rtol=1e-8)


@pytest.mark.parametrize("make", [nq.LinearQ, nq.MLP])
def test_the_policy_minimises_h_over_a_box_with_coupled_inputs(make):
    data = recording(*held_log(B=[[0.0, 1], [1, 1]]))
    cost = "x1**2 + x2**2 + (1 + x1**2)*(u1 + u2)**2 + (u1 - 0.1)**2 + x2*u2"
    q = make(nq.Problem(cost, discount=0.5, limits={"u1": (-0.1, 0.2), "u2": (-0.3, 0.05)}), data)
    for parameter in q.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x = data.excerpt().states[::50]
    grid = torch.tensor(list(itertools.product(np.linspace(-0.1, 0.2, 31), np.linspace(-0.3, 0.05, 31))))
    least = q(x, q.policy(x))
    assert (least[:, None] <= q(x[:, None].expand(-1, len(grid), -1), grid) + 1e-12).all()
    torch.testing.assert_close(least, 0.5 * q.value(x))


def test_a_long_sum_is_worked_out():
    formula = Formula(" ".join(f"{'+-'[k % 2]} {k}*x**2" for k in range(1, 1001)))
    assert float(formula(["x"], torch.tensor([3.0], dtype=torch.float64))) == 500 * 9
