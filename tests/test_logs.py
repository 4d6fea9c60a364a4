import csv
import io

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import UNIT_COST, held_log, recording, relative, write_csv

import neuralq as nq
from neuralq.data import recording as recording_module
from neuralq.data.readers import table

X, U = held_log(rows=40)
TIME = 0.05 * np.arange(40)
FRAME = pd.DataFrame({"Time": TIME, "Angle (°)": X[:, 0], "speed": X[:, 1], "motor torque": U[:, 0]})
COLUMNS = {"time": "Time", "states": {"x1": "Angle (°)", "x2": "speed"}, "inputs": {"u": "motor torque"}}


def assert_clean(data):
    rows = data.excerpt()
    np.testing.assert_allclose(torch.column_stack([rows.states, rows.inputs]), np.c_[X, U], rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(rows.time, TIME, atol=1e-6)
    assert rows.starts.sum() == 1


@given(
    separator=st.sampled_from([",", ";", "\t", "|"]),
    comma=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "Rig 3, run 12\n\n", "# exported\n# 1,2;3\n"]),
    extras=st.sets(st.sampled_from(["comment", "units", "trailing", "empty", "case", "quoted", "unused"])),
    clock=st.sampled_from(["seconds", "epoch", "iso", "local"]),
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(
    tmp_path_factory, separator, comma, encoding, newline, title, extras, clock
):
    frame = FRAME.assign(Time=TIME + 1.7e9 * (clock != "seconds"))
    cells = [[repr(value).replace(".", "," if comma else ".") for value in row] for row in frame.to_numpy().tolist()]
    if clock in ("iso", "local"):
        stamps = pd.Timestamp("2024-03-05 23:59:00") + pd.to_timedelta(np.arange(40) * 50, "ms")
        for row, stamp in zip(cells, stamps, strict=True):
            row[0] = stamp.isoformat() if clock == "iso" else stamp.strftime("%d.%m.%Y %H:%M:%S.%f")
    header = [f" {name.upper()} " if "case" in extras else name for name in FRAME]
    rows = [header, *[["s", "°", "rad/s", "Nm"]] * ("units" in extras), *cells]
    rows = [[*row, *["ok"] * ("unused" in extras), *[""] * ("trailing" in extras)] for row in rows]
    if "empty" in extras:
        rows[9:9] = [[], [""] * 4]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if "quoted" in extras else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting).writerows(rows)
    path = tmp_path_factory.mktemp("logs") / "log.csv"
    path.write_text(title + "# " * ("comment" in extras) + text.getvalue(), encoding=encoding, newline=newline)
    assert_clean(nq.read_log(path, **COLUMNS))


def test_aligned_spaces(tmp_path):
    lines = ["".join(f"{cell!s:>26}" for cell in row) for row in [FRAME.columns, *FRAME.to_numpy().tolist()]]
    (tmp_path / "log.txt").write_text("\n".join(lines), encoding="utf-8")
    assert_clean(nq.read_log(tmp_path / "log.txt", **COLUMNS))


def test_columns_by_position(tmp_path):
    np.savetxt(tmp_path / "log.txt", FRAME)
    assert_clean(nq.read_log(tmp_path / "log.txt", time=0, states=[1, 2], inputs=[3]))
    with pytest.raises(nq.InputError, match="by position"):
        nq.read_log(tmp_path / "log.txt", **COLUMNS)


