"""The run folder: which one, and whether a run may begin or go on there. It needs no torch."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from neuralq.cli.config import Config, read_config
from neuralq.errors import InputError
from neuralq.files import is_leftover, write_atomically


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path / ".lock"
        self.config, self.summary = path / "config.toml", path / "summary.json"
        self.q, self.state = path / "q.safetensors", path / "resume.safetensors"
        self.surrogate, self.report = path / "surrogate.safetensors", path / "report.html"

    @classmethod
    def choose(cls, config_path: Path, out: Path | None, resume: bool) -> "RunFolder":
        """By default a new folder under runs/, or with `resume` the latest."""

        def name(number: int) -> Path:
            return Path("runs", config_path.stem + (f"-{number}" if number > 1 else ""))

        if out is None:
            ends = (each.name.rpartition("-")[2] for each in Path("runs").glob("*"))
            numbers = [1, *(int(each) for each in ends if each.isdecimal())]
            latest = max((each for each in numbers if name(each).exists()), default=0)
            out = name(latest if resume and latest else latest + 1)
        folder = cls(out)
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Give a folder as --out.")
        if folder.is_used() and not (resume and folder.has_begun()):
            fix = ", or add --resume to go on with that run" * folder.has_begun()
            raise InputError(f"{out} is not empty, and a run never overwrites results. Give another --out{fix}.")
        return folder

    def is_used(self) -> bool:
        return self.path.exists() and any(each != self.lock and not is_leftover(each) for each in self.path.iterdir())

    def has_begun(self) -> bool:
        """Whether a run wrote its config here. One that the user wrote lacks the folder and the seed."""
        try:
            written = tomllib.loads(self.config.read_text(encoding="utf-8"))
            return Path(written["folder"]).is_absolute() and "seed" in written["train"]
        except (OSError, ValueError, KeyError, TypeError):
            return False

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

    @contextmanager
    def running(self, config: Config, resume: bool) -> Iterator[None]:
        """Keeps other runs out. If bad input ends a new run before it has saved anything, it leaves nothing."""
        from filelock import FileLock, Timeout

        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.lock).acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is at work in {self.path}. Stop it, or give another --out.") from None
        with held:
            # Reading a long log leaves time for another run to come and go.
            if (is_used := self.is_used()) and (not resume or self.summary.exists()):
                raise InputError(f"Another run has used {self.path}. Start this one again, with another --out.")
            for leftover in filter(is_leftover, self.path.iterdir()):
                leftover.unlink()
            if not is_used:
                settings = config.model_dump(exclude_none=True, exclude_unset=True)
                write_atomically(self.config, tomli_w.dumps(settings).encode())
            try:
                yield
            except InputError:
                if not is_used and not any(self.path.rglob("*.safetensors")):
                    self._clear(is_new)
                raise
        self.lock.unlink(missing_ok=True)

    def read_summary(self) -> dict[str, Any]:
        with suppress(ValueError):
            match summary := json.loads(self.summary.read_bytes()):
                case {"verdict": str(), "reasons": list()}:
                    return summary
        raise InputError(f"{self.summary} is damaged. Remove it, and resume to write it again.")

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary, json.dumps(summary, indent=2).encode())

    def _clear(self, with_folder: bool) -> None:
        """Only what a run writes: the user may have put other things there."""
        for each in [self.config, self.lock, *self.path.rglob("events.out.tfevents.*")]:
            with suppress(OSError):
                each.unlink()
        for each in [*self.path.glob("[0-9]*/"), *[self.path] * with_folder]:
            with suppress(OSError):
                each.rmdir()
