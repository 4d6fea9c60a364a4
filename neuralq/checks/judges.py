"""A log, examined once for a problem, as the judge of any controller for it. Every entry point goes through here."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from neuralq.checks.agents import Population
from neuralq.checks.check import Check, Finding
from neuralq.checks.data import check_excitation, check_goal, require_restful_goal
from neuralq.checks.flaws import check_flaws
from neuralq.checks.loop import LoopChecks, check_cost
from neuralq.checks.moves import MoveChecks, check_authority, check_guarded, check_limits
from neuralq.checks.stand_in import Seen, StandIn, restful_goal
from neuralq.data.recording import Recording
from neuralq.data.regression import thin
from neuralq.errors import InputError
from neuralq.memory.circles import Circles
from neuralq.memory.history import History
from neuralq.problem.input_set import InputSet
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.rehearsal.world import World
from neuralq.surrogates.chain import Chain, is_finite_chain
from neuralq.surrogates.design import Designer
from neuralq.surrogates.endings import Endings
from neuralq.surrogates.fitted_cost import FittedCost
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.identify import identify
from neuralq.surrogates.riccati import Quadratic
from neuralq.surrogates.screening import mended
from neuralq.surrogates.surrogate import Surrogate, circling
from neuralq.threads import threads_for
from neuralq.tracking.design import TrackerDesigner

DATA_CHECKS = (
    "angles in radians",
    "input on time",
    "input in every row",
    "goal in the data",
    "input varies freely",
    "state is whole",
    "input has an effect",
    "inputs can hold the set points",
    "inputs move the limited signals",
)
LOOP_CHECKS = (
    "finite weights",
    "input acts as learned",
    "loop is known",
    "stable",
    "slow modes decay",
    "margin of stability",
    "peak as asked",
    "way is known",
    "stays in bounds",
    "comes to rest",
    "leaves no offset",
    "keeps its limits",
    "beats doing nothing",
    "beats the log",
    "near the best",
    "beats doing nothing on the plant",
)


class Judge:
    """What all kinds of judge share.

    Attributes:
        data: the log, mended where it needed to be.
        domain: the problem on that log, with no memory.
        checks: those on the data. If one fails, nothing is learned.
    """

    surrogate: Surrogate | Chain | None = None
    designer: Designer | None = None
    moves: MoveChecks | None = None

    def __init__(self, problem: Problem, data: Recording) -> None:
        self.data, self.domain = data, self._domain(problem, data)
        self.checks: list[Check] = []

    @cached_property
    def identified(self) -> Identified:
        domain = self.domain
        return identify(self.data, domain.cost.is_angle, circling(domain.low, domain.high, domain.cost.is_angle))

    @cached_property
    def endings(self) -> Endings | None:
        return Endings.of(self.data.excerpt(), self.domain.cost.is_angle)

    @property
    def world(self) -> World | None:
        """What a Q-function can rehearse on, where the state is measured, inputs are held, and cost is discounted."""
        return None

    @property
    def linear_law(self) -> tuple[Quadratic, torch.Tensor] | None:
        """In that world, the quadratic that is best near the goal, with its origin; if its loop is sound."""
        design = self.designer.soundest if self.designer and self.world else None
        return (design.quadratic, design.teacher.origin) if design else None

    @property
    def found(self) -> Identified | None:
        """The fit on which the loop is heard, if there is one."""
        return self.identified if isinstance(self.surrogate, Surrogate) else None

    @property
    def objects(self) -> bool:
        return any(check.failed for check in self.checks)

    def expect(self, qs: Sequence[QFunction]) -> None:
        """These are alike, and will be heard in this order. So their runs can be made as one batch."""

    @torch.no_grad()
    def hear(self, q: QFunction, converged: bool = True) -> Finding:
        """A solver that has not `converged` may still have found a good policy, so the closed loop decides."""
        with threads_for(0):
            finding = self._closed_loop(q) if q.is_finite() and not self.objects else Finding()
        finite = Check.at_most(
            "finite weights",
            not (q.is_finite() and (converged or finding.passed)),
            0,
            "Learning diverged: it found no policy with a bounded cost. Either the recording is too short, noisy or "
            "poorly excited to show one, or the input cannot stabilise the plant. Record for longer around the goal, "
            "with an input that changes often and takes many levels.",
        )
        finding = Finding() if finite.failed else finding
        finding.checks.insert(0, finite)
        return finding

    def _domain(self, problem: Problem, data: Recording) -> Domain:
        return Domain.from_data(problem, data, history=History())

    def _closed_loop(self, q: QFunction) -> Finding:
        raise NotImplementedError


class _BySurrogate(Judge):
    def __init__(self, problem: Problem, data: Recording) -> None:
        is_angle = torch.tensor([name in problem.angles for name in data.signals.states])
        flaws = check_flaws(data, is_angle)
        # Mending would take the marks of such a flaw for resets, and cut them out.
        if not any(check.failed for check in flaws):
            logged, data = data, mended(data, is_angle, InputSet(problem, data.signals.driving))
            flaws = flaws if data is logged else check_flaws(data, is_angle)
        super().__init__(problem, data)
        self.checks = flaws
        if not self.objects:
            self.surrogate = self.identified.surrogate
            if isinstance(problem.cost, FittedCost):  # which knows of no goal beyond the data
                self.domain.cost.goal = restful_goal(self.domain.cost, self.identified)
            else:
                self.checks += check_goal(self.domain, data.excerpt(), self._circles)
            self.checks += check_excitation(self.identified)
        if not self.objects:
            self._prepare()

    @cached_property
    def world(self) -> World | None:
        signals, domain = self.data.signals, self.domain
        if self.surrogate is None or signals.partial or not (signals.hold and domain.problem.discount):
            return None
        return World(self.identified, domain, domain, Circles.none(len(signals.states)), self.endings)

    @property
    def _circles(self) -> torch.Tensor:
        return self.identified.surrogate.circles & (not self.data.signals.partial)

    def _prepare(self) -> None:
        if not self.domain.problem.discount:
            require_restful_goal(self.domain, self.identified)
        self.designer = Designer(self.identified, self.domain.cost, self.domain.inputs)
        self._loop = LoopChecks(self.designer, self.domain, self.endings)

    def expect(self, qs: Sequence[QFunction]) -> None:
        if self.designer and (finite := [q for q in qs if q.is_finite()]):
            self._loop.expect(finite)

    def _closed_loop(self, q: QFunction) -> Finding:
        return self._loop(q)


class _OfMoves(_BySurrogate):
    """For a controller that chooses its input's change."""

    domain: MoveDomain
    world = None

    def _domain(self, problem: Problem, data: Recording) -> Domain:
        return MoveDomain.blank(problem, data)

    def _prepare(self) -> None:
        designer = TrackerDesigner(self.identified, self.domain.cost)
        self.checks += check_limits(designer) + ([check_authority(designer)] if designer.tracked else [])
        self.checks += [check_guarded(designer, output) for output in designer.guarded]
        self.moves = MoveChecks(designer, self.domain, self.data)

    def _closed_loop(self, q: QFunction) -> Finding:
        assert self.moves is not None
        return self.moves(q)


