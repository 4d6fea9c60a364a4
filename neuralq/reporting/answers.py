"""What the controller and its rivals do on the witness and its siblings, after a step in a set point or a load."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.checks.evidence import Scene
from neuralq.data.motion import state_change
from neuralq.plants.rollout import roll_out
from neuralq.reporting.laws import LAGS, Recursion
from neuralq.surrogates.surrogate import Surrogate

_STEP = 0.05  # of the log's range
_LOAD = 0.3  # of the input's logged spread
_SHOWN = 2  # steps of each sort
_CHUNK, _LONGEST = 25, 500  # rows
_STILL = 0.02  # of a run's whole motion, in its last third


@dataclass(frozen=True)
class Answer:
    """A step of this `size` in the set point of a measurement, or in the load at an input.

    Attributes:
        signals: `[rows, models, controllers, ·]`, the measurements and then the inputs. The learned one is first.
        wanted: each measurement's set point or rest.
        rest: the signals before the step.
    """

    signal: int
    size: float
    signals: Tensor
    wanted: Tensor
    rest: Tensor


def answers(scene: Scene, model: Surrogate, rivals: list[Recursion]) -> list[Answer]:
    """With no set point to move, the plant begins that far from where the loop rests."""
    feedback, n, m, models = scene.feedback, model.n, len(model.signals.inputs), len(model.witness)
    domain, (y, u, upsets) = (
        feedback.q.domain,
        (scene.level if scene.tracked else _rest(scene, model)).tensor_split([n, n + m]),
    )
    stepped = [*scene.watched[:_SHOWN], *range(n, n + m)[:_SHOWN]]
    sizes = torch.cat([_STEP * model.width, _LOAD * model.spread[-len(model.inputs) :][:m]])
    raised, load = torch.diag(sizes)[stepped].tensor_split([n], 1)
    wanted, lowest, highest, most = (
        y + raised * bool(scene.tracked),
        *u.new_tensor(domain.problem.box(model.signals.inputs, model.period)),
    )
    began, u, runs = wanted - raised, u.clamp(lowest, highest), len(stepped)
    driving = torch.cat([u, upsets]).expand(models, runs * (1 + len(rivals)), -1)
    rest = model.rest_state(y[None], driving[0, :1]).expand(models, 1, -1)
    drift = model.advance(rest, driving[:, :1], model.witness) - rest
    x = model.rest_state(began.repeat(1 + len(rivals), 1), driving[0]).expand(models, -1, -1)
    given, loads = torch.cat([wanted[:, scene.tracked], upsets.expand(runs, -1)], 1), load.repeat(1 + len(rivals), 1)
    pending, last = [u.new_zeros(LAGS, runs, m) for _ in rivals], [0 * load for _ in rivals]
    reach = 1e3 * model.spread[: x.shape[-1]]

    def reading(x: Tensor) -> Tensor:
        return torch.cat([x[:, :runs, :n], given.expand(models, -1, -1)], -1).to(domain.low)

    def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The rivals run on the estimate alone."""
        own, kept = feedback.forward(reading(x), kept)
        for i, (rival, seen) in enumerate(zip(rivals, x[0, runs:, :n].split(runs), strict=False)):
            bounds = (lowest - u).maximum(last[i] - most), (highest - u).minimum(last[i] + most)
            last[i], pending[i] = rival.step(seen - began, raised, pending[i], *bounds)
        return torch.cat([own.double(), *((u + each).expand(models, -1, -1) for each in last)], 1), kept

    def advance(x: Tensor, inputs: Tensor) -> Tensor:
        after = model.advance(x, torch.cat([inputs + loads, driving[..., m:]], -1), model.witness) - drift
        return after.nan_to_num(1e300).clamp(rest - reach, rest + reach)

    kept, signals = feedback.at_rest(reading(x), driving[:, :runs, :m].to(domain.low)), x.new_zeros(0)
    while len(signals) < _LONGEST and not _has_settled(signals, scene.watched, runs, model.dead_time()):
        path, inputs, kept = roll_out(law, advance, x, kept, _CHUNK)
        x, signals = path[-1], torch.cat([signals, torch.cat([path[:-1, ..., :n], inputs], -1)])
    signals[..., :n] = y + state_change(y, signals[..., :n], model.is_angle)
    by_step = signals.unflatten(2, (-1, runs)).unbind(3)
    parts = zip(stepped, by_step, wanted, torch.cat([began, u.expand(runs, -1)], 1), strict=True)
    return [Answer(each, float(sizes[each]), *others) for each, *others in parts]


def _rest(scene: Scene, model: Surrogate) -> Tensor:
    """A charge on the input draws the loop away from the goal. One that runs away is shown from the goal."""
    feedback, n, like = scene.feedback, model.n, scene.feedback.q.domain.low
    y, u, upsets = scene.level[None].tensor_split([n, n + len(model.signals.inputs)], 1)

    def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        u, kept = feedback.forward(torch.cat([x[:, :n], upsets], 1).to(like), kept)
        return torch.cat([u.double(), upsets], 1), kept

    x, kept = (
        model.rest_state(y, scene.level[None, n:]),
        feedback.at_rest(torch.cat([y, upsets], 1).to(like), u.to(like)),
    )
    for number in range(_LONGEST // (2 * _CHUNK)):
        path, inputs, kept = roll_out(law, lambda x, u: model.advance(x, u, model.witness[0]), x, kept, _CHUNK)
        x, moved = path[-1], (path.amax(0) - path.amin(0))[:, :n] / model.width
        if number * _CHUNK > model.dead_time() and moved.max() < _STILL * _STEP / 10:
            break
    is_near = (state_change(y, x[:, :n], model.is_angle).abs() <= model.width).all()
    return torch.cat([x[0, :n], inputs.mean(0)[0]]) if is_near else scene.level


def _has_settled(signals: Tensor, watched: list[int], runs: int, dead_time: int) -> bool:
    if len(signals) < 2 * _CHUNK + 4 * dead_time:
        return False
    y = signals[:, 0, :runs, watched]
    late, whole = (each.amax(0) - each.amin(0) for each in (y[2 * len(y) // 3 :], y))
    return bool((late.amax(-1) <= _STILL * whole.amax(-1)).all())
