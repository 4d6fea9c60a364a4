"""Choosing among several learned Q-functions, by their verdicts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from neuralq.checks.objections import object_to_data
from neuralq.checks.survey import Survey
from neuralq.checks.verdict import judge
from neuralq.data.recording import Recording
from neuralq.pipeline import product_rule
from neuralq.pipeline.defaults import choose_q, kind_of, rivals, suits_product_rule
from neuralq.pipeline.result import Result
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.solvers.progress import Reporter


def best_kind(
    attempt: Callable[[QFunction, Reporter], Result],
    survey: Survey,
    data: Recording,
    seed: int,
    reporter: Reporter,
) -> tuple[Result, bool]:
    """The best of the kinds that suit the data, and whether any attempt was reported."""
    main = choose_q(survey, data, seed)
    results = [attempt(q, Reporter()) for q in rivals(main, data)]
    # Only the last attempt is reported, so that each curve belongs to one Q-function and a run can resume.
    quiet = kind_of(main) == "rbf"
    results.append(attempt(main, Reporter() if quiet else reporter))
    if quiet and not _keeps_its_promise(_best(results)) and not _is_hopeless(survey):
        results.append(attempt(MLP(main.domain, seed=seed), reporter))
        quiet = False
    return _best(results), not quiet


def _keeps_its_promise(result: Result) -> bool:
    """Whether it is accepted, and gains on the predictor most of what its own J predicts."""
    if result.reasons or result.predictor_cost is None:
        return not result.reasons
    predicted, logged = result.predicted_cost or 0.0, result.logged_cost or 0.0
    return result.predictor_cost - predicted <= 0.3 * abs(logged - predicted)


def _is_hopeless(survey: Survey) -> bool:
    return survey.domain.problem.knows_cost and bool(object_to_data(survey))


def _best(results: Sequence[Result]) -> Result:
    """Of those accepted and about as good as any on the predictor, the truest; with none accepted, the last."""
    accepted = [result for result in results if not result.reasons]
    costs = [(result.predictor_cost or 0.0) - float(result.q.domain.floor) for result in accepted]
    good = (result for result, cost in zip(accepted, costs, strict=True) if cost <= min(costs) + 0.03 * abs(min(costs)))
    return min(good, key=lambda result: (not _keeps_its_promise(result), result.bellman_error), default=results[-1])


def rescue(result: Result, data: Recording, survey: Survey) -> Result:
    """Try the product rule where Galerkin's own equations leave a linear plant's policy in doubt."""
    q = result.q
    gain, interval = result.gain, result.gain_interval
    in_doubt = gain is None or interval is None or np.abs(interval[1] - gain).max() > 0.1 * np.abs(gain).max()
    if not ((result.reasons or in_doubt) and isinstance(q, LinearQ) and suits_product_rule(q, survey)):
        return result
    twin = copy.deepcopy(q)
    second = judge(twin, data, survey, product_rule.solve(twin, data, survey))
    steadier = not second.reasons and (second.policy_spread or 0) < (result.policy_spread or 0) / 2
    if not (result.reasons or steadier):
        return result
    q.load_state_dict(twin.state_dict())
    return replace(second, q=q, notes=second.notes + [product_rule.NOTE] * (not second.reasons))
