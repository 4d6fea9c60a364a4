"""Files of named arrays: NPZ, MAT and TDMS."""

import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuralq.data.readers.columns import matches
from neuralq.data.readers.table import Request, Table
from neuralq.errors import InputError, import_extra


def open_npz(path: Path, request: Request) -> Table:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an NPZ archive. Write it with numpy.savez.")
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive:
            with suppress(ValueError):  # Python objects, whose unpickling would run code
                arrays[name] = archive[name]
            if name not in arrays and any(matches([name], each) for each in request.columns if isinstance(each, str)):
                raise InputError(f"{path}: {name} holds Python objects. Save it as an array of numbers or of text.")
    return _table(path, arrays, request)


def open_mat(path: Path, request: Request) -> Table:
    import scipy.io

    if scipy.io.matlab.matfile_version(path)[0] == 2:
        series = dict(_series("", import_extra("pymatreader", "tables").read_mat(path)))
        return _table(path, {name: series[name] for name in sorted(series)}, request)  # it gives them in any order
    return _table(path, scipy.io.loadmat(path, simplify_cells=True), request)


def open_tdms(path: Path, request: Request) -> Table:
    groups = {}
    for group in import_extra("nptdms", "tables").TdmsFile.read(path).groups():
        channels = {channel.name: channel[:] for channel in group.channels()}
        waveforms = [each for each in group.channels() if "wf_increment" in each.properties]
        periods = {each.properties["wf_increment"] for each in waveforms}
        if len(periods) == 1 and not matches(list(channels), "time"):
            channels = {"time": periods.pop() * np.arange(len(waveforms[0]))} | channels
        groups[group.name] = channels
    return _table(path, groups, request)


def _series(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """A vector is a column; a matrix x gives x[0], x[1] and so on; and a field f of s is s.f."""
    if isinstance(value, Mapping):
        for key, field in value.items():
            yield from _series(f"{name}.{key}" if name else key, field)
    elif isinstance(value, list):
        for i, each in enumerate(value):
            yield from _series(f"{name}[{i}]", each)
    elif isinstance(value, np.ndarray) and (array := value.squeeze()).dtype.names:
        yield from _series(name, {field: array[field] for field in array.dtype.names or ()})
    elif isinstance(value, np.ndarray) and array.ndim == 1:
        yield name, array
    elif isinstance(value, np.ndarray) and array.ndim == 2:
        for i, column in enumerate(array.T if array.shape[0] >= array.shape[1] else array):
            yield f"{name}[{i}]", column


def _table(path: Path, arrays: Mapping[str, Any], request: Request) -> Table:
    series = dict(_series("", arrays))
    header = list(series)
    wanted = [header[found[0]] for column in request.columns if len(found := matches(header, column)) == 1]
    if not request.columns:
        header = wanted = _longest_run(series)
    if len({len(series[name]) for name in wanted}) > 1:
        lengths = ", ".join(f"{name} has {len(series[name])}" for name in wanted)
        raise InputError(f"{path}: the arrays differ in length ({lengths}). Give each one value for each time.")
    return Table(header, iter([pd.DataFrame({header.index(name): series[name] for name in wanted})]))


def _longest_run(series: Mapping[str, np.ndarray]) -> list[str]:
    """Without parameters, and without the later structs that repeat an earlier one's fields."""
    lengths = Counter(map(len, series.values()))
    length = max((each for each, count in lengths.items() if count > 1), default=0)
    names = [name for name, values in series.items() if len(values) == length]
    fields: dict[str, list[str]] = {}
    for name in names:
        fields.setdefault(name.rpartition(".")[0], []).append(name.rpartition(".")[2])
    # Structs with one or two fields are signals, each with its values and perhaps its time.
    firsts = {tuple(own) if len(own) > 2 else owner: owner for owner, own in reversed(fields.items())}
    return [name for name in names if name.rpartition(".")[0] in firsts.values()]
