"""From a result to one HTML file that needs no network."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch

from neuralq import __version__
from neuralq.checks.evidence import Scene
from neuralq.checks.loop import worst_margins
from neuralq.data.regression import FOLDS
from neuralq.errors import InputError
from neuralq.files import write_atomically
from neuralq.pipeline.result import Result
from neuralq.reporting import charts
from neuralq.reporting.advice import Advice, advise
from neuralq.reporting.answers import Answer, answers
from neuralq.reporting.charts import Chart
from neuralq.reporting.laws import Recursion, logged_law
from neuralq.reporting.pid import FILTER, best_pids, recursion
from neuralq.reporting.replay import replay
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.robustness import Integrating, Robustness, largest_gain
from neuralq.threads import threads_for
from neuralq.tracking.design import USUAL_PEAK

_MOST_CHARTS = 4  # of measurements, in one part of the page
_STRETCHES = 5


def write_report(result: Result, path: str | PathLike[str], *, labels: Mapping[str, str] | None = None) -> list[Path]:
    """Write the report on a result, accepted or rejected, and return the files written.

    Where more data would settle a rejection, the excitation goes beside it: `report-excitation.csv` for `report.html`.

    Args:
        labels: what to call signals in the charts, such as `{"T": "Oven (°C)"}`.
    """
    path = Path(path)
    if not isinstance(result, Result) or result.evidence is None:
        raise InputError("nq.write_report takes the Result of a fit or of nq.assess. For a rejection, error.result.")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, but its name is {path.name}. Give one that ends in .html.")
    evidence, table = result.evidence, path.with_name(f"{path.stem}-excitation.csv")
    advice = advise(evidence, result.q.domain, result.samples) if result.reasons else None
    facts = {"result": result, "version": __version__, "advice": advice, "table": table.name, "size": charts}
    facts |= {"period": result.q.domain.period, "advised": advice and _advised(advice)}
    if evidence.found is not None:
        with torch.inference_mode(), threads_for(0):
            facts |= _Parts(evidence.found, labels or {}).of(evidence.scene)
    pages = jinja2.Environment(loader=jinja2.PackageLoader("neuralq.reporting"), autoescape=True, trim_blocks=True)
    pages.filters["figure"] = _figure
    if advice:
        write_atomically(table, advice.csv())
    write_atomically(path, pages.get_template("report.html.jinja").render(facts).encode())
    return [path, table] if advice else [path]


class _Parts:
    """What the surrogate has to show, as the template takes it."""

    def __init__(self, found: Identified, labels: Mapping[str, str]) -> None:
        self.found, self.model = found, found.surrogate
        self.names = [labels.get(name, name) for name in [*self.model.states, *self.model.inputs]]
        self.n, self.m, self.period = self.model.n, len(self.model.signals.inputs), self.model.period

    def of(self, scene: Scene | None) -> dict[str, Any]:
        facts: dict[str, Any] = {"model": self.model}
        facts["inputs"] = zip(self.names[self.n :], *self.found.logged.inputs.aminmax(dim=0), strict=True)
        if scene is None:  # a surrogate of a log that was refused may fit the feedback in place of the plant
            return facts
        rivals, described = self._rivals(scene)
        steps = [self._step(each, scene, list(rivals)) for each in answers(scene, self.model, list(rivals.values()))]
        return facts | described | {"rivals": list(rivals), "steps": steps} | self._margins(scene) | self._replayed()

    def _rivals(self, scene: Scene) -> tuple[dict[str, Recursion], dict[str, Any]]:
        """Each is shown only if its loop is stable on the surrogate."""
        if not scene.loops:
            return {}, {}
        model, along, rivals = self.model, scene.loops[: scene.along], {}
        juries = [along[i].jury for i in sorted({0, len(along) // 2, len(along) - 1})]
        peak = scene.feedback.q.problem.peak_sensitivity or USUAL_PEAK
        pids = best_pids(juries, scene.watched, model.scatter.norm(dim=0).hypot(model.sensor), peak)
        if pids:
            rivals["pid"] = recursion(pids, self.n, self.m)
        if logged := logged_law(self.found):
            heard = Robustness(juries[len(juries) // 2], logged.linear())
            rivals |= {"logged": logged} if heard.growth <= 3 / model.rows else {}
        rows = [
            (
                self.names[each.output],
                self.names[self.n + each.input],
                each.gain,
                each.integral * self.period,
                derivative,
            )
            for each in pids
            for derivative in [each.derivative * self.period * (each.derivative > 0.01)]
        ]
        margins = {
            name: worst_margins([Integrating(each, law.linear()) for each in juries], self.period)
            for name, law in rivals.items()
        }
        return rivals, {"pids": rows, "pid_peak": peak, "filter": FILTER, "rival_margins": margins}

    def _step(self, answer: Answer, scene: Scene, rivals: list[str]) -> dict[str, Any]:
        problem, signals, drawn = scene.feedback.q.problem, answer.signals, []
        own = [*self.model.states, *self.model.inputs]
        guarded = [i for i in range(self.n) if own[i] in problem.limits]
        before = answer.rest.expand(2 + len(signals) // 25, *signals.shape[1:])
        time = self.period * np.arange(-len(before), len(signals))
        shown = [*dict.fromkeys([*scene.watched, *guarded])][:_MOST_CHARTS]
        for i in [*shown, *range(self.n, self.n + self.m)[:2]]:
            chart, values = Chart(self.names[i], time, "time"), torch.cat([before[..., i], signals[..., i]])
            band, reach = _band(values[:, :, 0].T), 5 * float(values[:, 0, 0].max() - values[:, 0, 0].min())
            chart.add("band", band, fit=bool(np.ptp(band) <= reach))
            for style, each in zip(rivals, values[:, 0, 1:].T, strict=True):
                chart.add(style, each, fit=bool(each.max() - each.min() <= 3 * reach))
            for limit in filter(math.isfinite, problem.limits.get(own[i], ())):
                chart.add("limit", limit, fit=False)
            if i in scene.watched:
                chart.add("wanted", answer.wanted[i])
            drawn.append(chart.add("learned", values[:, 0, 0]).drawn())
        first = answer.signal if answer.signal < self.n else scene.watched[0]
        errors = self.period * (signals[:, 0, :, first] - answer.wanted[first]).abs().sum(0)
        sort = "load" if answer.signal >= self.n else "setpoint" if scene.tracked else "goal"
        facts = {"sort": sort, "name": self.names[answer.signal], "size": answer.size, "charts": drawn}
        return facts | {
            "judged": self.names[first],
            "errors": dict(zip(["learned", *rivals], errors.tolist(), strict=True)),
        }

    def _margins(self, scene: Scene) -> dict[str, Any]:
        if not scene.loops:
            return {}
        worst, points = max(scene.loops, key=lambda each: each.peak), []
        speeds = worst.jury.frequencies.numpy() / self.period
        peaks, gain, phase = (
            Chart(title, speeds, "radians per unit of time", log_x=True, log_y=title != "Loop phase, degrees")
            for title in ("Sensitivity", "Loop gain", "Loop phase, degrees")
        )
        peaks.add("band", _band(largest_gain(worst.sensitivity), math.sqrt(FOLDS - 1)).clip(1e-30), fit=False)
        for loop in sorted(scene.loops, key=lambda each: each is worst):
            style, opened = "learned" if loop is worst else "other", loop.opened()
            peaks.add(style, _within(largest_gain(loop.sensitivity[0]).numpy(), 0.02, 100))
            turned = np.degrees(np.unwrap(np.angle(opened)))
            crossing = np.abs(np.log(np.abs(opened) + 1e-300)).argmin(1)
            turned -= 360 * np.ceil(turned[np.arange(self.m), crossing] / 360)[:, None]
            for size, angle in zip(np.abs(opened)[:2], turned, strict=False):
                gain.add(style, _within(size, 0.01, 100))
                phase.add(style, _within(angle, -450, 90))
        for loop in scene.loops:
            level = loop.jury.plant.origin
            where = [(self.names[i], float(level[i])) for i in scene.watched[:2]]
            where += [(self.names[self.n + i], float(level[i - self.m])) for i in range(min(self.m, 2))]
            points.append((where, loop.margins(self.period), loop is worst))
        guides = [(peaks, 1), (gain, 1), (phase, -180)]
        return {"points": points, "responses": [chart.add("wanted", level).drawn() for chart, level in guides]}

    def _replayed(self) -> dict[str, Any]:
        if (found := replay(self.found)) is None:
            return {}
        length, count = found.logged.shape[:2]
        picks, drawn = torch.linspace(0, count - 1, min(count, _STRETCHES)).long(), []
        logged, simulated = (
            torch.cat([each, math.nan * each[: 1 + length // 10]])[:, picks].transpose(0, 1).flatten(0, 1)
            for each in (found.logged, found.simulated)
        )
        for i, name in enumerate(self.names[: min(self.n, _MOST_CHARTS)]):
            chart = Chart(name, self.period * np.arange(len(logged)), "time, with the stretches end to end")
            drawn.append(chart.add("measured", logged[:, i]).add("learned", simulated[:, i], fit=False).drawn())
        errors = list(zip(self.names, *(each.tolist() for each in found.errors), strict=False))
        facts = {"charts": drawn, "errors": errors, "count": count, "span": (length - 1) * self.period}
        return {"replay": facts | {"is_smoothed": not torch.equal(self.found.rows.states, self.found.logged.states)}}


def _band(models: torch.Tensor, stretch: float = 1.0) -> np.ndarray:
    """Two standard errors to each side of the estimate, which is the first."""
    error = stretch * (models[1:] - models[0]).square().mean(0).sqrt().nan_to_num(1e30)
    return torch.stack([models[0] - 2 * error, models[0] + 2 * error]).numpy()


def _within(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.where((values > low) & (values < high), values, np.nan)


def _advised(advice: Advice) -> list[dict[str, Any]]:
    levels = advice.levels[: 30 * advice.dwell]
    time = advice.period * np.arange(len(levels))
    pairs = zip(advice.names[:2], levels.T, strict=False)
    return [Chart(f"{name}: how it begins", time, "time").add("learned", each).drawn() for name, each in pairs]


def _figure(value: Any, digits: int = 3) -> str:
    if value is None:
        return "–"
    return f"{float(value):,.0f}" if 10**digits <= abs(value) < 1e9 else f"{float(value):.{digits}g}"
