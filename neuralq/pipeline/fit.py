"""From a recording to a Q-function with a verdict."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from neuralq.checks.check import Finding
from neuralq.checks.figures import bellman_error
from neuralq.checks.judges import Judge, examine
from neuralq.data.recording import Recording
from neuralq.data.regression import thin
from neuralq.errors import Rejected
from neuralq.pipeline.candidates import Candidate, MakeQ, Study
from neuralq.pipeline.moves import study_for
from neuralq.pipeline.result import Result
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction, uncompiled
from neuralq.solvers.choice import Method
from neuralq.solvers.progress import Callback, Reporter, State
from neuralq.solvers.solver import Solver, Task


def fit(
    q: QFunction | Problem,
    data: Recording,
    *,
    make_q: MakeQ | None = None,
    loss: str | None = None,
    solver: str | Solver | None = None,
    beta: float | None = None,
    kappa: float | None = None,
    rehearse: bool | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    callbacks: Sequence[Callback] = (),
    resume: State | None = None,
) -> Result:
    """Learn from a recording, and check the result.

    Args:
        q: a Q-function, which is trained in place, or a problem, for which one is chosen.
        make_q: for a problem, what makes the Q-function in place of that choice, such as `nq.MLP`.
        loss: "galerkin" (39), "bellman" (29), "bell-lp" (35) or "bell-galerkin" (40).
        solver: "minibatch", "newton" or "online", or `Minibatch(...)`, `Newton()` or `Online(...)`.
        beta: the rate β of the smoothing (27). By default windows are short and fade at the discount.
        kappa: the penalty κ of the convex losses. By default it is raised until its bias is gone.
        rehearse: whether it also learns on a surrogate fitted to the log. False is the paper's model-free
            learning. By default a problem is rehearsed where that does better, and a Q-function is not.
        callbacks: functions of a `Progress`, such as `TensorBoard` and `ProgressBar`.
        resume: what `Progress.state()` gave in an earlier call with the same arguments.

    Raises:
        Rejected: the data support no controller. Its `result` holds the reasons and what was learned,
            and a Q-function that was passed is left as it was.
    """
    method = Method(loss, solver, beta, kappa, rehearse, seed)
    (result,) = fit_each([Entry(q, make_q, seed, callbacks)], data, method, device, resume)
    if result.reasons:
        raise Rejected(result)
    return result


def fit_many(
    qs: Sequence[QFunction | Problem],
    data: Recording,
    *,
    loss: str | None = None,
    solver: str | Solver | None = None,
    beta: float | None = None,
    kappa: float | None = None,
    rehearse: bool | None = None,
    seed: int = 0,
    callbacks: Sequence[Sequence[Callback]] | None = None,
    resume: State | None = None,
) -> list[Result]:
    """As `fit`, for several that differ in their seeds or costs. Nothing is raised for a rejection.

    In minibatches, those of one shape train as one batch on shared windows. `callbacks` holds a list for each.
    """
    entries = [Entry(q, None, seed, each) for q, each in zip(qs, callbacks or [()] * len(qs), strict=True)]
    return fit_each(entries, data, Method(loss, solver, beta, kappa, rehearse, seed), None, resume)


def assess(q: QFunction, data: Recording) -> Result:
    """The checks of `fit`, and its figures, for a Q-function on any recording of its plant. Nothing is learned."""
    began = time.perf_counter()
    q.domain.require_match(data)
    judge = examine(q.problem, data)
    result, steps = Result.of(q, judge, judge.hear(q), learned_here=False), q.domain.excerpt(judge.data)
    result.bellman_error = bellman_error(q, steps, steps.firsts)
    states = steps.rows.states[..., thin(len(steps.rows), 8192), :].to(q.domain.low)
    covered = float(q.domain.covers(states).double().mean())
    result.notes.append(f"{covered:.1%} of this recording lies in the region that the training data covered.")
    result.seconds = time.perf_counter() - began
    return result


class Entry:
    """One thing to fit: a caller's Q-function, or a problem with or without a maker."""

    def __init__(
        self, subject: QFunction | Problem, make_q: MakeQ | None, seed: int, callbacks: Sequence[Callback]
    ) -> None:
        self.problem = subject if isinstance(subject, Problem) else subject.problem
        self.given = None if isinstance(subject, Problem) else uncompiled(subject)
        self.make_q, self.seed, self.callbacks = make_q, seed, callbacks


