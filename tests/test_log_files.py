"""Files as loggers and historians save them give the clean file's rows, or a refusal that names the cause."""

import gzip
import json

import hdf5storage
import nptdms
import numpy as np
import pandas as pd
import pytest
import scipy.io
from compression import zstd
from problems import UNIT_COST, held_log, relative
from typer.testing import CliRunner

import neuralq as nq
from neuralq.cli import build
from neuralq.cli.app import app
from neuralq.cli.config import read_config
from neuralq.data.readers import delimited, table

X, U = (each.round(6) for each in held_log(rows=300))
ROW = np.arange(300)
FRAME = pd.DataFrame({"time": 0.05 * ROW, "x1": X[:, 0], "x2": X[:, 1], "u": U[:, 0]})
COLUMNS = {"time": "time", "states": ["x1", "x2"], "inputs": ["u"]}
START = pd.Timestamp("2023-01-01")


def stamps(step, form, start=START):
    return (start + pd.to_timedelta(ROW * step, "s")).strftime(form)


def assert_rows(data, period=0.05, rows=ROW):
    found = data.excerpt()
    np.testing.assert_allclose(np.c_[found.states, found.inputs], np.c_[X, U][rows], atol=1e-12)
    assert found.starts.sum() == 1 and data.period == pytest.approx(period, rel=1e-4)


def read(path, text, **columns):
    path.write_text(text if isinstance(text, str) else text.to_csv(index=False), encoding="utf-8")
    return nq.read_log(path, **COLUMNS | columns)


