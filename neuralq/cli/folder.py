"""The run folder: which one, and whether a run may begin or go on there. It needs no torch."""

import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import tomli_w

from neuralq.cli.config import Config, read_config
from neuralq.errors import InputError
from neuralq.files import PARTIAL, write_atomically


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.summary = path / "config.toml", path / "summary.json"
        self.q, self.state = path / "q.safetensors", path / "resume.safetensors"
        self.surrogate, self.report = path / "surrogate.safetensors", path / "report.html"

    @classmethod
    def choose(cls, config_path: Path, out: Path | None, resume: bool) -> "RunFolder":
        """By default a new folder under runs/, or with `resume` the latest."""

        def name(number: int) -> Path:
            return Path("runs", config_path.stem + (f"-{number}" if number > 1 else ""))

        if out is None:
            taken = list(itertools.takewhile(Path.exists, map(name, itertools.count(1))))
            out = taken[-1] if resume and taken else name(len(taken) + 1)
        folder = cls(out)
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Give a folder as --out.")
        if folder.is_used() and not (resume and folder.config.exists()):
            fix = "Give another --out" + (
                ", or add --resume to go on with that run." if folder.config.exists() else "."
            )
            raise InputError(f"{out} is not empty, and a run never overwrites results. {fix}")
        return folder

    def is_used(self) -> bool:
        return self.path.exists() and any(each.suffix != PARTIAL for each in self.path.iterdir())

    def read_config(self) -> Config:
        if not self.config.exists():
            raise InputError(
                f"{self.path} is not a run folder: it has no config.toml. Give the folder that train named."
            )
        return read_config(self.config)

    def require_same(self, config: Config) -> None:
        before, now = self.read_config().given(), config.given()
        for table in sorted((before.keys() | now.keys()) - {"folder"}):
            old, new = before.get(table, {}), now.get(table, {})
            if changed := [key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key)]:
                raise InputError(
                    f"The config has changed since {self.path} began: {table}.{changed[0]} was "
                    f"{old.get(changed[0], 'unset')} and is {new.get(changed[0], 'unset')}. "
                    "Change it back to resume, or start a new run with another --out."
                )

    def begin(self, config: Config, resume: bool) -> None:
        if not resume and self.is_used():  # reading a long log leaves time for another run to take the name
            raise InputError(f"Another run has begun in {self.path}. Start this one again, with another --out.")
        write_atomically(self.config, tomli_w.dumps(config.model_dump(exclude_none=True, exclude_unset=True)).encode())
        for leftover in self.path.glob(f".*{PARTIAL}"):
            leftover.unlink()

    def abandon(self) -> None:
        """Remove a run that this process began and that holds no results, so that its name can be used again."""
        if not any(self.path.rglob("*.safetensors")):
            shutil.rmtree(self.path, ignore_errors=True)

    def read_summary(self) -> dict[str, Any]:
        try:
            return json.loads(self.summary.read_bytes())
        except ValueError as error:
            raise InputError(f"{self.summary} is damaged ({error}). Remove it, and resume to write it again.") from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary, json.dumps(summary, indent=2).encode())
