"""From a recording to a Q-function with a verdict."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from neuralq.checks.survey import Survey
from neuralq.checks.verdict import judge
from neuralq.data import ranks
from neuralq.data.recording import Recording
from neuralq.errors import InputError, Rejected
from neuralq.pipeline.defaults import choose_method, choose_q, kind_of
from neuralq.pipeline.result import Result
from neuralq.pipeline.selection import best_kind, rescue
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.solvers import levenberg, minibatch, newton
from neuralq.solvers.level import anchor, settle
from neuralq.solvers.online import OnlineLearner
from neuralq.solvers.progress import Callback, Reporter, State
from neuralq.solvers.settings import Minibatch, Newton, Objective, Online, Solver
from neuralq.threads import threads_for


def fit(
    q: QFunction | Problem,
    data: Recording,
    *,
    make_q: Callable[[Problem, Recording], QFunction] | None = None,
    loss: str | None = None,
    solver: str | Solver | None = None,
    beta: float | None = None,
    kappa: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    callbacks: Sequence[Callback] = (),
    resume: State | None = None,
) -> Result:
    """Learn from a recording, and judge the result.

    Args:
        q: a Q-function, which is trained in place, or a problem, for which one is chosen.
        make_q: for a problem, what makes the Q-function in place of that choice, such as `nq.MLP`.
        loss: "galerkin" (39), "bellman" (29), "bell-lp" (35) or "bell-galerkin" (40).
        solver: "minibatch", "newton" or "online", or `Minibatch(...)`, `Newton()` or `Online(...)`.
        beta: the rate β of the smoothing (27). By default windows are short and fade at the discount.
        kappa: the penalty κ of the convex losses. By default it is raised until its bias is gone.
        callbacks: functions of a `Progress`, such as `TensorBoard` and `ProgressBar`.
        resume: what `Progress.state()` gave in an earlier call with the same arguments.

    Raises:
        Rejected: the data support no controller. Its `result` holds the reasons and what was learned.
    """
    began = time.perf_counter()
    with seeded(seed):
        q = make_q(q, data) if make_q and isinstance(q, Problem) else q
        domain = Domain.from_data(q, data) if isinstance(q, Problem) else q.domain
        survey = Survey(domain.to(device) if device else domain, data)
        reporter = Reporter(callbacks, data)

        def attempt(q: QFunction, reporter: Reporter) -> Result:
            objective, settings = choose_method(q.to(device) if device else q, loss, solver, beta, kappa)
            solution = learn(q, data, survey, objective, settings, reporter, seed=seed, resume=resume)
            if solver is None and loss is None and isinstance(q, MLP) and q.is_small_and_smooth:
                levenberg.minimise_network(q, data, reporter, only_if_smooth=True)
                anchor(q, data)
            result = judge(q, data, survey, solution)
            if (objective, settings) == (Objective(), Newton()):
                result = rescue(result, data, survey)
            return named(result, objective, settings)

        if not isinstance(q, Problem):
            result = attempt(q, reporter)
        elif (loss, solver, beta) != (None, None, None):
            result = attempt(choose_q(survey, data, seed), reporter)
        else:
            result, reported = best_kind(attempt, survey, data, seed, reporter)
            if reporter and not reported:  # the winner is learned again, only to show its curves
                shown = time.perf_counter()
                learn(copy.deepcopy(result.q), data, survey, Objective(), Newton(), reporter, seed=seed)
                reporter.seconds = time.perf_counter() - shown
        conclude(result, reporter, began)
    if result.reasons:
        raise Rejected(result)
    return result


def fit_many(
    qs: Sequence[QFunction],
    data: Recording,
    *,
    loss: str | None = None,
    solver: str | Solver | None = None,
    beta: float | None = None,
    kappa: float | None = None,
    seed: int = 0,
    callbacks: Sequence[Sequence[Callback]] | None = None,
    resume: State | None = None,
) -> list[Result]:
    """As `fit`, for Q-functions of one shape that differ in their seeds or costs. Nothing is raised for a rejection.

    In minibatches they train as one batch on shared windows. `callbacks` holds a list for each.
    """
    began = time.perf_counter()
    reporters = [Reporter(each, data) for each in callbacks or [()] * len(qs)]
    objective, settings = choose_method(qs[0], loss, solver, beta, kappa)
    together = isinstance(settings, Minibatch) and _are_alike(qs)
    surveys = {id(q.domain): Survey(q.domain, data) for q in {id(q.domain): q for q in qs}.values()}
    results = []
    with seeded(seed):
        if together and isinstance(settings, Minibatch):
            minibatch.descend(qs, data, objective, settings, reporters, seed=seed, resume=resume)
        for q, reporter in zip(qs, reporters, strict=True):
            survey, solution = surveys[id(q.domain)], None
            if together:
                settle(q, data, objective)
            else:
                reporter.resumable = False
                solution = learn(q, data, survey, objective, settings, reporter, seed=seed)
            results.append(conclude(named(judge(q, data, survey, solution), objective, settings), reporter, began))
    return results


def learn(
    q: QFunction,
    data: Recording,
    survey: Survey,
    objective: Objective,
    settings: Solver,
    reporter: Reporter,
    *,
    seed: int,
    resume: State | None = None,
) -> newton.Solution | None:
    """Pair a loss with a solver."""
    if isinstance(settings, Newton) and isinstance(q, LinearQ):
        return newton.solve(q, data, objective, reporter, survey.instruments)
    if isinstance(settings, Online):
        with threads_for(settings.block * sum(each.numel() * each.shape[-1] for each in q.parameters())):
            _learn_online(q, data, objective, settings, reporter)
    elif isinstance(settings, Minibatch):
        minibatch.descend([q], data, objective, settings, [reporter], seed=seed, resume=resume)
        settle(q, data, objective)
    else:
        levenberg.require_small(q)
        minibatch.descend([q], data, Objective(), Minibatch(), [reporter], seed=seed, resume=resume)
        levenberg.minimise_network(q, data, reporter)
    anchor(q, data)
    return None


def named(result: Result, objective: Objective, settings: Solver) -> Result:
    result.method = {
        "kind": kind_of(result.q),
        "loss": objective.loss,
        "solver": type(settings).__name__.lower(),
    }
    return result


def conclude(result: Result, reporter: Reporter, began: float) -> Result:
    result.seconds = time.perf_counter() - began - reporter.seconds
    reporter("verdict", 1.0, result.q, {}, result=result)
    return result


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For a user's module that draws random numbers. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _learn_online(q: QFunction, data: Recording, objective: Objective, settings: Online, reporter: Reporter) -> None:
    if ranks.count() > 1:
        raise InputError('On-line learning takes the samples in order, in one process. Use solver = "newton".')
    learner = OnlineLearner(q, objective.loss, beta=objective.beta, kappa=objective.kappa, solver=settings)
    q.domain.require_match(data)
    for rows in data.chunks(settings.block * max(1, len(data) // (200 * settings.block))):
        learner.take(rows)
        scalars = {} if learner.error is None else {"loss/bellman": learner.error / 2}
        reporter("online", learner.samples / len(data), q, scalars, steps=len(rows))
    learner.flush()


def _are_alike(qs: Sequence[QFunction]) -> bool:
    """Whether they differ in their tensors alone. A cost that is separable enters training only through those."""

    def shape(q: QFunction) -> object:
        domain, problem = q.domain.describe(), q.domain.describe()["problem"]
        if q.domain.cost.separable and isinstance(q, MLP) and not q.domain.inputs.finite:
            problem |= dict.fromkeys(["cost", "Q", "R"])
        return q.describe(), domain | {"problem": problem}, [each.shape for each in q.state_dict().values()]

    first = shape(qs[0])
    return len(qs) > 1 and all(shape(q) == first for q in qs)
