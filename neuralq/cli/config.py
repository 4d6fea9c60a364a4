"""The config file. Reading and checking it needs no torch."""

import difflib
import glob
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from neuralq import limits
from neuralq.data.readers.text import encoding_of, name_columns
from neuralq.errors import InputError
from neuralq.problem.problem import Problem

Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0, le=limits.SIMULATED_ROWS)]
Lags = Annotated[int, Field(ge=0, le=limits.HISTORY_ROWS)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Column = str | Annotated[int, Field(ge=0)]
Columns = list[Column] | dict[str, Column]
Matrix = list[list[float]] | float


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    def given(self, *names: str) -> dict[str, Any]:
        """These keys, or all, where they have a value."""
        return self.model_dump(include=set(names) or None, exclude_none=True)


class LogSection(Section):
    files: list[str] | str
    time: Column | Annotated[list[Column], Field(min_length=1, max_length=2)] | None = None
    period: Positive | None = None
    states: Columns | None = None
    outputs: Columns | None = None
    inputs: Columns
    disturbances: Columns | None = None
    hold: bool = True
    trajectory: Column | None = None
    rewards: Column | None = None
    costs: Column | None = None
    terminals: Column | None = None
    decimal: Literal[".", ","] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.time is None) == (self.period is None):
            raise ValueError("give either time (a column) or period (the time between rows)")
        if bool(self.states) == bool(self.outputs):
            raise ValueError("give either states (the full state) or outputs (where only a part is measured)")
        if self.rewards is not None and self.costs is not None:
            raise ValueError("give either rewards or costs")
        if not self.files or not self.inputs:
            raise ValueError("give at least one of files and one of inputs")
        return self


class PlantSection(Section):
    name: str
    options: dict[str, Any] = {}
    period: Positive | None = None
    samples: Count = 10_000
    rounds: Count | None = None
    duration: Positive | None = None
    start: list[float] | None = None


class PulsesSection(Section):
    interval: Positive
    width: Positive
    amplitude: float


class ExcitationSection(Section):
    frequencies: list[float] | list[list[float]] | None = None
    amplitude: Positive | list[Positive] | None = None
    dwell: Positive | None = None
    pulses: PulsesSection | None = None
    feedback: list[list[float]] | None = None
    hold: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, rows in self.given("feedback", "frequencies").items():
            if len({len(row) for row in rows if isinstance(row, list)}) > 1:
                raise ValueError(f"the rows of {key} differ in length. Give each input a row of the same length")
        return self


class GymSection(Section):
    id: str
    options: dict[str, Any] = {}
    samples: Count = 10_000
    rounds: Count | None = None


class ProblemSection(Section):
    cost: str | None = None
    Q: Matrix | None = None
    R: Matrix | None = None
    discount: Annotated[float, Field(ge=0)] | None = None
    angles: list[str] | None = None
    track: list[str] | str | None = None
    limits: dict[str, list[Annotated[float, Field(allow_inf_nan=True)]]] | None = None
    rates: dict[str, Positive] | None = None
    peak_sensitivity: Positive | None = None
    choices: dict[str, list[float]] | None = None
    weight: str | None = None
    rho: Positive | None = None


class HistorySection(Section):
    outputs: Lags = 0
    inputs: Lags = 0
    spacing: Count = 1


class QSection(Section):
    kind: Literal["quadratic", "polynomial", "rbf", "indicators", "formulas", "mlp"] | None = None
    degree: Annotated[int, Field(ge=2, le=64)] | None = None
    size: Annotated[int, Field(ge=2, le=limits.BASIS_FEATURES)] | None = None
    layers: (
        Annotated[
            list[Annotated[int, Field(gt=0, le=limits.LAYER_WIDTH)]],
            Field(min_length=1, max_length=limits.LAYERS),
        ]
        | None
    ) = None
    state_terms: list[str] | None = None
    input_terms: list[str] | None = None
    tied: bool | None = None
    history: HistorySection | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        owners = {
            "degree": "polynomial",
            "size": "rbf",
            "layers": "mlp",
            "state_terms": "formulas",
            "input_terms": "formulas",
        }
        for key in self.given(*owners):
            if self.kind != owners[key]:
                raise ValueError(f'{key} belongs to kind = "{owners[key]}". Set that, or remove {key}')
        if self.tied and self.kind in (None, "mlp"):
            raise ValueError('tied needs a linear basis. Set kind, for instance to "formulas"')
        return self


class TrainSection(Section):
    loss: Literal["galerkin", "bellman", "bell-lp", "bell-galerkin"] | None = None
    solver: Literal["minibatch", "newton", "online"] | None = None
    beta: Positive | None = None
    kappa: Positive | None = None
    optimizer: str | None = None
    steps: Count | None = None
    batch_size: Annotated[int, Field(gt=0, le=65_536)] | None = None
    learning_rate: Positive | None = None
    warm_start: bool | None = None
    gain: Literal["matrix", "scalar"] | None = None
    block: Count | None = None
    rehearse: bool | None = None
    seed: Seed = 0

    def solver_name(self) -> str | None:
        """A setting implies its solver."""
        owners = {"minibatch": ("optimizer", "steps", "batch_size", "warm_start"), "online": ("gain", "block")}
        implied = {name for name, keys in owners.items() if self.given(*keys)} | ({self.solver} - {None})
        if len(implied) > 1 or (self.learning_rate and implied == {"newton"}):
            raise ValueError(
                "optimizer, steps, batch_size and warm_start belong to the minibatch solver, gain and block to the "
                "online one, and learning_rate to either. Keep those of one solver"
            )
        return implied.pop() if implied else "minibatch" if self.learning_rate else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.solver_name()
        if self.kappa and self.loss not in ("bell-lp", "bell-galerkin"):
            raise ValueError('kappa belongs to the losses "bell-lp" and "bell-galerkin". Set one, or remove kappa')
        return self