class _ByTable(Judge):
    """A chain's costs follow exactly from its table."""

    def __init__(self, problem: Problem, data: Recording) -> None:
        super().__init__(problem, data)
        self.surrogate = self.chain = Chain.fitted(data, self.domain.inputs.choices)
        tried = int((self.chain.counts.sum((1, 2)) > 0).sum())
        reason = (
            "The input is constant, so the data cannot show what another would do. Record again with random choices."
        )
        self.checks = [Check.at_least("input varies freely", tried, 2, reason)]

    def _closed_loop(self, q: QFunction) -> Finding:
        chain, domain, states = self.chain, self.domain, torch.arange(len(self.chain.levels))
        fade, visits = math.exp(-domain.problem.discount * domain.period) * (1 - 1e-9), chain.counts.sum(-1)
        rates = domain.cost(chain.levels, chain.choices[:, None])
        rates = domain.period * (rates + fade * (chain.transitions @ rates[..., None])[..., 0]) / 2

        def cost(shares: torch.Tensor) -> float:
            """Of taking each input at each state in these shares."""
            moves = (shares[..., None] * chain.transitions).sum(0)
            value = torch.linalg.solve(torch.eye(len(states)) - fade * moves, (shares * rates).sum(0))
            return float(value @ visits.sum(0) / visits.sum())

        policy = q.controller()(chain.levels.numpy())
        chosen = chain.places(chain.levels, torch.as_tensor(policy).double())[1]
        each = torch.eye(len(chain.choices)).double()
        mine, logged = cost(each[:, chosen]), cost((visits + 1e-9) / (visits + 1e-9).sum(0))
        idle = min(cost(steady[:, None].expand(-1, len(states))) for steady in each)
        untried = Check.at_most(
            "loop is known",
            float((visits.sum(0) * (visits[chosen, states] == 0)).sum() / visits.sum()),
            0.01,
            "The policy takes inputs that the log never tried at those states. Record for longer, with random choices.",
        )
        return Finding([untried, *check_cost(mine, float(domain.floor), idle, logged, idle)[:2]], cost=mine)


