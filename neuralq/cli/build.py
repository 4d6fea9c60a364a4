"""From a config to objects of the Python API."""

import importlib
import math
import sys
from dataclasses import replace
from typing import Any

import torch

from neuralq.checks.judges import examine
from neuralq.cli.config import Config, ExcitationSection, QSection
from neuralq.data.readers.logs import read_log
from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.memory.history import History
from neuralq.pipeline.defaults import main_kind
from neuralq.plants.builtin import BUILT_IN, Agents
from neuralq.plants.excitation import Excitation, Pulses, RandomSteps, Sinusoids
from neuralq.plants.gym import Gym
from neuralq.plants.plant import Plant
from neuralq.plants.python_control import as_plant
from neuralq.plants.simulation import System, simulate
from neuralq.problem.input_set import InputSet
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.bases import RBF, Basis, Formulas, Indicators, Polynomial
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.qfunctions.move_domain import domain_for
from neuralq.solvers.choice import SOLVERS


def device(name: str) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError):
        raise InputError(f"The device {name!r} is not available to this PyTorch. Use --device cpu.") from None


def environment(config: Config) -> Plant | Gym | None:
    if config.gym or config.plant:
        sys.path.insert(0, config.folder or ".")  # a config may name a module that lies beside it
    if config.gym:
        return _gym(config.gym.id, config.gym.options)
    return plant(config.plant.name, config.plant.options) if config.plant else None


def plant(name: str, options: dict[str, Any]) -> Plant:
    module, _, attribute = name.partition(":")
    if not attribute and name not in BUILT_IN:
        raise InputError(f'There is no plant {name!r}. Give one of {", ".join(BUILT_IN)}, or "my_module:MyPlant".')
    try:
        found = getattr(importlib.import_module(module), attribute) if attribute else BUILT_IN[name]
        made = as_plant(found if isinstance(found, Plant) or hasattr(found, "ninputs") else found(**options))
        if options:  # one of the wrong kind may show only in use
            system = System(made, None, None, made.initial(2, generator := torch.Generator()), generator, 1.0)
            system.run(1, made.period, hold=True)
        return made
    except Exception as error:  # the user's own code may raise anything
        raise InputError(f"The plant {name!r} cannot be made: {error}. Check its name and options.") from error


def _gym(name: str, options: dict[str, Any]) -> Gym:
    gym = Gym(name, **options)
    try:
        if options:  # one of the wrong kind may show only in use
            gym.env.reset(seed=0)
            gym.env.step(gym.action(gym.bounds[0].clip(0, 0)))
            gym.owed += 1
    except Exception as error:
        raise InputError(f"{name} does not run with the options {options}: {error}. Correct them.") from error
    return gym


def problems(config: Config, source: Plant | Gym | None) -> list[Problem]:
    """A plant's or an environment's own limits and angles hold unless the config gives others."""
    if isinstance(source, Gym):
        return [source.problem(**each) for each in config.problems()]
    if source is None:
        return [Problem(**each) for each in config.problems()]
    inputs, limits = source.named().inputs, config.problem.limits
    if not config.problem.choices and limits != {} and not set(limits or ()) & set(inputs):
        limits = {name: list(each) for name, each in source.limits.items() if name in inputs} | (limits or {})
    own: dict[str, Any] = {"angles": source.angles}
    return [replace(Problem(**own | each), limits=limits or {}) for each in config.problems()]


def log(config: Config, files: list[str] | None = None) -> Recording:
    assert config.log is not None
    arguments = config.log.given()
    arguments["files"] = files or config.files()
    return read_log(**arguments)


def recording(config: Config, source: Plant, problem: Problem, on: torch.device) -> Recording:
    assert config.plant is not None and config.excitation is not None
    section, drive = config.plant, config.excitation
    period = section.period or source.period
    # A smooth probe keeps exploring, while random steps need fresh starts.
    rows = round(section.duration / period) if section.duration else section.samples if drive.frequencies else 200
    rows = max(1, min(rows, section.samples) if "samples" in section.model_fields_set else rows)
    gain = torch.tensor(drive.feedback or [], dtype=torch.float64, device=on)
    if drive.feedback and gain.shape != (len(source.inputs), len(source.states)):
        raise InputError(f"excitation.feedback is {tuple(gain.shape)}. Give K in u = -Kx: a row for each input.")
    data = simulate(
        source,
        excitation(drive, source, problem),
        duration=rows * period,
        period=period,
        trajectories=max(1, section.samples // rows),
        start=section.start,
        feedback=(lambda x: -x @ gain.T) if drive.feedback else None,
        hold=drive.hold,
        seed=config.train.seed,
        device=on,
    )
    return source.views(data) if isinstance(source, Agents) else data


def q_function(config: Config, problem: Problem, data: Recording, seed: int) -> QFunction:
    section = config.q
    history = History(**section.history.given()) if section.history else None
    domain = domain_for(problem, data, history, section.kind != "formulas")
    if section.kind is None:
        return main_kind(examine(problem, data), domain, seed)
    if section.kind == "mlp":
        return MLP(domain, layers=section.layers, seed=seed)
    return LinearQ(domain, data, basis(section), tied=bool(section.tied))


def basis(section: QSection) -> Basis | None:
    match section.kind:
        case "formulas":
            return Formulas(section.state_terms or [], section.input_terms or [])
        case "rbf":
            return RBF(**section.given("size"))
        case "indicators":
            return Indicators()
        case "quadratic" | "polynomial":
            return Polynomial(2 if section.kind == "quadratic" else section.degree or 4)
    return None


def method(config: Config) -> dict[str, Any]:
    """The keyword arguments that `fit` and its relatives share."""
    train, name = config.train, config.train.solver_name()
    settings = train.given("optimizer", "steps", "batch_size", "learning_rate", "warm_start", "gain", "block")
    return train.given("loss", "beta", "kappa", "rehearse", "seed") | {
        "solver": SOLVERS[name](**settings) if name else None
    }


def excitation(section: ExcitationSection, source: Plant, problem: Problem) -> Excitation:
    m = len(source.inputs)
    amplitude = torch.tensor(section.amplitude or 1.0, dtype=torch.float64).flatten()
    if len(amplitude) not in (1, m):
        raise InputError(f"excitation.amplitude has {len(amplitude)} entries. Give one, or one for each of {m} inputs.")
    main: Excitation
    if section.frequencies:
        main = Sinusoids(section.frequencies, amplitude)
    elif problem.choices:
        problem.check_names(source.states, source.inputs)
        main = RandomSteps(choices=[problem.choices[name] for name in source.inputs], dwell=section.dwell or 0)
    else:
        inputs = InputSet(problem, source.inputs)
        whole = (inputs.upper - inputs.lower < math.inf) & (section.amplitude is None)
        main = RandomSteps(
            inputs.lower.where(whole, -amplitude),
            inputs.upper.where(whole, amplitude),
            dwell=section.dwell or 0,
        )
    return main + Pulses(**section.pulses.given()) if section.pulses else main