class SweepSection(Section):
    seeds: Annotated[int, Field(gt=0, le=limits.LEARNERS)] = 1
    cost: list[str] | None = None
    R: list[Matrix] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cost and self.R:
            raise ValueError("give either cost or R")
        if self.seeds * len(self.cost or self.R or [0]) > limits.LEARNERS:
            raise ValueError(f"a sweep has at most {limits.LEARNERS:,} learners")
        return self


class Config(Section):
    log: LogSection | None = None
    plant: PlantSection | None = None
    excitation: ExcitationSection | None = None
    gym: GymSection | None = None
    problem: ProblemSection = Field(default_factory=ProblemSection)
    q: QSection = Field(default_factory=QSection)
    train: TrainSection = Field(default_factory=TrainSection)
    sweep: SweepSection | None = None
    folder: str | None = None  # to which paths and modules are relative; by default the config's own

    @property
    def in_rounds(self) -> bool:
        return bool(self.gym or (self.plant and (self.plant.rounds or not self.excitation)))

    def problems(self) -> list[dict[str, Any]]:
        """The arguments of `Problem`, for each cost of a sweep."""
        swept = self.sweep.given("cost", "R") if self.sweep else {}
        changes = [{key: value} for key, values in swept.items() for value in values]
        return [self.problem.given() | change for change in changes or [{}]]

    def labels(self) -> dict[str, str]:
        """The headers of the columns that were given names of their own. They often hold the units."""
        tables = self.log.given("states", "outputs", "inputs", "disturbances").values() if self.log else []
        named = (each for each in tables if isinstance(each, dict))
        return {name: column for each in named for name, column in each.items() if isinstance(column, str)}

    def files(self) -> list[str]:
        assert self.log is not None
        patterns = [self.log.files] if isinstance(self.log.files, str) else self.log.files
        folder = self.folder or "."
        return [
            str(path) if (path := Path(folder, each)).is_file() else str(Path(glob.escape(folder), each))
            for each in patterns
        ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [bool(self.log), bool(self.plant), bool(self.gym)].count(True) != 1:
            raise ValueError("give exactly one source: [log], [plant] or [gym]")
        if self.excitation and not self.plant:
            raise ValueError("[excitation] drives a [plant]. Remove it")
        if self.in_rounds and (self.sweep or self.train.given("beta", "kappa")):
            raise ValueError(
                "[sweep], beta and kappa need one recording: a [log], or a [plant] with [excitation] and no rounds"
            )
        if self.in_rounds and self.excitation and (set(self.excitation.given()) - {"amplitude"}):
            raise ValueError("in rounds, [excitation] takes amplitude alone. Remove the rest, or remove rounds")
        for arguments in self.problems():
            sampled = self.gym or (self.log and self.log.given("rewards", "costs"))
            if not (sampled or {"cost", "Q", "R"} & set(arguments) or self.problem.track):
                raise ValueError(
                    "[problem] needs a cost (a formula as cost, or Q and R), or what to track; or [log] needs rewards"
                )
            if not self.gym and "discount" not in arguments and not self.problem.track:
                raise ValueError("[problem] needs a discount: a rate per unit of time, or 0 for total cost")
            problem = Problem(discount=arguments.pop("discount", 1), **arguments)
            if self.log:
                problem.check_names(
                    list(name_columns(self.log.states or self.log.outputs or [], "x")),
                    list(name_columns(self.log.inputs, "u")),
                    list(name_columns(self.log.disturbances or [], "d")),
                )
        return self


def read_config(path: Path) -> Config:
    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise InputError(f"{path} is over {limits.CONFIG_BYTES:,} bytes, too large for a config. Is it the log?")
        content = path.read_bytes()
        text = content.decode(encoding_of(content, path)).lstrip("\ufeff")
        config = Config.model_validate(tomllib.loads(text))
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}. Give the path of a TOML file.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, and a Windows path in 'single' ones."
        ) from None
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error)}") from None
    config.folder = str((path.parent / (config.folder or ".")).resolve())
    return config


def _explain(error: ValidationError) -> str:
    """A mistyped key is the likely cause of any other complaint, so it comes first."""
    first = min(error.errors(), key=lambda each: (each["type"] != "extra_forbidden", -len(each["loc"])))
    section: Any = Config
    keys: list[str] = []
    for key in map(str, first["loc"]):
        if section is None:
            break
        keys.append(key)
        if key not in section.model_fields:
            near = difflib.get_close_matches(key, section.model_fields, 1)
            known = f"Did you mean {near[0]}?" if near else f"The keys there are {', '.join(section.model_fields)}."
            return f"{'.'.join(keys)} is not a known key. {known}"
        annotation = section.model_fields[key].annotation
        inner = (
            each for each in (annotation, *get_args(annotation)) if isinstance(each, type) and issubclass(each, Section)
        )
        section = next(inner, None)
    place, message = ".".join(keys), first["msg"].removeprefix("Value error, ").rstrip(".")
    if first["type"] == "missing":
        return f"{place} is missing. Add it."
    if first["type"] == "value_error":
        return f"[{place}] {message}." if place else f"{message}."
    return f"{place} is {str(first['input'])[:60]!r}. {message.replace('Input should', 'It should')}."
