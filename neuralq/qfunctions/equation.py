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
            rows = ", ".join(f"[{', '.join(map(str, C[i : i + len(b)]))}]" for i in range(0, len(C), len(b)))
            told = f"# ({', '.join(inputs)}) minimises _b'u + u'_C u/2 within the limits."
            return _whole(domain, [f"_b = [{', '.join(map(str, b))}]", f"_C = [{rows}]", told, footnote], digits)
        sums = [f"-({b[0]}) / ({C[0]})"]
    return _whole(domain, [*_limited(domain, list(map(str, sums)), curvature[0], digits), footnote], digits)


def move_equation(domain: MoveDomain, gains: Tensor, curvature: Tensor, digits: int) -> str:
    """For a move of `gains` times the state's departure from its origin."""
    memory, names, gains = domain.memory, domain.written(digits)[0], gains.clone()
    terms = list(map(written_departure, names, domain.cost.origin.tolist()))
    for i, aim in zip(memory.tracked, names[memory.aims], strict=True):
        terms[i] = f"({names[i]} - {aim})"
    gains[:, memory.aims] = 0
    pairs = zip(names[memory.last_input], gains.tolist(), strict=True)
    sums = [f"{last} + ({written_sum(each, terms, digits)})" for last, each in pairs]
    return _whole(domain, _limited(domain, sums, curvature, digits), digits)


def _limited(domain: Domain, sums: list[str], curvature: Tensor, digits: int) -> list[str]:
    """From the free minimiser to that within the limits and rates, as `box_qp` finds it."""
    names, box = (
        [domain.typed[name] for name in domain.signals.inputs],
        domain.problem.box(domain.signals.inputs, domain.period),
    )

    def clipped(i: int, text: str) -> str:
        name, (low, high, most) = names[i], (each[i] for each in box)
        if most < math.inf:
            text = f"clip({text}, {name}[-1] - {most:.8g}, {name}[-1] + {most:.8g})"
        if high - low < math.inf:
            return f"clip({text}, {low:.12g}, {high:.12g})"
        return (
            f"max({text}, {low:.12g})" if low > -math.inf else f"min({text}, {high:.12g})" if high < math.inf else text
        )

    lines = [f"{name} = {clipped(i, sums[i])}" for i, name in enumerate(names)]
    if len(names) == 1 or not (domain.problem.limits or domain.problem.rates):
        return lines
    if len(names) > 2:
        return [*lines, "# Where one input is at a limit, the controller also adjusts the others."]
    (a, b), (pull, push) = names, (-curvature[0, 1] / curvature.diagonal()).tolist()
    return [
        *(f"_{name}_free = {text}" for name, text in zip(names, sums, strict=True)),
        f"{b} = " + clipped(1, f"_{b}_free + ({push:.{digits}g})*({clipped(0, f'_{a}_free')} - _{a}_free)"),
        f"{a} = " + clipped(0, f"_{a}_free + ({pull:.{digits}g})*({b} - _{b}_free)"),
    ]


def _whole(domain: Domain, lines: list[str], digits: int) -> str:
    """A filter's slow poles need more digits than a gain does."""
    legend = "# name[-k] is that value k rows earlier." * bool(domain.memory.depth)
    aliases = [f"# {typed} is {name!r}." for name, typed in domain.typed.items() if typed != name]
    return "\n".join(filter(None, [*domain.written(digits + 4)[1], *lines, legend, *aliases]))


def _sample(q: "LinearQ") -> Tensor:
    """States about the data's centre."""
    domain, n = q.domain, len(q.domain.low)
    middle, reach = domain.scaling.centre.clone(), torch.ones_like(domain.scaling.centre)
    reach[n:] /= domain.scaling.matrix[n:].norm(dim=1)
    middle[:n], reach[:n] = (domain.low + domain.high) / 2, (domain.high - domain.low) / 4
    draws = torch.rand(4 * q.gain_part.stop + 16, len(middle), generator=torch.Generator().manual_seed(0))
    return middle + reach * (2 * draws.to(middle) - 1)
