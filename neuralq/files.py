"""Writing a file so that it is whole or absent, whatever happens meanwhile."""

import os
import re
import uuid
from pathlib import Path

from neuralq.errors import InputError


def is_leftover(path: Path) -> bool:
    """Whether it is the temporary file of a write that was cut short."""
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", path.name))


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Any earlier copy is intact. "
            "Free some space or choose another place, and try again."
        ) from error
