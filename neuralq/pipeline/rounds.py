"""Learning in rounds: collect under the current policy plus excitation, learn on everything so far, repeat."""

import time
from collections.abc import Sequence

import torch

from neuralq.errors import InputError, Rejected
from neuralq.pipeline.campaign import Campaign, Rounds
from neuralq.pipeline.candidates import MakeQ
from neuralq.pipeline.fit import conclude, seeded
from neuralq.pipeline.move_campaign import MoveCampaign
from neuralq.pipeline.result import Result
from neuralq.plants.environments import Environment, Simulated
from neuralq.plants.gym import Gym
from neuralq.plants.plant import Plant
from neuralq.plants.python_control import as_plant
from neuralq.problem.problem import Problem
from neuralq.solvers.choice import Method
from neuralq.solvers.progress import Callback, Reporter, State
from neuralq.solvers.solver import Solver


def fit_in_rounds(
    environment: Environment | Plant,
    budget: int | Rounds,
    problem: Problem | None = None,
    *,
    make_q: MakeQ | None = None,
    loss: str | None = None,
    solver: str | Solver | None = None,
    rehearse: bool | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    callbacks: Sequence[Callback] = (),
    resume: State | None = None,
) -> Result:
    """Learn on a plant or a `Gym` within a budget of samples. The other arguments are as for `fit`.

    `make_q(problem, data)`, such as `nq.MLP`, makes the Q-function; by default one is chosen. The last
    controller is returned unless an earlier one beats it from the same starts. It meets the checks of `fit`,
    and must beat doing nothing on the plant itself.
    """
    began = time.perf_counter()
    if not isinstance(environment, Gym | Simulated):
        environment = Simulated(as_plant(environment))
    if problem is None and not isinstance(environment, Gym):
        raise InputError("A plant has no rewards. Give a problem with a cost.")
    problem = environment.problem() if problem is None and isinstance(environment, Gym) else problem
    assert problem is not None
    signals = environment.signals
    problem.check_names(signals.states, signals.inputs, signals.disturbances)
    rounds = budget if isinstance(budget, Rounds) else Rounds(samples=int(budget))
    run = (MoveCampaign if problem.acts_by_moves(signals.states, signals.disturbances) else Campaign)(
        environment,
        problem,
        rounds,
        make_q,
        Method(loss, solver, rehearse=rehearse, seed=seed),
        torch.device(device),
        Reporter(callbacks),
    )
    if resume:
        run.load(resume)
    while len(run.collected) < len(run.shares):
        with seeded(seed + len(run.collected)):
            run.play_round()
    candidate, judge = run.choose()
    result = conclude(candidate, judge, run.reporter, began, run.spent)
    if result.reasons:
        raise Rejected(result)
    return result