def test_other_formats(tmp_path):
    FRAME.to_excel(tmp_path / "log.xlsx", startrow=2, index=False)
    FRAME.to_parquet(tmp_path / "log.parquet")
    np.savez(tmp_path / "log.npz", t=TIME, x=X, u=U)
    scipy.io.savemat(tmp_path / "log.mat", {"run": {"t": TIME, "x": X}, "u": U})
    for name in ["log.xlsx", "log.parquet"]:
        assert_clean(nq.read_log(tmp_path / name, **COLUMNS))
    for name in ["log.npz", "log.mat"]:
        assert_clean(nq.read_log(tmp_path / name, time="t", states=["x[0]", "x[1]"], inputs=["u"]))


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "npz", "mat"])
@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 9])
def test_a_damaged_file_is_named(tmp_path, suffix, content):
    (path := tmp_path / f"log.{suffix}").write_bytes(content)
    with pytest.raises(nq.InputError, match=f"log.{suffix}"):
        nq.read_log(path, **COLUMNS)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("0.3,ERR,1,2", "line 9, column 'x1': 'ERR' is not a number"),
        ("0,3,1,5,2,5,3,5", "line 9.*more cells"),
        ('0.3,"1,234",1,2', "line 9.*not a number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    lines = write_csv(tmp_path / "log.csv", X, U).read_text().splitlines()
    lines[7] = line
    (tmp_path / "log.csv").write_text("\n".join([*lines[:3], "", *lines[3:]]))
    with pytest.raises(nq.InputError, match=complaint):
        nq.read_log(tmp_path / "log.csv", time="t", states=["x1", "x2"], inputs=["u"])


def test_a_missing_or_doubled_column_is_named(tmp_path):
    path = write_csv(tmp_path / "log.csv", X, U, header="t,x1,x1,u")
    with pytest.raises(nq.InputError, match=r"no column 'x2'.*'t', 'x1'"):
        nq.read_log(path, time="t", states=["x2"], inputs=["u"])
    with pytest.raises(nq.InputError, match="2 columns called 'x1'"):
        nq.read_log(path, time="t", states=["x1"], inputs=["u"])


def test_gaps_empty_cells_and_repeats_are_cut_and_reported():
    x, u = held_log(rows=1000)
    exact = nq.fit(UNIT_COST, recording(x, u)).gain
    kept = np.sort(np.r_[0:200, 201:500, 560:1000, 300])
    x[700, 1] = u[800, 0] = np.nan
    result = nq.fit(UNIT_COST, nq.Recording.from_arrays(x[kept], u[kept], time=0.05 * kept))
    assert relative(result.gain, exact) < 1e-8
    assert result.samples == 1000 - 61 - 2
    assert all(words in " ".join(result.notes) for words in ["2 rows with an empty", "gaps in time", "1 repeated"])


def test_files_and_labels_keep_trajectories_apart(tmp_path):
    logs = [held_log(rows=300, seed=seed) for seed in range(3)]
    exact = nq.fit(UNIT_COST, recording(*zip(*logs, strict=True))).gain
    for i, (x, u) in enumerate(logs):
        write_csv(tmp_path / f"run{i}.csv", x, u)
    pd.concat(pd.read_csv(tmp_path / f"run{i}.csv").assign(episode=f"e{i}") for i in range(3)).to_csv(
        tmp_path / "all.csv"
    )
    for files, label in [("run*.csv", None), ("all.csv", "episode")]:
        data = nq.read_log(tmp_path / files, period=0.05, states=["x1", "x2"], inputs=["u"], trajectory=label)
        assert data.excerpt().starts.sum() == 3
        assert relative(nq.fit(UNIT_COST, data).gain, exact) < 1e-8


@pytest.mark.parametrize("partial", [False, True])
def test_a_log_streamed_from_disk_gives_the_same_answer(tmp_path, monkeypatch, partial):
    path = write_csv(tmp_path / "log.csv", *held_log(rows=40_000, process=0.05, sensor=0.01))

    def gain():
        measured = {"outputs": ["x1"]} if partial else {"states": ["x1", "x2"]}
        data = nq.read_log(path, time="t", inputs=["u"], **measured)
        q = nq.LinearQ(nq.Problem("x1**2 + u**2", discount=0.1), data, history=nq.History(3, 3, 2) if partial else None)
        return nq.fit(q, data).gain

    whole = gain()
    monkeypatch.setattr(table, "FRAME_ROWS", 7001)
    monkeypatch.setattr(recording_module, "_ROWS_IN_MEMORY", 10_000)
    assert relative(gain(), whole) < 1e-8
