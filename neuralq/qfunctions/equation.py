"""A controller with a linear basis, written out in the recording's names."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from neuralq.problem.minimiser import BoxDependence
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.writing import written_departure, written_sum

if TYPE_CHECKING:
    from neuralq.qfunctions.linear import LinearQ


@torch.no_grad()
def policy_equation(q: "LinearQ", digits: int) -> str:
    domain, inputs = q.domain, q.domain.actions
    x = _sample(q)
    names, columns, footnote = q.basis.written(x, domain, q.gain_part)
    columns = columns.double().cpu()
    dependence = q.dependence(x)
    if not isinstance(dependence, BoxDependence):
        return f"{', '.join(inputs)} = the choice with the least H, from a table of {len(domain.inputs.choices)}"

    def written(values: Tensor) -> str | None:
        """As a sum of the terms, if it is one."""
        sizes = columns.norm(dim=0).clamp(min=1e-300)
        shares = torch.linalg.lstsq(columns / sizes, values.double().cpu()[:, None], driver="gelsd").solution[:, 0]
        if ((columns / sizes) @ shares - values.cpu()).norm() > 1e-5 * values.norm():
            return None
        shown = shares.abs() > 10.0 ** -(digits + 1) * shares.abs().max()
        return written_sum((shares / sizes * shown).tolist(), names, digits)

    # H's slope b and curvature C in the inputs' own units.
    curvature = (dependence.curvature / domain.inputs.scale / domain.inputs.scale[:, None]).expand(len(x), -1, -1)
    sums = [written(column) for column in dependence.policy(limited=False).T]
    if not all(sums):
        slope = dependence.slope / domain.inputs.scale - curvature @ domain.inputs.centre
        b, C = [written(each) for each in slope.T], [written(each) for each in curvature.flatten(1).T]
        if not all(b + C):
            return f"{', '.join(inputs)} = the minimiser of H, whose curvature in the input varies with the state"
        if len(inputs) > 1:
            return f"({', '.join(inputs)}) minimises b'u + u'Cu/2 within the limits, for\nb = {b}\nC = {C}"
        sums = [f"-({b[0]}) / ({C[0]})"]
    bounds = {name: (f"{low:.12g}", f"{high:.12g}") for name, (low, high) in q.problem.limits.items()}
    lines = _limited(dict(zip(inputs, map(str, sums), strict=True)), bounds, curvature[0], digits)
    return _whole(domain, [*lines, footnote], digits)


def move_equation(domain: MoveDomain, gains: Tensor, curvature: Tensor, digits: int) -> str:
    """For a move of `gains` times the state's departure from its origin."""
    memory, names, gains, bounds = domain.memory, domain.written(digits)[0], gains.clone(), {}
    terms = list(map(written_departure, names, domain.cost.origin.tolist()))
    for i, aim in zip(memory.tracked, names[memory.aims], strict=True):
        terms[i] = f"({names[i]} - {aim})"
    gains[:, memory.aims] = 0
    sums = {
        name: f"{name}[-1] + ({written_sum(each, terms, digits)})"
        for name, each in zip(domain.signals.inputs, gains.tolist(), strict=True)
    }
    for name, (low, high, most) in zip(sums, domain.box.T.tolist(), strict=True):
        if most < math.inf:
            bounds[name] = f"max({low:.12g}, {name}[-1] - {most:.8g})", f"min({high:.12g}, {name}[-1] + {most:.8g})"
        elif name in domain.problem.limits:
            bounds[name] = f"{low:.12g}", f"{high:.12g}"
    return _whole(domain, _limited(sums, bounds, curvature, digits), digits)


def _limited(sums: dict[str, str], bounds: dict[str, tuple[str, str]], curvature: Tensor, digits: int) -> list[str]:
    """From the free minimiser to that within the bounds, as `box_qp` finds it."""

    def clipped(name: str, text: str) -> str:
        return f"clip({text}, {', '.join(bounds[name])})" if name in bounds else text

    if len(sums) != 2 or not bounds:
        coupled = ["# Where one input is at a limit, the controller also adjusts the others."]
        return [f"{name} = {clipped(name, text)}" for name, text in sums.items()] + coupled * (
            len(sums) > 2 and bool(bounds)
        )
    (a, b), (pull, push) = sums, (-curvature[0, 1] / curvature.diagonal()).tolist()
    return [
        *(f"{name}_free = {text}" for name, text in sums.items()),
        f"{b} = " + clipped(b, f"{b}_free + ({push:.{digits}g})*({clipped(a, f'{a}_free')} - {a}_free)"),
        f"{a} = " + clipped(a, f"{a}_free + ({pull:.{digits}g})*({b} - {b}_free)"),
    ]


def _whole(domain: Domain, lines: list[str], digits: int) -> str:
    """A filter's slow poles need more digits than a gain does."""
    legend = "# name[-k] is that value k rows earlier." * bool(domain.memory.depth)
    return "\n".join(filter(None, [*domain.written(digits + 4)[1], *lines, legend]))


def _sample(q: "LinearQ") -> Tensor:
    """States about the data's centre."""
    domain, n = q.domain, len(q.domain.low)
    middle, reach = domain.scaling.centre.clone(), torch.ones_like(domain.scaling.centre)
    reach[n:] /= domain.scaling.matrix[n:].norm(dim=1)
    middle[:n], reach[:n] = (domain.low + domain.high) / 2, (domain.high - domain.low) / 4
    draws = torch.rand(4 * q.gain_part.stop + 16, len(middle), generator=torch.Generator().manual_seed(0))
    return middle + reach * (2 * draws.to(middle) - 1)
