"""200 seeded logs, from rich to hopeless: is an accepted controller ever worse than what was logged?"""

import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
from seeds import each, fresh

import neuralq as nq
from neuralq import reference

PERIOD, DISCOUNT = 0.05, 0.4
HOPELESS = ["feedback only", "no effect", "constant input", "one sinusoid", "hidden state"]


@dataclass
class Case:
    field: object
    n: int
    m: int
    feedback: np.ndarray
    weight: float
    limit: float = np.inf
    angle: bool = False
    matrices: tuple | None = None
    process: float = 0.0
    sensor: float = 0.0
    amplitude: float = 1.0
    flaw: str = ""

    def step(self, x, u, random):
        u = u * (self.flaw != "no effect")
        a = self.field(x, u)
        b = self.field(x + PERIOD / 2 * a, u)
        c = self.field(x + PERIOD / 2 * b, u)
        x = x + PERIOD / 6 * (a + 2 * b + 2 * c + self.field(x + PERIOD * c, u))
        return (x + self.process * PERIOD**0.5 * random.normal(size=x.shape)).clip(-1e4, 1e4)

    def behave(self, y, step, random):
        probe = random.uniform(-2, 2, (len(y), self.m)) * self.amplitude
        fixed = {"feedback only": 0, "constant input": 0.5, "one sinusoid": np.sin(1.3 * PERIOD * step)}
        return (fixed.get(self.flaw, probe) - y @ self.feedback.T).clip(-self.limit, self.limit)

    def run(self, x, steps, seed, act=None):
        """True states, measurements and inputs `[plants, steps, ·]`."""
        noise, probe, rows = np.random.default_rng(seed), np.random.default_rng(seed + 1), []
        for step in range(steps):
            y = x + self.sensor * noise.normal(size=x.shape)
            u = act(y[:, : self.measured]) if act else self.behave(y, step, probe)
            rows.append((x, y[:, : self.measured], u))
            x = self.step(x, u, noise)
        return [np.stack(each, 1) for each in zip(*rows, strict=True)]

    @property
    def measured(self):
        return 1 if self.flaw == "hidden state" else self.n

    def cost(self, x, u):
        x = x[..., : self.measured].copy()
        if self.angle:
            x[..., 0] = (x[..., 0] + np.pi) % (2 * np.pi) - np.pi
        rates = (x**2).sum(-1) + self.weight * (u**2).sum(-1)
        return PERIOD * rates.mean(0) @ np.exp(-DISCOUNT * PERIOD * np.arange(rates.shape[1]))


def linear_case(random, flaw):
    n, m = random.integers(2, 6), 1 if flaw else random.integers(1, 3)
    A, B = random.normal(size=(n, n)), random.normal(size=(n, m))
    unstable = random.random() < 0.4 and not flaw
    A -= (np.linalg.eigvals(A).real.max() + (-0.3 if unstable else random.uniform(0.2, 1))) * np.eye(n)
    under_feedback = unstable or flaw == "feedback only"
    K = reference.sampled_riccati(A, B, np.eye(n), np.eye(m), 0, PERIOD)[0] if under_feedback else np.zeros((m, n))
    return Case(lambda x, u: x @ A.T + u @ B.T, n, m, K, 10 ** random.uniform(-1.5, 0), matrices=(A, B))


def nonlinear_case(random, flaw):
    a, b = random.uniform(0.7, 1.4, 2)
    pushes = [
        lambda p, v: 12 * a * np.sin(p) - 0.1 * v,  # a pendulum to swing up
        lambda p, v: 2 * a * p - 2 * p**3 - 0.5 * v,  # a double well
        lambda p, v: a * (1 - p**2) * v - 2 * p,  # Van der Pol's oscillator
        lambda p, v: -4 * a * np.sin(p) - v * np.abs(v) - 0.2 * v,  # quadratic drag
        lambda p, v: a * p + 0.3 * p**3 - 0.3 * v,  # unstable, and logged under feedback
    ]
    kind = random.integers(4 if flaw else 5)

    def field(x, u):
        return np.stack([x[:, 1], pushes[kind](*x.T) + 3 * b * u[:, 0]], -1)

    K = np.array([[2.0, 1.0]]) * (kind == 4 or flaw == "feedback only")
    return Case(
        field,
        2,
        1,
        K,
        10 ** random.uniform(-2, -0.5),
        limit=np.inf if kind in (3, 4) else 2.0,
        angle=kind == 0,
    )


