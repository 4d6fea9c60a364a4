"""Which loops a controller of moves is made of, and what each must meet."""

import math
from dataclasses import replace
from functools import cached_property

from neuralq.tracking.plan import Loop, Plan, assemble
from neuralq.tracking.points import Point
from neuralq.tracking.reduction import tune_compactly
from neuralq.tracking.setting import Setting
from neuralq.tracking.tuning import Demands, Goal, Tuner, holding

USUAL_PEAK = 1.6
_TOLERATED_PEAK = 2.0  # for the observer, beside a cost of the user's
_GUARD_PEAK = 1.8
_JITTER, _JITTER_IN_RANGE = 0.2, 0.03  # the input's RMS answer to noise, over its logged spread and over its range
_CHATTER = 0.5  # the same for its move, over the largest allowed
_GUARD_CHATTER = 0.1  # of that: a bound that flickers clips the moves on one side, and holds the signal off its limit
_HORIZONS = 5  # in the log's length, where no discount is given
_MYOPIA = 0.1  # of the bandwidth: the same for a Q-function that is to be learned
_QUIET = 0.03  # of that answer to noise: a log cannot teach what a noisy observer's state is worth
# Of a guard, over its bandwidth. The model's errors must die out faster than it nears the limit.
_FORESIGHTS = (1.5, 3.0, 6.0, 12.0)
_GRAZING = 0.002  # the overshoot of a guard

Group = tuple[Point, list[Point]]  # where a loop is designed, and where else it must be sound


class TrackerDesigner(Setting):
    @property
    def can_schedule(self) -> bool:
        return len(self.points.along) > 1

    @cached_property
    def boldest(self) -> Plan:
        return self.plan(False, None)

    def plan(self, scheduled: bool, slack: float | None) -> Plan:
        """One loop for every operating point, or one for each knot. `slack` trades speed for robustness.

        With any slack, or under a schedule, each loop eases into its set point: its input then meets its limits less
        often, and does not leap across the knots.
        """
        return self._plan(scheduled, replace(self._demands, slack=slack or 1.0, eases=scheduled or slack is not None))

    @cached_property
    def plan_for_learning(self) -> Plan:
        """A quiet loop that eases, and looks only a few of its own time constants ahead, is far easier to learn."""
        demands = replace(self._demands, eases=True, jitter=_QUIET * self._demands.jitter)
        if math.isnan(self.problem.discount):
            bandwidth = _tuned((self.points.middle, []), self.goal, demands).bandwidth
            demands = replace(demands, exposure=max(demands.exposure, _MYOPIA * min(bandwidth, 0.5)))
        return self._plan(False, demands)

    def _plan(self, scheduled: bool, demands: Demands) -> Plan:
        along, variable = self.points.along, self.points.variable
        if scheduled:
            groups = [(along[i], along[max(0, i - 1) : i] + along[i + 1 : i + 2]) for i in range(0, len(along), 2)]
            for each in self.points.across:  # the nearest knot must cope with it
                min(groups, key=lambda group: abs(float((group[0].level - each.level)[variable])))[1].append(each)
            main = [_tuned(group, self.goal, demands) for group in groups]
        else:
            ranked = sorted(along, key=lambda each: float(self.response(each, 1 / self.model.pace).abs().norm()))
            centres = [ranked[i] for i in sorted({0, len(ranked) // 2, len(ranked) - 1})]
            rivals = [(centre, [each for each in self.points.all if each is not centre]) for centre in centres]
            tuned = [(_tuned(group, self.goal, demands), group) for group in rivals]
            best, group = min(tuned, key=lambda each: each[0].found.merit)
            main, groups = [best], [group]
        guards = [[self._guard(group, output, demands.slack) for group in groups] for output in self.guarded]
        return assemble(self, main, guards)

    def _guard(self, group: Group, output: int, slack: float) -> Loop:
        """It has its own observer. One that suits a gentle loop is noisy, and a guard on it would trip far too soon."""
        peak = self._demands.peak if self._demands.insists else _GUARD_PEAK
        demands = replace(self._demands, peak=peak, insists=False, charges_moves=False, kicks=False, slack=slack)
        demands = replace(demands, chatter=_GUARD_CHATTER * demands.chatter)
        bare = _tuned(group, holding(output, self.n, self.m), demands)
        for foresight in _FORESIGHTS:
            loop = _tuned(group, holding(output, self.n, self.m, foresight / bare.bandwidth), demands)
            if loop.law.overshoot(output, loop.rows) <= _GRAZING:
                break
        return loop

    @cached_property
    def _demands(self) -> Demands:
        problem, model, (lower, upper, moves) = self.problem, self.model, self.box / self.u
        exposure = problem.discount * model.period or 0.1 / model.rows
        return Demands(
            0.995 * (problem.peak_sensitivity or (_TOLERATED_PEAK if problem.states_cost else USUAL_PEAK)),
            problem.peak_sensitivity is not None,
            self.sensor,
            (_JITTER_IN_RANGE * (upper - lower)).clamp(max=_JITTER),
            _CHATTER * moves,
            moves,
            min(_HORIZONS / model.rows, 0.02 / model.pace) if math.isnan(exposure) else exposure,
            problem.states_cost,
        )


def _tuned(group: Group, goal: Goal, demands: Demands) -> Loop:
    tuner = Tuner(*group, goal, demands)
    return Loop(tuner, tune_compactly(tuner))
