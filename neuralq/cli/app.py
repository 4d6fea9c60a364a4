"""The commands. Each imports what it needs only once its arguments have been checked."""

import gc
import io
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from neuralq.errors import InputError, LostRank

app = typer.Typer(
    help="Learn a feedback controller from recordings of a plant, with no model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]


@app.command()
def train(
    config_path: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="The run folder. By default a new one under runs/.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="In place of the config's.")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, ...")] = "cpu",
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a run that was stopped.")] = False,
) -> None:
    """Learn a controller. Exits with 0 if it is accepted, 2 for bad input, and 3 if the data support none."""
    from neuralq.cli.config import read_config
    from neuralq.cli.folder import RunFolder

    with _plain_errors():
        config = read_config(config_path)
        # Only the first rank looks at the folder, since it is about to write there.
        leads = os.environ.get("RANK", "0") == "0"
        folder = RunFolder.choose(config_path, out, resume) if leads or resume else RunFolder(Path())
        begun = resume and folder.config.exists()
        if seed is None:
            seed = (
                folder.read_config().train.seed
                if begun and "seed" not in config.train.model_fields_set
                else config.train.seed
            )
        config.train = config.train.model_copy(update={"seed": seed})
        if begun:
            folder.require_same(config)
        if begun and folder.summary.exists():
            summary = folder.read_summary()
            typer.echo(" ".join([f"{folder.path} is already finished: {summary['verdict']}.", *summary["reasons"]]))
            _exit_by_verdict(summary)
        try:
            with _importing():
                from neuralq.cli import train as command

            _exit_by_verdict(command.train(config, folder, device, resume))
        except KeyboardInterrupt:
            again = ["neuralq", "train", str(config_path), "--out", str(folder.path), "--seed", str(seed)]
            again += [*["--device", device] * (device != "cpu"), "--resume"]
            typer.echo(f"Stopped. To go on from the last checkpoint: {shlex.join(again)}", err=True)
            raise typer.Exit(130) from None


@app.command()
def evaluate(
    run: Run,
    log: Annotated[list[str] | None, typer.Option(help="Another log with the same columns. May be repeated.")] = None,
    plant: Annotated[str | None, typer.Option(help="A built-in plant, or my_module:MyPlant.")] = None,
    episodes: Annotated[int, typer.Option(min=1, max=100_000)] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Of the first episode.")] = 1000,
) -> None:
    """Run the closed loop on a plant or environment, or check the Q-function on another log."""
    from neuralq.cli.folder import RunFolder

    with _plain_errors():
        folder = RunFolder(run.parent if run.is_file() else run)
        in_sweep = not folder.config.exists() and folder.summary.exists()
        config = (RunFolder(folder.path.parent) if in_sweep else folder).read_config()
        with _importing():
            from neuralq.cli import evaluate as command

        sys.path.insert(0, ".")  # for --plant
        _exit_by_verdict(command.evaluate(config, folder, log or [], plant, episodes, seed))


@app.command()
def export(
    run: Run,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as ONNX.")] = None,
    c: Annotated[Path | None, typer.Option("--c", metavar="DIR", help="Write it as C99, with test vectors.")] = None,
    double: Annotated[bool, typer.Option("--double", help="C in double precision.")] = False,
    applied: Annotated[bool, typer.Option("--applied", help="ONNX takes the input that reached the plant.")] = False,
    flags: Annotated[bool, typer.Option("--flags", help="ONNX returns the flags, as C does.")] = False,
) -> None:
    """Write the whole controller as C or ONNX: physical measurements in, physical inputs out."""
    with _plain_errors():
        if not (onnx or c) or (double and not c) or ((applied or flags) and not onnx):
            raise InputError(
                "Give --c DIR, which may take --double; or --onnx FILE, with any of --applied and --flags."
            )
        if onnx and onnx.exists() and onnx.suffix != ".onnx":
            raise InputError(f"{onnx} exists and is no ONNX file. Give a name that ends in .onnx.")
        if not (run / "q.safetensors").exists() and (member := min(run.glob("*/q.safetensors"), default=None)):
            raise InputError(f"{run} holds several runs. Give one of them, such as {member.parent}.")
        with _importing():
            from neuralq.exports.c import export_c
            from neuralq.exports.onnx import export_onnx
            from neuralq.runs.checkpoint import load

        q = load(run)
        if onnx:
            export_onnx(q, onnx, applied=applied, flags=flags)
        if c and export_c(q, c, double=double) and not double:
            typer.echo("Single precision is not accurate enough for this controller, so it works in double inside.")
        signals, written = q.domain.signals, " and ".join(str(each) for each in (onnx, c) if each)
        names = [*signals.states, *(f"setpoint({name})" for name in q.problem.track), *signals.disturbances]
        typer.echo(f"Wrote {written}. Call it every {q.domain.period:g} with {', '.join(names)}.")


@app.command()
def init(
    log: Annotated[Path, typer.Argument(metavar="LOG", exists=True, dir_okay=False, show_default=False)],
    out: Annotated[Path | None, typer.Option(help="The config to write. By default beside the log.")] = None,
) -> None:
    """Write a commented starting config from a log's columns."""
    from neuralq.files import write_atomically

    with _plain_errors():
        out = out or log.with_suffix(".toml")
        if out.exists():
            raise InputError(f"{out} exists already. Give another name with --out.")
        with _importing():
            from neuralq.cli.starter import starting_config

        write_atomically(out, starting_config(log, out).encode())
        typer.echo(f"Wrote {out}. Check its guesses and put in your goal, then: neuralq train {shlex.quote(str(out))}")


@app.command()
def examples(folder: Annotated[Path, typer.Argument(help="A new folder.")] = Path("configs")) -> None:
    """Copy the example configs."""
    with _plain_errors():
        if folder.exists():
            raise InputError(f"{folder} exists already. Give a new folder.")
        package = Path(__file__).parents[1]
        # A wheel holds them inside the package, and a checkout beside it.
        shutil.copytree(
            next(each for each in (package / "configs", package.parent / "configs") if each.exists()), folder
        )
        typer.echo(f"Wrote {folder}. Try: neuralq train {folder / 'pendulum.toml'}")


def _exit_by_verdict(summary: dict[str, Any]) -> None:
    raise typer.Exit(3 if summary.get("reasons") else 0)


@contextmanager
def _importing() -> Iterator[None]:
    """Libraries make a million objects that live to the end. Collecting among them slows the start and the exit."""
    is_fresh = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_fresh:
            gc.freeze()
        gc.enable()


@contextmanager
def _plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a letter of a name
    try:
        yield
    except (InputError, LostRank, OSError) as error:
        fix = ". Check the path, its permissions and the free space, then add --resume." * isinstance(error, OSError)
        typer.echo(f"Error: {error}{fix}", err=True)
        raise typer.Exit(1 if isinstance(error, LostRank) else 2) from None
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        typer.echo(
            "Error: there is not enough memory. Use a smaller Q-function, or fewer choices or learners.", err=True
        )
        raise typer.Exit(2) from None