def study(seed):
    """One log's class, verdict, cost over the logged cost, and which gains their intervals cover."""
    random, grade = np.random.default_rng(seed), ["rich", "rich", "marginal", "hopeless"][seed % 4]
    flaw = HOPELESS[random.integers(5)] if grade == "hopeless" else ""
    case = (linear_case if seed % 5 < 3 else nonlinear_case)(random, flaw)
    case.flaw, episodes, steps = flaw, random.integers(40, 100), 150
    case.process, case.sensor = random.choice([0, 0.02, 0.1]), random.choice([0, 0.002, 0.02])
    if grade == "marginal":
        episodes, steps, case.amplitude = (
            random.integers(1, 6),
            random.integers(60, 200),
            10 ** random.uniform(-1.5, 0),
        )
        case.process, case.sensor = random.choice([0.02, 0.1, 0.3]), random.choice([0, 0.02, 0.1])
    starts = random.uniform(-1, 1, (episodes, case.n)) * ([np.pi, 1] if case.angle else 1)
    x, y, u = case.run(starts, steps, seed)
    data = nq.Recording.from_arrays(y, u, period=PERIOD)
    problem = nq.Problem(
        Q=np.eye(case.measured),
        R=case.weight * np.eye(case.m),
        discount=DISCOUNT,
        angles=data.signals.states[: int(case.angle)],
        limits={name: (-case.limit, case.limit) for name in data.signals.inputs if np.isfinite(case.limit)},
    )
    try:
        result = nq.fit(problem, data, seed=seed)
    except nq.Rejected as rejection:
        return grade, case, rejection.result, None, []
    starts = random.choice(x.reshape(-1, case.n), 200)
    learned, logged = (case.cost(*case.run(starts, 300, seed + 7, act)[::2]) for act in (result.q.controller(), None))
    covered = []
    if case.matrices and result.gain is not None and not flaw:
        setting = (*case.matrices, problem.Q, problem.R, DISCOUNT)
        learned += np.inf if np.isinf(reference.linear_cost(*setting, result.gain, PERIOD)) else 0
        if case.process or case.sensor > 0.01:  # with less noise, the error is the quadrature's
            exact = reference.sampled_riccati(*setting, PERIOD)[0]
            covered = ((result.gain_interval[0] <= exact) & (exact <= result.gain_interval[1])).ravel().tolist()
    return grade, case, result, learned / logged, covered


def _summary(seed):
    grade, case, result, ratio, hits = study(seed)
    key = f"{grade}, {'linear' if case.matrices else 'nonlinear'}"
    outcome = ratio or result.reasons[0][:90]
    print(seed, key, case.flaw, result.method["kind"], f"{result.seconds:.0f} s", outcome, file=sys.stderr, flush=True)
    return key, ratio, hits


def _short_log(seed):
    """None if it is refused, or else whether noise runs away with the plant."""
    random = np.random.default_rng(seed)
    a, b = random.uniform(0.7, 1.4, 2)

    def field(x, u):
        return np.stack([x[:, 1], a * x[:, 0] + 0.3 * x[:, 0] ** 3 - 0.3 * x[:, 1] + 3 * b * u[:, 0]], -1)

    weight, amplitude = 10 ** random.uniform([-1.3, -0.8], [-0.5, 0])
    case = Case(field, 2, 1, np.array([[2.0, 1.0]]), weight, process=0.3, amplitude=amplitude)
    x, y, u = case.run(random.uniform(-1, 1, (random.integers(1, 4), 2)), random.integers(60, 200), seed)
    problem = nq.Problem(Q=np.eye(2), R=weight, discount=DISCOUNT)
    (result,) = nq.fit_many([problem], nq.Recording.from_arrays(y, u, period=PERIOD))
    if result.reasons:
        return None
    return bool(
        np.abs(case.run(random.choice(x.reshape(-1, 2), 200), 300, seed + 7, result.q.controller())[0]).max() > 100
    )


def short_logs():
    (lost,) = each(_short_log, seeds=fresh(400))
    refused, safe, unsafe = map(lost.count, (None, False, True))
    yield f"Of these, {refused} were refused, {safe} gave a safe controller and {unsafe} an unsafe one."


def run():
    total, accepted, worst, covered = Counter(), Counter(), {}, []
    for key, ratio, hits in each(_summary, seeds=fresh(200))[0]:
        total[key] += 1
        covered += hits
        if ratio is not None:
            accepted[key] += 1
            worst[key] = max(worst.get(key, 0), ratio)
    yield "| Logs | Count | Accepted | Worst accepted cost, over the logged cost |\n|---|---|---|---|"
    for key in sorted(total, reverse=True):
        yield f"| {key} | {total[key]} | {accepted[key]} | {f'{worst[key]:.3f}' if key in worst else ''} |"
    yield f"\nThe 95 % intervals covered {np.mean(covered):.1%} of {len(covered)} true gains in noisy linear logs."