def started(path):
    """The config that `neuralq init` writes."""
    done = CliRunner().invoke(app, ["init", str(path), "--out", str(path.parent / "job.toml")], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return read_config(path.parent / "job.toml")


@pytest.mark.parametrize(
    ("time", "period"),
    [
        (stamps(86400, "%d/%m/%Y"), 86400),
        (stamps(86400, "%m/%d/%Y"), 86400),
        (stamps(600, "%d.%m.%y %H:%M"), 600),
        (stamps(600, "%m/%d/%Y %I:%M:%S %p"), 600),
        (stamps(600, "%d-%b-%Y %H:%M:%S"), 600),
        (stamps(0.5, "%d-%b-%Y %H:%M:%S.%f").str.removesuffix(".000000"), 0.5),
        (stamps(600, "%B %d %Y %I:%M %p"), 600),
        (stamps(600, "%a %d/%m/%Y %H:%M:%S"), 600),
        (stamps(600, "%H:%M:%S %d.%m.%Y"), 600),
        (stamps(600, "%A, %B %d, %Y %I:%M:%S %p", pd.Timestamp("2024-09-04")), 600),
        (stamps(600, "%d/%m/%Y %I:%M:%S %p").str.replace("AM", "a.m.").str.replace("PM", "p.m."), 600),
        (stamps(60, "%Y%m%d%H%M%S"), 60),
        (stamps(7, "%d/%m/%Y %H:%M:%S").str.replace(":0", ":"), 7),
        (stamps(0.25, "%Y-%m-%d_%H:%M:%S:%f").str[:-3], 0.25),
        (stamps(600, "%Y/%m/%d %H:%M:%S"), 600),
        (stamps(60, "%Y-%m-%d %H:%M:%S UTC"), 60),
        (stamps(60, "%Y-%m-%dT%H:%M:%S+02:00"), 60),
        (stamps(0.5, "%M:%S.%f"), 0.5),
        (stamps(60, "%I:%M:%S %p", START + pd.Timedelta(hours=10)), 60),
        ([f"{k // 6}:{k % 6}0:00" for k in ROW], 600),
        (pd.to_timedelta(ROW * 700.5, "s").astype(str), 700.5),
    ],
    ids=lambda each: str(np.ravel(each)[-1]),
)
def test_clocks_count_in_seconds(tmp_path, monkeypatch, time, period):
    monkeypatch.setattr(table, "FRAME_ROWS", 70)  # the order of a date may show only in a later frame
    assert_rows(read(tmp_path / "log.csv", FRAME.assign(time=time)), period)


def test_dates_that_fit_both_orders_take_the_even_one(tmp_path):
    days, months = stamps(86400, "%d/%m/%Y")[:12], pd.date_range(START, periods=30, freq="MS").strftime("%m/%d/%Y")
    assert read(tmp_path / "log.csv", FRAME[:12].assign(time=days)).period == 86400
    assert read(tmp_path / "log.csv", FRAME[:30].assign(time=months)).period == pytest.approx(30.4 * 86400, rel=0.02)


@pytest.mark.parametrize("time", [["Date", "time"], "time", "Date"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_date_joins_the_time_of_day(tmp_path, time, suffix):
    moments = START + pd.to_timedelta(ROW * 600, "s")
    frame = FRAME.assign(time=moments.time)
    frame.insert(0, "Date", moments.strftime("%d/%m/%Y") if suffix == "csv" else moments.date)
    getattr(frame, "to_csv" if suffix == "csv" else "to_excel")(path := tmp_path / f"log.{suffix}", index=False)
    assert_rows(nq.read_log(path, **COLUMNS | {"time": time}), 600)
    assert started(path).log.time == ["Date", "time"]


@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_arrays_take_date_times_and_durations(zone, unit):
    index = pd.date_range(START, periods=300, freq="50ms", tz=zone, unit=unit)
    for time in (index, pd.Series(index), index - index[0], index.to_pydatetime()):
        assert_rows(nq.Recording.from_arrays(X, U, time=time))
    assert_rows(nq.Recording.from_arrays(X, U, period=pd.Timedelta("50ms")))


@pytest.mark.parametrize(("rate", "digits"), [(60, 2), (30, 2), (75, 2), (95, 2), (128, 2), (3, 3), (7, 1), (0.3, 0)])
def test_rounded_stamps_give_the_true_period_and_gain(rate, digits):
    x, u = held_log(rows=2000)
    kept = np.r_[0:700, 730:2000]
    data = nq.Recording.from_arrays(x[kept], u[kept], time=(1.7e9 + kept / rate).round(digits))
    assert data.period == pytest.approx(1 / rate, rel=2e-4) and data.excerpt().starts.sum() == 2
    exact = nq.fit(UNIT_COST, nq.Recording.from_arrays(x, u, period=1 / rate)).gain
    assert relative(nq.fit(UNIT_COST, data).gain, exact) < 1e-4


def test_stamps_from_a_computers_coarse_tick_give_the_true_period():
    assert_rows(nq.Recording.from_arrays(X, U, time=(np.floor(ROW / 50 * 64) / 64).round(3)), 0.02)


def test_lost_rows_are_not_taken_for_rounding(rng):
    x, u = held_log(rows=2000)
    for kept in (np.flatnonzero(np.arange(2000) % 10), np.flatnonzero(rng.random(2000) > 0.2)):
        data = nq.Recording.from_arrays(x[kept], u[kept], time=0.01 * kept)
        assert data.period == 0.01 and data.excerpt().starts.sum() == 1 + (np.diff(kept) > 1).sum()
    noise, kept = rng.normal(size=x.shape), np.flatnonzero(np.arange(2000) % 10)
    assert nq.Recording.from_arrays(noise[kept], u[kept], time=kept).period == 1
    with pytest.raises(nq.InputError, match="interleaved"):
        nq.Recording.from_arrays(x[rng.permutation(2000)], u, time=np.arange(2000) // 2)


def long(frame):
    return frame.melt("time", var_name="Tag", value_name="Value").assign(Quality="Good", Code=192)


def aligned(frame):
    return frame.to_string(index=False, col_space=14, float_format="{:.6f}".format)


TITLE = 'Scope,"DX 4\nInterval,0.05,0.05,0.05\nUnits,V,V,V\nLabel,,,\n'
WHOLE = {
    "newest first": FRAME[::-1],
    "tags by time": long(FRAME).sort_values("time", kind="stable"),
    "tags in blocks": long(FRAME),
    "tags with a true minus sign": long(FRAME).to_csv(index=False).replace(",-", ",−"),
    "tags after a slower one": pd.concat([long(FRAME[::2][["time"]].assign(spare=1)), long(FRAME)]),
    "a sparse column": FRAME.assign(lab=FRAME.x1[::7]),
    "spaces and decimal commas": FRAME.to_csv(index=False, sep=" ", decimal=","),
    "range under the header": FRAME.to_csv(index=False).replace("u\n", "u\nmin,-1,-1,-1\n", 1),
    "index": FRAME.to_csv(),
    "counter called #": FRAME.to_csv(index_label="#", sep="\t"),
    "comment mark and tab": "#\t" + FRAME.to_csv(index=False, sep="\t"),
    "comment mark and spaces": "# " + FRAME.to_csv(index=False, sep=" "),
    "percent mark": "%" + FRAME.to_csv(index=False),
    "title": TITLE + FRAME.to_csv(index=False),
    "units": FRAME.to_csv(index=False).replace("u\n", "u\ns,m,m/s,N\n", 1),
    "text and empty columns": FRAME.assign(status="OK", spare=None, gain=2, count=ROW),
    "text with a space": aligned(FRAME.assign(mode="open loop")[["time", "mode", "x1", "x2", "u"]]),
    "note at times": aligned(FRAME.assign(note=["hot"] + [""] * 299)),
    "note of two lines": FRAME.assign(note=["valve 2\nreplaced"] + [""] * 299),
    "last row cut": aligned(FRAME) + "\n   15.0   0.1",
    "semicolons": FRAME.to_csv(index=False, sep=";", decimal=","),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_layout_reads_whole_and_starts_a_config(tmp_path, name):
    assert_rows(read(path := tmp_path / "log.txt", WHOLE[name]))
    assert_rows(build.log(started(path)))


def spoiled(text, line, old, new):
    lines = text.splitlines()
    lines[line - 1] = lines[line - 1].replace(old, new, 1)
    return "\n".join(lines)


NOTED = FRAME.assign(note="ok").to_csv(index=False)
GERMAN = FRAME.assign(x1=[f"{k + 900:,}".replace(",", ".") for k in ROW], time=ROW, x2=ROW % 7, u=ROW % 3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (FRAME.assign(time=stamps(1, "%M:%S")), "hours and minutes, or minutes and seconds"),
        (FRAME.assign(time=[*stamps(86400, "%d/%m/%Y")[:-1], "10/27/2023"]), "line 301.*not a date"),
        (GERMAN.to_csv(index=False, sep=";"), "decimals or thousands"),
        (spoiled(aligned(FRAME.assign(spare=2)), 9, f"{X[7, 1]:.6f}", ""), "line 9: a cell is missing"),
        (spoiled(spoiled(NOTED, 20, "ok", '"from'), 90, "ok", 'to"'), 'line 20: a " opens'),
        (spoiled(NOTED, 20, "ok", '"from'), 'line 20: a " opens'),
        (FRAME.to_csv(index_label="#", sep="\t").replace("u\n", "u\tnote\n", 1), "line 1: # may mark a comment"),
        (FRAME.assign(x2=FRAME.x2[::5]), "one row in 5 is complete, and u changes"),
        (FRAME.assign(x1="51,096").to_csv(index=False, sep=";"), "decimals or thousands"),
        (FRAME.assign(state="RUN").to_csv().removeprefix(","), "more cells than the header"),
        (FRAME.assign(z=1).to_csv(index=False, sep="\t").replace("\t", "\t\t", 1), "do not line up"),
        (FRAME.assign(x2=None), "'x2' is empty"),
        (long(FRAME.rename(columns={"u": "v"})), "no column 'u'.*'v'"),
    ],
    ids=lambda each: each if len(each) < 60 else "",
)
def test_what_could_be_misread_is_refused(tmp_path, text, complaint):
    with pytest.raises(nq.InputError, match=complaint):
        read(tmp_path / "log.txt", text)


def test_tags_stay_in_their_own_run(tmp_path):
    runs = [long(FRAME).drop(index=5).assign(run=1), long(FRAME.assign(x1=FRAME.x1 + 9)).assign(run=2)]
    rows = read(tmp_path / "log.csv", pd.concat(runs), trajectory="run").excerpt()
    np.testing.assert_allclose(rows.states[:, 0], np.r_[np.delete(X[:, 0], 5), X[:, 0] + 9])


def test_a_spare_column_costs_no_rows(tmp_path):
    text = FRAME.assign(spare=["ERR"] * 100 + [1] * 200).to_csv(index=False, header=False)
    assert_rows(read(tmp_path / "log.csv", text, time=0, states=[1, 2], inputs=[3]))


def test_init_tells_a_rising_temperature_from_the_time(tmp_path):
    frame = pd.DataFrame({"Timestamp": stamps(2, "%X"), "T": 20 + ROW**0.5, "CO2": X[:, 0], "valve": U[:, 0]})
    frame.to_csv(tmp_path / "log.csv", index=False)
    log = started(tmp_path / "log.csv").log
    assert (log.time, list(log.states), list(log.inputs)) == ("Timestamp", ["T", "CO2"], ["valve"])


def test_thousands_may_be_grouped(tmp_path):
    data = read(tmp_path / "log.csv", GERMAN.to_csv(index=False, sep=";"), decimal=",")
    assert data.excerpt().states[:, 0].tolist() == (ROW + 900).tolist()
    data = read(tmp_path / "log.csv", FRAME.assign(x1=[f"{k + 900.5:,}" for k in ROW]))
    assert data.excerpt().states[:, 0].tolist() == (ROW + 900.5).tolist()


def test_signals_at_a_slower_rate_leave_the_complete_rows(tmp_path):
    data = read(tmp_path / "log.csv", FRAME.assign(x2=FRAME.x2[::5], u=FRAME.u[::5]))
    assert_rows(data, 0.25, ROW[::5])
    assert "one in 5 is complete" in data.notes[0]


def test_switches_and_bad_quality_readings(tmp_path):
    frame = FRAME.assign(u=np.where(U[:, 0] > 0, "True", "False"), x1=FRAME.x1.astype(object))
    frame.loc[50, "u"], frame.loc[90, "x1"] = None, "I/O Timeout"
    rows = read(tmp_path / "log.csv", frame).excerpt()
    assert rows.inputs[:, 0].tolist() == np.delete(U[:, 0] > 0, [50, 90]).tolist() and rows.starts.sum() == 3
    assert started(tmp_path / "log.csv").problem.choices == {"u": [0, 1]}


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("labels", [["A", "NA", "None", "nan"], ["1.1", "1.10", "01", "1"]])
def test_labels_are_text(tmp_path, suffix, labels):
    frame, path = FRAME.assign(run=np.repeat(labels, 75)), tmp_path / f"log.{suffix}"
    getattr(frame, "to_csv" if suffix == "csv" else "to_excel")(path, index=False)
    assert nq.read_log(path, **COLUMNS, trajectory="run").excerpt().starts.sum() == 4


def test_a_sample_may_end_inside_a_character(tmp_path, monkeypatch):
    for size in range(1000, 1004):
        monkeypatch.setattr(delimited, "_SAMPLE_BYTES", size)
        frame = FRAME.rename(columns={"x1": "θ"}).assign(note="温度" * 200)
        assert_rows(read(tmp_path / "log.csv", frame, states={"x1": "θ", "x2": "x2"}))


def write_tdms(path, arrays):
    with nptdms.TdmsWriter(path) as writer:
        timing = {"wf_increment": 0.05, "wf_start_offset": 0.0}
        writer.write_segment([nptdms.ChannelObject("rig", name, arrays[name], timing) for name in list(arrays)[1:]])


WRITERS = {
    "log.csv.gz": lambda path, _: path.write_bytes(gzip.compress(FRAME.to_csv(index=False).encode())),
    "log.csv.zst": lambda path, _: path.write_bytes(zstd.compress(FRAME.to_csv(index=False).encode())),
    "log.npz": lambda path, arrays: np.savez(path, **arrays, settings=np.array([{"gain": 2}])),
    "log.mat": lambda path, arrays: scipy.io.savemat(path, {"K": [1, 2], "rig": {"run": arrays}}),
    "v73.mat": lambda path, arrays: hdf5storage.savemat(str(path), {"run": arrays, "K": np.ones(2)}, format="7.3"),
    "log.tdms": write_tdms,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_reads_whole_and_starts_a_config(tmp_path, name):
    WRITERS[name](path := tmp_path / name, {column: FRAME[column].to_numpy().copy() for column in FRAME})
    assert_rows(nq.read_log(path, **COLUMNS))
    assert_rows(build.log(started(path)))


def test_two_runs_in_one_file_are_told_apart(tmp_path):
    runs = {"first": FRAME.to_dict("list"), "second": FRAME[100:].to_dict("list")}
    scipy.io.savemat(path := tmp_path / "log.mat", runs)
    with pytest.raises(nq.InputError, match=r"'first\.x1', 'second\.x1'"):
        nq.read_log(path, **COLUMNS)
    second = nq.read_log(path, time="second.time", states=["second.x1", "second.x2"], inputs=["second.u"])
    assert_rows(second, rows=ROW[100:])
    assert_rows(build.log(started(path)))


def test_init_keeps_the_digits_of_a_large_signal(tmp_path):
    FRAME.assign(x1=101325 + 5 * FRAME.x1).to_csv(tmp_path / "log.csv", index=False)
    started(tmp_path / "log.csv")
    assert CliRunner().invoke(app, ["train", str(tmp_path / "job.toml"), "--out", str(tmp_path / "out")]).exit_code == 0


@pytest.mark.parametrize("by_tags", [False, True])
def test_a_historians_export_of_a_pi_loop_becomes_a_tracker(tmp_path, rng, by_tags):
    setpoints, x, line, integral, rows = np.repeat(rng.uniform(-4, 4, 25), 120), np.zeros(2), [0.0] * 3, 0.0, []
    for setpoint in setpoints:
        y = x[1] + 0.03 * rng.normal()
        integral += 0.02 * (setpoint - y)
        line.append(0.6 * (setpoint - y) + integral)
        rows.append([80 + setpoint, 80 + y, 40 + line[-1]])
        x += [0.08 * (1.5 * line.pop(0) - x[0]), 0.2 * (x[0] - x[1])]
    frame = pd.DataFrame(rows, columns=["TIC101.SP", "TIC101.PV", "TIC101.OP"]).round(3)
    frame.insert(0, "time", pd.date_range(START, periods=len(frame), freq="5s").strftime("%d/%m/%Y %H:%M:%S"))
    frame["TIC101.MODE"] = "AUTO"
    (long(frame) if by_tags else frame).to_csv(tmp_path / "log.csv", index=False)
    problem = started(tmp_path / "log.csv").problem
    assert (problem.track, problem.limits) == (["tic101_pv"], {"tic101_op": [0, 100]})
    CliRunner().invoke(app, ["train", str(tmp_path / "job.toml"), "--out", str(tmp_path / "out")])
    assert json.loads((tmp_path / "out/summary.json").read_text())["reasons"] == []
    controller, x, line = nq.load(tmp_path / "out").controller(), np.zeros(2), [0.0] * 3
    for _ in range(400):
        line.append(controller(80 + x[1], setpoint=82)[0] - 40)
        x += [0.08 * (1.5 * line.pop(0) + 1 - x[0]), 0.2 * (x[0] - x[1])]
    assert x[1] == pytest.approx(2, abs=1e-3)
