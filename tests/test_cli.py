import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from loops import Lags
from problems import IV_B_GAIN, ROOT, SWING_UP, held_log, relative, swing_cost, swing_log, write_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer
from typer.testing import CliRunner

import neuralq as nq
from neuralq.cli.app import app
from neuralq.cli.config import read_config
from neuralq.cli.durability import Checkpoints

LOG = '[log]\nfiles = ["log*.csv"]\ntime = "t"\nstates = ["x1", "x2"]\ninputs = ["u"]\n'
PROBLEM = '[problem]\ncost = "x1**2 + x2**2 + u**2"\ndiscount = 0.1\n'
NETWORK = '[q]\nkind = "mlp"\nlayers = [16]\n[train]\nsteps = {}\nloss = "bell-lp"\n'
COMMAND = [sys.executable, "-m", "neuralq"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_csv(tmp_path / "log.csv", *held_log())
    return tmp_path


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def train(folder, text, *arguments, code=0):
    (folder / "job.toml").write_text(text)
    return run("train", "job.toml", *arguments, code=code)


def summary(path):
    return json.loads((path / "summary.json").read_text())


def curves(path):
    events = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_a_csv_of_example_iv_b_gives_the_riccati_gain_and_a_full_run_folder(folder, smooth_log):
    rows = smooth_log.excerpt()
    write_csv(folder / "log.csv", rows.states, rows.inputs, 0.01)
    output = train(folder, LOG + "hold = false\n" + PROBLEM + '[q]\nkind = "quadratic"\n')
    out = folder / "runs/job"
    assert "u = -0.3684*x1 - 0.635*x2" in output
    assert relative(summary(out)["gain"], IV_B_GAIN) < 1e-5
    assert (summary(out)["verdict"], summary(out)["reasons"], summary(out)["samples"]) == (
        "accepted",
        [],
        len(rows),
    )
    assert relative(nq.load(out).controller()([1, 2]), -IV_B_GAIN @ [1, 2]) < 1e-5
    assert curves(out)["gain/u/x1"][-1][1] == pytest.approx(IV_B_GAIN[0, 0])
    assert {"loss/galerkin", "bellman/held_out"} <= curves(out).keys()
    assert EventAccumulator(str(out)).Reload().Tags()["images"] == ["value_and_policy"]
    assert "Bellman error" in run("evaluate", out, "--log", "log.csv")
    assert "doing nothing" in run("evaluate", out, "--plant", "linear")
    run("export", out, "--onnx", "q.onnx")
    assert (folder / "q.onnx").stat().st_size > 0


def test_a_tracker_goes_from_a_csv_to_plotted_steps_and_onnx(folder):
    y, u, _ = Lags(fed=True).log()
    write_csv(folder / "log.csv", y, u, 0.1, "t,y,u,feed")
    log = LOG.replace('states = ["x1", "x2"]', 'outputs = ["y"]\ndisturbances = ["feed"]')
    output = train(folder, log + '[problem]\ntrack = ["y"]\nlimits = { u = [-1, 1], y = [-inf, 0.5] }', "--out", "out")
    found = summary(folder / "out")
    assert (found["track"], found["disturbances"]) == (["y"], ["feed"])
    assert 1.4 < found["margins"]["peak_sensitivity"] <= 1.6
    run("evaluate", "out")
    run("export", "out", "--onnx", "q.onnx", "--applied", "--flags", "--c", "c")
    assert "#define CONTROLLER_DISTURBANCES 1" in (folder / "c/controller.h").read_text()
    assert "The set point of y steps up" in (folder / "out/report.html").read_text(encoding="utf-8")
    assert all((folder / "out" / name).stat().st_size > 10_000 for name in ("steps.png", "evaluation-1-steps.png"))
    # The printed cost, given back, is the same problem.
    cost = re.search(r"chosen cost +(.*)", output)[1]
    train(folder, log + f'[problem]\ntrack = ["y"]\ncost = "{cost}"', "--out", "again")
    controllers = [nq.load(folder / each).controller() for each in ("out", "again")]
    first, second = ([each(0, 0, setpoint=setpoint) for setpoint in (0, 0.001)][1] for each in controllers)
    assert second == pytest.approx(first, rel=0.1)


def test_a_sweep_and_rounds_carry_set_points_and_disturbances(folder):
    (folder / "my_heater.py").write_text(
        "import neuralq as nq\nclass Heater(nq.Plant):\n    states, inputs = ['T'], ['power', 'draught']\n"
        "    disturbances = ['draught']\n"
        "    def __call__(self, x, u):\n        return u[:, :1] - 0.5 * u[:, 1:] - x\n"
    )
    plant, costs = (
        '[plant]\nname = "my_heater:Heater"\nsamples = 3000\n',
        [f"(T - setpoint(T))**2 + {each}*rate(power)**2" for each in (0.01, 1)],
    )
    train(folder, plant + f'[excitation]\n[problem]\ntrack = "T"\n[sweep]\ncost = {costs}', "--out", "sweep")
    train(folder, plant + '[problem]\ntrack = "T"\nrates = { power = 5 }', "--out", "rounds")
    assert "Steps in the set points" in run("evaluate", "rounds")
    assert summary(folder / "rounds")["samples"] <= 3000
    errors = []
    for name in ("sweep/1", "sweep/2", "rounds"):
        controller, y, path = nq.load(folder / name).controller(), 0.0, []
        for _ in range(600):
            y += (1 - np.exp(-0.05)) * (controller(y, setpoint=0.1, disturbance=0.2)[0] - 0.1 + 0.3 - y)
            path.append(abs(y - 0.1))
        assert path[-1] < 1e-6
        errors.append(sum(path))
    assert errors[0] < errors[1] / 2


def test_a_run_never_overwrites_another(folder):
    train(folder, LOG + PROBLEM)
    before = (folder / "runs/job/q.safetensors").stat().st_mtime_ns
    assert "runs/job-2" in run("train", "job.toml")
    assert "never overwrites" in run("train", "job.toml", "--out", "runs/job", code=2)
    assert "never overwrites" in run("train", "job.toml", "--out", ".", "--resume", code=2)
    assert "already finished" in run("train", "job.toml", "--out", "runs/job", "--resume")
    assert "problem.discount was 0.1" in train(folder, LOG + PROBLEM.replace("0.1", "0.2"), "--resume", code=2)
    assert (folder / "runs/job/q.safetensors").stat().st_mtime_ns == before


def test_a_users_own_files_are_never_touched(folder):
    (folder / "config.toml").write_text(text := "# mine\n" + LOG + PROBLEM)
    assert "never overwrites" in run("train", "config.toml", "--out", ".", "--resume", code=2)
    assert (folder / "config.toml").read_text() == text
    (folder / "out").mkdir()
    (folder / "out/data.partial").write_text("mine")
    assert "never overwrites" in train(folder, LOG + PROBLEM.replace("u**2", "abs(u)"), "--out", "out", code=2)
    assert (folder / "out/data.partial").read_text() == "mine"


@pytest.mark.parametrize("kind", [f'"mlp"\nlayers = {[4096] * 16}', '"polynomial"\ndegree = 64'], ids=["mlp", "basis"])
def test_what_memory_cannot_hold_is_refused(folder, kind):
    (folder / "job.toml").write_text(f"{LOG}{PROBLEM}[q]\nkind = {kind}")
    done = subprocess.run(
        [*COMMAND, "train", "job.toml"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and re.fullmatch("Error: .* GB of memory.*\n", done.stderr)


def test_a_damaged_summary_is_named(folder):
    train(folder, LOG + PROBLEM, "--out", "out")
    (folder / "out/summary.json").write_text("{}")
    assert "summary.json is damaged" in run("train", "job.toml", "--out", "out", "--resume", code=2)


def test_odd_names_stay_text_on_a_narrow_console(folder):
    write_csv(folder / "log.csv", *held_log())
    (folder / "log.csv").write_text((folder / "log.csv").read_text().replace("x1,x2", r"θ,$\x_$", 1), encoding="utf-8")
    text = LOG.replace('"x1", "x2"', r"""'θ', '$\x_$'""") + "[problem]\nQ = [[1, 0], [0, 1]]\nR = 1\ndiscount = 0.1"
    (folder / "job.toml").write_text(text, encoding="utf-8")
    done = subprocess.run(
        [*COMMAND, "train", "job.toml", "--out", "out"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert done.returncode == 0 and rb"\u03b8" in done.stdout
    assert nq.load(folder / "out").names == ["θ", r"$\x_$"] and (folder / "out/value_and_policy.png").exists()


def test_the_fingerprint_covers_every_row_and_reward():
    x, u = np.tile(held_log(rows=1000)[0], (100, 1)), np.zeros((100_000, 1))
    prints = set()
    for row, reward in [(0, 0), (1500, 0), (99_000, 0), (0, 1)]:
        changed = x.copy()
        changed[row] += 1e-9
        data = nq.Recording.from_arrays(changed, u, period=1, rewards=u + reward)
        prints.add(tuple(Checkpoints(None, data).fingerprint))
    assert len(prints) == 4


def test_event_files_of_one_second_are_read_in_order(folder, monkeypatch):
    """The count in their names goes from 9 to 10."""
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(9))
    time.sleep(1 - time.time() % 1)
    for last_step, steps in [(0, [1, 2, 3]), (2, [3, 4])]:
        with closing(nq.TensorBoard(folder, last_step=last_step)) as board:
            for step in steps:
                board.writer.add_scalar("loss", step, step)
    assert curves(folder)["loss"] == [(step, step) for step in (1, 2, 3, 4)]


def test_a_rejection_saves_no_controller(folder):
    assert "only covers x1" in train(folder, LOG + PROBLEM.replace("x1**2", "(x1 - 9)**2"), "--out", "out", code=3)
    assert summary(folder / "out")["verdict"] == "rejected"
    assert not (folder / "out/q.safetensors").exists()
    run("train", "job.toml", "--out", "out", "--resume", code=3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (LOG + PROBLEM.replace("discount", "discont"), "Did you mean discount?"),
        (LOG + PROBLEM.replace("0.1", "nan"), "problem.discount"),
        (LOG + PROBLEM.replace("discount = 0.1", ""), "needs a discount"),
        (LOG + PROBLEM.replace("x2", "x3"), "uses x3"),
        (LOG + PROBLEM.replace("u**2", "abs(u)"), "quadratic in the input"),
        (LOG + PROBLEM + "[train]\nsteps = 1.5", "train.steps"),
        (LOG + PROBLEM + '[train]\noptimizer = "fast"', "Give one of Adam"),
        (LOG + PROBLEM + '[q]\nkind = "mlp"\n[train]\nsolver = "online"\nloss = "bell-galerkin"', "linear basis"),
        (LOG + PROBLEM + '[q]\nkind = "polynomial"\ndegree = 1000000', "q.degree"),
        (LOG + PROBLEM + '[q]\nkind = "mlp"\nlayers = [99999]', "q.layers"),
        (LOG.replace("log*", "none*") + PROBLEM, "No file matches"),
        (LOG.replace('"t"', '"clock"') + PROBLEM, "no column 'clock'"),
        (LOG + "period = 0.1\n" + PROBLEM, "either time"),
        (LOG + '[problem]\ntrack = ["x1", "x2"]', "can hold only 1"),
        (LOG + '[problem]\ntrack = ["x1"]\nrates = { x1 = 1 }', "rates names 'x1'"),
        (LOG + '[problem]\ntrack = ["x1"]\npeak_sensitivity = 0.9', "above 1"),
        (LOG + '[problem]\ntrack = ["x1"]\ncost = "x1**2 + rate(u)**2"', "not least where it equals its set point"),
        (LOG + '[problem]\ntrack = ["x1"]\ncost = "(x1 - setpoint(x1))**2"', "strictly convex"),
        (LOG + PROBLEM.replace("x2", "setpoint(x2)"), "not tracked"),
        (PROBLEM, "one source"),
        ('[plant]\nname = "absent:Plant"\n' + PROBLEM, "cannot be made"),
        ('[plant]\nname = "linear"\n[excitation]\nfeedback = [[1, 2], [3]]\n' + PROBLEM, "differ in length"),
        ('[plant]\nname = "linear"\noptions = { A = [[1, 2], [3]] }\n' + PROBLEM, "cannot be made"),
        ('[plant]\nname = "linear"\noptions = { noise = "some" }\n' + PROBLEM, "cannot be made"),
        ('[gym]\nid = "Pendulum-v1"\noptions = { g = "high" }', "does not run with the options"),
        ('[gym]\nid = "FrozenLake-v1"', "make them a Box"),
        ("[log", "not valid TOML"),
        ("#" * 1_000_001, "too large"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_input_gets_one_message_and_leaves_nothing(folder, text, complaint):
    output = train(folder, text, "--out", "out", code=2)
    assert complaint in output and output.count("\n") == 1
    assert not (folder / "out").exists()


def test_help_and_a_config_error_need_no_torch(folder):
    (folder / "job.toml").write_text(LOG + PROBLEM.replace("x2", "x3"))
    for arguments, code in [(["--help"], 0), (["train", "job.toml"], 2)]:
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
        )
        assert done.returncode == code and " torch\n" not in done.stderr


def test_init_writes_a_config_that_trains(folder):
    write_csv(folder / "rig.csv", *held_log(), header="Time (s),Angle (rad),Speed,Torque (Nm)")
    run("init", "rig.csv")
    assert "torque = " in run("train", "rig.toml")
    assert "exists already" in run("init", "rig.csv", code=2)


def test_the_example_configs_are_valid(folder):
    run("examples", "copied")
    assert len([read_config(path) for path in (folder / "copied").iterdir()]) == len(list((ROOT / "configs").iterdir()))


def test_a_plant_of_your_own_and_a_sweep_of_costs(folder):
    (folder / "my_tank.py").write_text(
        "import neuralq as nq\nclass Tank(nq.Plant):\n    states, inputs = ['level'], ['flow']\n"
        "    def __call__(self, x, u):\n        return u - x\n"
    )
    text = '[plant]\nname = "my_tank:Tank"\nsamples = 600\n[excitation]\nfrequencies = [1, 2.3]\n'
    train(folder, text + "[problem]\nQ = 1\ndiscount = 0\n[sweep]\nR = [1, 0.125]", "--out", "out")
    np.testing.assert_allclose(
        [summary(folder / "out" / each)["gain"][0][0] for each in "12"], [2**0.5 - 1, 2], rtol=1e-4
    )
    assert "gain/flow/level" in curves(folder / "out/2")
    assert "doing nothing" in run("evaluate", "out/2")


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        (LOG + PROBLEM + NETWORK.format(900), [300, 600, 800]),
        (LOG + PROBLEM + NETWORK.format(300) + "[sweep]\nseeds = 2", [100]),
        ('[gym]\nid = "Pendulum-v1"\nsamples = 1500\n[q]\nkind = "mlp"\n[train]\nsteps = 300', [150]),
        ('[gym]\nid = "Pendulum-v1"\nsamples = 1500\n[train]\nrehearse = false', [15]),
        ('[gym]\nid = "Pendulum-v1"\nsamples = 1000\n', [5]),
        (
            LOG + '[problem]\ntrack = "x1"\ncost = "(x1 - setpoint(x1))**2 + rate(u)**2"\n'
            '[q]\nkind = "mlp"\n[train]\nsteps = 1500',
            [700],
        ),
    ],
    ids=["network", "sweep", "rounds", "rbf rounds", "table rounds", "tracking network"],
)
def test_a_stopped_run_resumes_bit_for_bit_with_one_curve(folder, monkeypatch, text, stops):
    (folder / "job.toml").write_text(text)
    code = CliRunner().invoke(app, ["train", "job.toml", "--out", "whole"]).exit_code
    report = Checkpoints.__call__
    for stop in stops:

        def interrupted(self, progress, stop=stop):
            self.interrupted |= progress.step >= stop
            report(self, progress)

        with monkeypatch.context() as patch:
            patch.setattr(Checkpoints, "__call__", interrupted)
            assert "--resume" in run("train", "job.toml", "--out", "parts", "--resume", code=130)
        assert (folder / "parts/resume.safetensors").exists()
    run("train", "job.toml", "--out", "parts", "--resume", code=code)
    assert code == 0
    for whole in (folder / "whole").rglob("q.safetensors"):
        parts = folder / "parts" / whole.relative_to(folder / "whole")
        assert whole.read_bytes() == parts.read_bytes()
        losses = [
            {tag: curve for tag, curve in curves(each.parent).items() if "loss" in tag} for each in (whole, parts)
        ]
        assert losses[0] == losses[1] != {}


def test_a_killed_process_resumes_unless_its_data_have_changed(folder):
    train(folder, LOG + PROBLEM + NETWORK.format(2500), "--out", "whole")
    process = subprocess.Popen([*COMMAND, "train", "job.toml", "--out", "parts"])
    while not (folder / "parts/resume.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    assert "Another run is at work" in run("train", "job.toml", "--out", "parts", "--resume", code=2)
    process.send_signal(signal.SIGKILL)
    assert process.wait() < 0
    write_csv(folder / "log.csv", *held_log(seed=1))
    assert "data have changed" in run("train", "job.toml", "--out", "parts", "--resume", code=2)
    write_csv(folder / "log.csv", *held_log())
    run("train", "job.toml", "--out", "parts", "--resume")
    assert (folder / "whole/q.safetensors").read_bytes() == (folder / "parts/q.safetensors").read_bytes()


def start_ranks(out):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [*COMMAND, "train", "job.toml", "--out", out]
    return [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]


@pytest.mark.parametrize("extra", ["", '[train]\nsteps = 300\nbatch_size = 255\n[q]\nkind = "quadratic"'])
def test_two_ranks_with_uneven_shares_give_the_single_process_answer(folder, extra):
    for i, rows in enumerate([2500, 300, 1100]):
        write_csv(folder / f"log{i or ''}.csv", *held_log(rows=rows, seed=i, process=0.02, sensor=0.003))
    train(folder, LOG + PROBLEM + extra, "--out", "one")
    assert [process.wait(120) for process in start_ranks("two")] == [0, 0]
    assert relative(summary(folder / "two")["gain"], summary(folder / "one")["gain"]) < 1e-7
    assert len(list((folder / "two").glob("events*"))) == 1


@pytest.mark.parametrize("extra", ["", "[train]\nrehearse = false"])
def test_torchrun_learns_a_swing_up(folder, extra):
    rows = swing_log().excerpt()
    table = np.c_[rows.time, rows.states, rows.inputs]
    for name, part in zip(["log.csv", "log2.csv"], np.array_split(table, 2), strict=True):
        np.savetxt(folder / name, part, delimiter=",", header="t,angle,speed,torque", comments="")
    log = LOG.replace('"x1", "x2"', '"angle", "speed"').replace('"u"', '"torque"')
    problem = f'cost = "{SWING_UP.cost}"\ndiscount = 0.3\nangles = ["angle"]\nlimits = {{ torque = [-2, 2] }}\n'
    (folder / "job.toml").write_text(f"{log}[problem]\n{problem}{extra}")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    subprocess.run([*launcher, "-m", "neuralq", "train", "job.toml", "--out", "out"], check=True, timeout=300)
    assert summary(folder / "out")["method"]["kind"] == ("rbf" if extra else "table")
    assert swing_cost(nq.load(folder / "out")) < 0.14


def test_two_ranks_fit_one_surrogate_to_outputs(folder):
    for i, rows in enumerate([2500, 1400]):
        write_csv(folder / f"log{i or ''}.csv", *held_log(rows=rows, seed=i, sensor=0.003, excitation=3, delay=3))
    text = LOG.replace('states = ["x1", "x2"]', 'outputs = ["x1"]') + PROBLEM.replace("x2**2 + ", "0.1*")
    train(folder, text, "--out", "one")
    assert [process.wait(120) for process in start_ranks("two")] == [0, 0]
    one, two = (nq.load(folder / each / "q.safetensors").controller() for each in ("one", "two"))
    readings = 0.1 * np.sin(np.arange(100) / 10)[:, None]
    assert relative(np.stack([two(y) for y in readings]), np.stack([one(y) for y in readings])) < 1e-4


@pytest.mark.parametrize(("strength", "cause"), [(-1, "reversed"), (10, "far more strongly")])
def test_evaluate_rejects_a_changed_actuator(folder, strength, cause):
    train(folder, LOG + PROBLEM, "--out", "out")
    x, u = held_log(seed=1)
    write_csv(folder / "changed.csv", x, u / strength)
    assert cause in " ".join(run("evaluate", "out", "--log", "changed.csv", code=3).split())


def test_a_lost_rank_ends_the_job_with_a_clear_error(folder):
    (folder / "job.toml").write_text(LOG + PROBLEM + NETWORK.format(1_000_000))
    first, second = start_ranks("out")
    while not (folder / "out/resume.safetensors").exists():
        assert first.poll() is None
        time.sleep(0.05)
    second.kill()
    assert "lost contact" in first.communicate(timeout=60)[1]
    assert first.returncode == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("extra", ["", '[q]\nkind = "mlp"', '[q]\nkind = "mlp"\n[sweep]\nseeds = 3'])
def test_a_gpu_learns_the_same_controller(folder, extra):
    text = '[plant]\nname = "linear"\n[excitation]\namplitude = 3\n' + PROBLEM + extra
    x = torch.randn(100, 2, generator=torch.Generator().manual_seed(0)) / 3
    for device in ("cpu", "cuda"):
        train(folder, text, "--out", device, "--device", device)
    cpu, cuda = (nq.load(min((folder / each).rglob("q.safetensors"))).policy(x) for each in ("cpu", "cuda"))
    assert relative(cuda, cpu) < (0.1 if extra else 1e-6)