class _BySamples(Judge):
    """The cost is known only by samples, so the loop is heard on a stand-in whose cost is fitted to them."""

    def __init__(self, problem: Problem, data: Recording) -> None:
        super().__init__(problem, data)
        self.stand_in = StandIn(problem, data)
        self.deputy = examine(self.stand_in.problem, self.stand_in.data)
        self.checks = self.deputy.checks
        if self.deputy.data is not self.stand_in.data:  # what was mended there is wrong here too
            self.data = self.stand_in.unfolded(self.deputy.data)
            self.domain = self._domain(problem, self.data)
        self.surrogate = None if self.stand_in.circles.pairs else self.deputy.surrogate

    @cached_property
    def world(self) -> World | None:
        world = self.deputy.world if self.domain.problem.discount else None
        return world and replace(world, learner=self.domain, circles=self.stand_in.circles)

    @property
    def found(self) -> Identified | None:
        return self.deputy.found

    @property
    def linear_law(self) -> tuple[Quadratic, torch.Tensor] | None:
        law = self.deputy.linear_law if self.world else None
        return law and self.stand_in.unfolded_law(*law)

    def _closed_loop(self, q: QFunction) -> Finding:
        circles = self.stand_in.circles
        if circles.pairs and q.domain.memory.depth:
            raise InputError("With the whole state measured, a history has nothing to add. Leave it out.")
        return self.deputy._closed_loop(Seen(q, self.deputy.domain, circles))


class _ByAgents(Judge):
    def _closed_loop(self, q: QFunction) -> Finding:
        x = q.domain.excerpt(self.data).rows.states
        cost = float(q.value(x[..., thin(x.shape[-2], 64), :]).mean().clamp(min=q.domain.floor))
        return Population.under(q, self.data).finding(cost, q.domain.period)


@torch.no_grad()
def examine(problem: Problem, data: Recording) -> Judge:
    """Check the data, and fit the surrogate that suits them."""
    signals = data.signals
    problem.check_names(signals.states, signals.inputs, signals.disturbances)
    with threads_for(0):
        if problem.acts_by_moves(signals.states, signals.disturbances):
            return _OfMoves(problem, data)
        if not problem.knows_cost:
            return _BySamples(problem, data)
        if data.agents:
            return _ByAgents(problem, data)
        inputs = data.excerpt().inputs
        if (
            is_finite_chain(data)
            and InputSet(problem, data.signals.inputs).are_choices(inputs)
            and not data.signals.partial
        ):
            return _ByTable(problem, data)
        return _BySurrogate(problem, data)
