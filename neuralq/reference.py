"""Exact answers, for checking what was learned. No learner imports this module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate
import scipy.linalg


def riccati(A: Any, B: Any, Q: Any, R: Any, discount: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """K and P in u = -Kx and J = x'Px, for dx/dt = Ax + Bu and the cost x'Qx + u'Ru."""
    A, B, Q, R = _matrices(A, B, Q, R)
    P = scipy.linalg.solve_continuous_are(A - discount / 2 * np.eye(len(A)), B, Q, R)
    return np.linalg.solve(R, B.T @ P), P


def sampled_riccati(A: Any, B: Any, Q: Any, R: Any, discount: float, period: float) -> tuple[np.ndarray, np.ndarray]:
    """The same for an input that is held for each period, with the cost integrated exactly."""
    F, G, W = _sampled(A, B, Q, R, discount, period)
    n = len(F)
    P = scipy.linalg.solve_discrete_are(F, G, W[:n, :n], W[n:, n:], s=W[:n, n:])
    return np.linalg.solve(W[n:, n:] + G.T @ P @ G, G.T @ P @ F + W[n:, :n]), P


def linear_cost(A: Any, B: Any, Q: Any, R: Any, discount: float, K: Any, period: float | None = None) -> float:
    """The mean cost of u = -Kx, held for `period` if given, from a standard normal state. May be infinite."""
    A, B, Q, R, K = _matrices(A, B, Q, R, K)
    if period is None:
        loop = A - B @ K - discount / 2 * np.eye(len(A))
        if np.linalg.eigvals(loop).real.max() >= 0:
            return np.inf
        return float(np.trace(scipy.linalg.solve_continuous_lyapunov(loop.T, -Q - K.T @ R @ K)))
    F, G, W = _sampled(A, B, Q, R, discount, period)
    loop, both = F - G @ K, np.vstack([np.eye(len(A)), -K])
    if np.abs(np.linalg.eigvals(loop)).max() >= 1:
        return np.inf
    return float(np.trace(scipy.linalg.solve_discrete_lyapunov(loop.T, both.T @ W @ both)))


def cubic_costate(discount: float, reach: float = 4.0) -> Callable[[np.ndarray], np.ndarray]:
    """J' for the paper's example IV-A, from the derivative of its HJB equation. The policy is -J'."""
    slope, first = (np.sqrt(discount**2 + 4) - discount) / 2, 1e-6
    solution = scipy.integrate.solve_ivp(
        lambda x, p: (x - (3 * x**2 + discount) * p) / (p + x**3),
        (first, reach),
        [slope * first],
        rtol=1e-11,
        atol=1e-14,
        dense_output=True,
    )
    return lambda x: np.sign(x) * solution.sol(np.maximum(np.abs(x), first).ravel())[0].reshape(np.shape(x))


def mean_field_gains(a: Any, b: Any, discount: float) -> np.ndarray:
    """(k_x, k_z) for each agent of example IV-C, in the limit of many agents with the mass held constant."""
    a, b = np.asarray(a), np.asarray(b)
    decay = discount - 2 * a
    P = 2 / (decay + np.sqrt(decay**2 + 4 * b**2))
    return np.stack([b * P, -b / (discount - a + b**2 * P)], -1)


def value_iteration(transitions: np.ndarray, costs: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """J and the best input of a chain with `transitions[u, x, next]` and expected step costs `costs[u, x]`."""
    value = np.zeros(costs.shape[1])
    for _ in range(int(np.log(1e-13) / np.log(factor)) + 1):
        table = costs + factor * transitions @ value
        value = table.min(0)
    return value, table.argmin(0)


def _matrices(*values: Any) -> list[np.ndarray]:
    return [np.array(np.asarray(each), dtype=float, ndmin=2) for each in values]


def _sampled(A: Any, B: Any, Q: Any, R: Any, discount: float, period: float) -> tuple[np.ndarray, ...]:
    """The discounted transition of one period and its cost in (x, u), by Van Loan's block exponential."""
    A, B, Q, R = _matrices(A, B, Q, R)
    n, size = len(A), len(A) + len(R)
    joint = np.block([[A, B], [np.zeros((size - n, size))]]) - discount / 2 * np.eye(size)
    block = scipy.linalg.expm(period * np.block([[-joint.T, scipy.linalg.block_diag(Q, R)], [0 * joint, joint]]))
    flow = block[size:, size:]
    W = flow.T @ block[:size, size:]
    return flow[:n, :n], flow[:n, n:], (W + W.T) / 2