def fit_each(
    entries: Sequence[Entry], data: Recording, method: Method, device: str | torch.device | None, resume: State | None
) -> list[Result]:
    """Examine the data and fit a surrogate; learn and check candidates; choose one."""
    began, judges, studies, qs = time.perf_counter(), dict[int, Judge](), [], []
    originals = [copy.deepcopy(entry.given) for entry in entries]
    for entry in entries:
        if entry.given is not None:
            entry.given.domain.require_match(data)
        judge = judges[id(entry.problem)] = judges.get(id(entry.problem)) or examine(entry.problem, data)
        own = replace(method, seed=entry.seed)
        studies.append(
            study_for(judge, own, Reporter(entry.callbacks, judge.data), torch.device(device) if device else None)
        )
        with seeded(entry.seed):
            make_q = None if judge.objects else entry.make_q
            qs.append(entry.given or (make_q(entry.problem, judge.data) if make_q else None))
    together = len(entries) > 1 and _learn_together(studies, qs, entries, method, resume)
    for judge in judges.values() if together else ():
        judge.expect([q for q, study in zip(qs, studies, strict=True) if q is not None and study.judge is judge])
    results = []
    for entry, study, q, original in zip(entries, studies, qs, originals, strict=True):
        study.resume, study.reporter.resumable = (resume, True) if len(entries) == 1 else (None, False)
        with seeded(entry.seed):
            if study.judge.objects:
                study.candidates.append(study.record(q, "log") if q and not q.is_solved else study.unlearned())
            elif q is None:
                study.try_all_kinds()
            else:
                study.try_given(q, thorough=entry.given is None, learned=together)
        result = conclude(study.best(), study.judge, study.reporter, began)
        if result.reasons and original is not None and entry.given is not None:
            result.q = _put_back(entry.given, original)
        results.append(result)
    return results


def conclude(
    candidate: Candidate, judge: Judge, reporter: Reporter, began: float, samples: int | None = None
) -> Result:
    result = Result.of(candidate.q, judge, Finding() if judge.objects else candidate.finding)
    result.method, result.settings, result.bellman_error = candidate.method, candidate.settings, candidate.bellman_error
    result.samples, result.notes = samples or result.samples, result.notes + candidate.notes
    if candidate.reports is not None:
        candidate.reports.hand_on(candidate.q)
    result.seconds = time.perf_counter() - began - reporter.seconds
    reporter("verdict", 1.0, result.q, {}, result=result)
    return result


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For a user's module that draws random numbers. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


def _learn_together(
    studies: Sequence[Study],
    qs: Sequence[QFunction | None],
    entries: Sequence[Entry],
    method: Method,
    resume: State | None,
) -> bool:
    given = [
        q.to(study.device) for q, study in zip(qs, studies, strict=True) if q is not None and not study.judge.objects
    ]
    if (
        len(given) < len(qs)
        or method.rehearse
        or any(q.is_solved for q in given)
        or any(len(study.data.notes) != len(studies[0].data.notes) for study in studies)
    ):
        return False
    objective, solver = method.pair(given[0])
    for study, q, entry in zip(studies, given, entries, strict=True):
        study.untrained = copy.deepcopy(q) if entry.given is None else None
    with seeded(method.seed):
        task = Task(studies[0].data, objective, method.seed, resume)
        return solver.learn_together(given, task, [study.reporter for study in studies])


@torch.no_grad()
def _put_back(q: QFunction, original: QFunction) -> QFunction:
    """Give the caller's Q-function its earlier weights, and return a copy with those that were learned."""
    learned = copy.deepcopy(q)
    q.to(original.domain.low.device).domain.steadying = original.domain.steadying
    q.load_state_dict(original.state_dict())
    return learned
