"""The policy of a linear-basis Q-function, written out in the recording's names."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from neuralq.problem.minimiser import BoxDependence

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
        terms = zip(
            (shares / sizes).tolist(), shares.abs() > 10.0 ** -(digits + 1) * shares.abs().max(), names, strict=True
        )
        text = " + ".join(f"{weight:.{digits}g}{'*' * bool(name)}{name}" for weight, shown, name in terms if shown)
        return text.replace("+ -", "- ") or "0"

    sums = [written(column) for column in dependence.policy(limited=False).T]
    if not all(sums):
        # H's slope b and curvature C in the inputs' own units.
        curvature = (dependence.curvature / domain.inputs.scale / domain.inputs.scale[:, None]).expand(len(x), -1, -1)
        slope = dependence.slope / domain.inputs.scale - curvature @ domain.inputs.centre
        b, C = [written(each) for each in slope.T], [written(each) for each in curvature.flatten(1).T]
        if not all(b + C):
            return f"{', '.join(inputs)} = the minimiser of H, whose curvature in the input varies with the state"
        if len(inputs) > 1:
            return f"({', '.join(inputs)}) minimises b'u + u'Cu/2 within the limits, for\nb = {b}\nC = {C}"
        sums = [f"-({b[0]}) / ({C[0]})"]
    lines = []
    for name, text in zip(inputs, sums, strict=True):
        low, high = q.problem.limits.get(name, (None, None))
        lines.append(f"{name} = {text}" if low is None else f"{name} = clip({text}, {low:g}, {high:g})")
    if domain.inputs.limited and len(inputs) > 1:
        lines.append("(Where one input is at a limit, the controller also adjusts the others.)")
    return "\n".join(filter(None, [*lines, footnote]))


def _sample(q: "LinearQ") -> Tensor:
    """States about the data's centre."""
    domain, n = q.domain, len(q.domain.low)
    middle, reach = domain.scaling.centre.clone(), torch.ones_like(domain.scaling.centre)
    middle[:n], reach[:n] = (domain.low + domain.high) / 2, (domain.high - domain.low) / 4
    draws = torch.rand(4 * q.gain_part.stop + 16, len(middle), generator=torch.Generator().manual_seed(0))
    return middle + reach * (2 * draws.to(middle) - 1)
