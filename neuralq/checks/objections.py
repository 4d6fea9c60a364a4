"""Grounds for rejection that lie in the data, whatever is learned from them."""

import math

from neuralq.checks.survey import Survey
from neuralq.qfunctions.domain import Domain

_HIDDEN_SHARE = 0.15


def object_to_data(survey: Survey) -> list[str]:
    domain = survey.domain
    reasons = _goal_outside(domain, survey)
    inputs = ", ".join(domain.signals.inputs)
    if tied := survey.inputs_tied_to_state():
        reasons.append(
            f"The input {', '.join(tied)} is constant, or a function of the state or the other inputs, so the data "
            "cannot show what another input would do. Record again with a random or multi-sine signal added to "
            "each input."
        )
    elif not survey.shows_effect():
        reasons.append(
            f"The data show no effect of the input ({inputs}) that can be told from noise and from the state's own "
            "effect. Check that it is the right column, then record for longer, with larger and more frequent "
            "changes of input that do not come from feedback."
        )
    elif not domain.signals.partial and (share := survey.unmeasured_share()) > _HIDDEN_SHARE:
        reasons.append(
            f"The measured states omit something that matters: {share:.0%} of the input's effect arrives through "
            "a missing state or a delay. Record the missing state, such as a velocity or an actuator's output, "
            "or list the columns as outputs in place of states, so that a history stands in for it."
        )
    return reasons


def _goal_outside(domain: Domain, survey: Survey) -> list[str]:
    reasons = []
    for i, name in enumerate(domain.signals.states):
        goal, low, high = float(domain.cost.goal[i]), float(domain.low[i]), float(domain.high[i])
        margin = 0.02 * (high - low) + 1e-9 * abs(goal)
        outside = not low - margin <= goal <= high + margin
        if domain.cost.is_angle[i]:
            # Data on both sides of the goal may have come round the back of the circle.
            angles = (survey.rows.states[:, i] - goal).remainder(math.tau).sort().values
            low, high = goal + float(angles[0]) - math.tau, goal + float(angles[-1]) - math.tau
            nearest = min(float(angles[0]), math.tau - float(angles[-1]))
            others = float(angles.diff().max())
            outside = nearest > 0.02 * (high - low) + 1e-9 and math.tau - (high - low) > others
        if outside:
            goal = 0.0 if abs(goal) < 1e-6 * (high - low) else goal
            reasons.append(
                f"The cost is least at {name} = {goal:.4g}, but the recording only covers {name} from {low:.4g} "
                f"to {high:.4g}. Record the plant around that goal, or move the goal into the range."
            )
    return reasons
