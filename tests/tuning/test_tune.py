"""Real tuning runs on the CPU: interrupted, resumed, shared and farmed out."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tvm.rpc
from tvm import relax, te

import tvm_fp8
from tests.support.tuning_cases import SMALL, assert_multiplies, task_of, write
from tvm_fp8 import cli
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.records import folders
from tvm_fp8.runtime.workers import Failure
from tvm_fp8.tuning import farm, session

psutil = pytest.importorskip("psutil")

DATA = Path(__file__).parent / "data"
LOOPBACK = "127.0.0.1"
COMMAND = ["tune", "32x64x128", "--target", "llvm", "--trials"]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in processes)
    return True


def test_runs_share_a_folder_lose_nothing_when_stopped_and_resume(records, capsys):
    code = (  # a background job starts with SIGINT ignored
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "import tvm_fp8.cli as c, tvm_fp8.runtime.workers as w; w.cores = lambda: 1; exit(c.main())"
    )
    command = [sys.executable, "-c", code, *COMMAND, "64"]
    interrupted, killed = runs = [
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) for _ in range(2)
    ]
    try:
        wait_until(lambda: len([x for x in records.glob("*/*record.json") if x.stat().st_size]) == 2)
        workers = [child for run in runs for child in psutil.Process(run.pid).children()]
        finished = folders.read(records)
        os.killpg(interrupted.pid, signal.SIGINT)  # as a terminal does
        killed.kill()
        assert "the same command resumes" in interrupted.communicate(timeout=60)[1]
    finally:
        for run in runs:
            run.kill()
            run.communicate()
    assert interrupted.returncode == 130
    wait_until(lambda: not alive(workers))
    kept = folders.read(records)
    assert set(finished) <= set(kept) and not any(trial.failure for trial in kept)

    before = {trial.record for trial in kept}
    assert cli.main([*COMMAND, str(len(before) + 1)]) == 0
    new, winner = folders.read(records)[len(kept) :]
    assert new.record not in before and winner.won
    out = capsys.readouterr().out
    assert "speed-up" in out and winner.record.settings in out
    assert (records / "tuning.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main([*COMMAND, "1"]) == 0 and len(folders.read(records)) == len(kept) + 2


@contextlib.contextmanager
def tracker():
    pytest.importorskip("tornado")
    from tvm.rpc.tracker import Tracker

    started = Tracker(LOOPBACK, 29190, 29290, silent=True)
    try:
        yield started.port
    finally:
        started.terminate()


def test_a_farm_finishes_when_one_of_two_servers_is_killed(records):
    task, killed = task_of(SMALL, "llvm"), []
    with tracker() as port:
        servers = [
            tvm.rpc.Server(LOOPBACK, 29290, 29390, tracker_addr=(LOOPBACK, port), key="cpu", silent=True)
            for _ in range(2)
        ]

        def kill_the_one_in_use(_task, trials):
            if len(trials) == 2:
                killed.append(next(x for x in servers if psutil.Process(x.proc._proc.pid).children()))
                killed[0].terminate()

        try:
            address = f"{LOOPBACK}:{port}/cpu"
            with session.Session(task.space.target, records, address, on_trial=kill_the_one_in_use) as run:
                outcome = run.tune(task, 4)
        finally:
            for server in servers:
                server.terminate()
    assert killed and [trial.failure for trial in outcome.trials] == [None] * 4
    assert tvm_fp8.explain(task.func, "llvm")[0].source == "user"
    assert_multiplies(tvm_fp8.compile(task.func, "llvm"))


def test_a_farm_with_no_server_says_so(monkeypatch):
    monkeypatch.setattr(farm, "PATIENCE", 0.1)
    with tracker() as port:
        empty = farm.Farm(f"{LOOPBACK}:{port}/cpu")
        with contextlib.closing(empty), pytest.raises(tvm_fp8.Error, match="no server with the key 'cpu'"):
            empty.run(None)


def test_a_farm_with_no_tracker_says_so(records):
    with socket.socket() as ours:  # bound and not listening, so it refuses
        ours.bind((LOOPBACK, 0))
        with pytest.raises(tvm_fp8.Error, match="cannot reach an RPC tracker"):
            tvm_fp8.tune(gemm_func(SMALL), "llvm", farm=f"{LOOPBACK}:{ours.getsockname()[1]}/cpu")


class Scripted:
    """Stands in for the builder and the runner. A kernel is its config's index, and the clocks slow down."""

    workers = ()

    def __init__(self, task, times):
        self.task, self.times, self.runs = task, times, 0

    def build(self, func, _target):
        return self.soon(lambda: self.task.space.index(*session.annotations.records(func)))

    def run(self, _signature, reference, candidates, effort):
        self.runs += 1
        return self.soon(lambda: [self.runs * self.times(x, self.runs) for x in (reference, *candidates)])

    def close(self):
        pass

    @staticmethod
    def soon(work):
        future = session.Future()
        try:
            future.set_result(work())
        except Failure as failure:
            future.set_exception(failure)
        return future


def test_drift_is_cancelled_and_a_finalist_that_fails_does_not_win(records):
    task = task_of(SMALL, "llvm")

    def times(index, run):
        if index == 3 or (index == 1 and run > 4):
            raise Failure('is "wrong"\nµ')
        return [4e-5, 1e-5, 2e-5][index]

    with session.Session(task.space.target, records) as run:
        run._builder = run._runner = Scripted(task, times)
        for index in range(4):
            run.try_all(task, [task.space.record(index)])
        outcome = run.tune(task, 4)
    assert [bool(trial.failure) for trial in outcome.trials] == [False, True, False, True]
    assert outcome.winner.record == task.space.record(2)
    assert (outcome.heuristic_seconds, outcome.winner.seconds) == pytest.approx((4e-5, 2e-5))


def test_a_symbolic_m_is_tuned_for_each_step_of_rows(records, capsys):
    tasks = [task_of(GemmSpec(64, 128, expected_rows=rows), "llvm") for rows in (16, 112)]
    for task in tasks:
        write(
            records / "elsewhere",
            task,
            (task.space.configs[0], 2e-5),
            (task.space.configs[1], 1e-5, None, 1.0),
        )
    func = gemm_func(GemmSpec(64, 128))
    database = tvm_fp8.tune(func, "llvm", work_dir=records / "elsewhere", trials=2, rows=[1, 9, 100])
    out = capsys.readouterr().out
    assert [line.split()[0] for line in out.splitlines()[1:3]] == ["m=16", "m=112"] and "2.000" in out
    assert "export TVM_FP8_RECORDS=" in out and len(database) == 4


def test_a_relax_module_is_tuned_by_the_kernels_that_it_compiles_to(records, capsys):
    a, b = (relax.Var("x", relax.TensorType([rows, 128], "float8_e4m3fn")) for rows in (32, 64))
    builder = relax.BlockBuilder()
    with builder.function("main", [a, b]):
        with builder.dataflow():
            out = builder.emit_output(relax.op.linear(a, b, out_dtype="float32"))
        builder.emit_func_output(out)
    task = task_of(SMALL, "llvm")
    write(records, task, (task.space.configs[0], 2e-5), (task.space.configs[1], 1e-5, None, 1.0))
    assert len(tvm_fp8.tune(builder.get(), "llvm", trials=2)) == 2
    assert [(x.source, x.config) for x in tvm_fp8.explain(builder.get(), "llvm")] == [
        ("user", task.space.configs[1])
    ]


def add_one():
    x = te.placeholder((8,), "float32")
    return te.create_prim_func([x, te.compute((8,), lambda i: x[i] + 1)])


def any_depth():
    depth = te.var("depth", "int64")
    a, b = (te.placeholder((16, depth), "float8_e4m3fn") for _ in range(2))
    k = te.reduce_axis((0, depth))
    out = te.compute((16, 16), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k))
    return te.create_prim_func([a, b, out])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mod": add_one()}, "no unscheduled matmul"),
        ({"mod": any_depth()}, "only M and the batch may be symbolic"),
        ({"mod": "matmul"}, "pass a PrimFunc"),
        ({"trials": 0}, "positive integers"),
        ({"rows": [16, 2.5]}, "positive integers"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"target": "gfx942"}, "no gfx942 GPU"),
        ({"farm": "cpu"}, "is not HOST:PORT/KEY"),
        ({"work_dir": DATA / "dense.json" / "x"}, "cannot keep records in"),
    ],
)
def test_bad_input_is_refused(records, change, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        tvm_fp8.tune(**{"mod": gemm_func(SMALL), "target": "llvm", **change})


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fast", "block"])
def test_every_candidate_on_the_gpu_is_right(records, mode):
    assert cli.main(["tune", "100x768x2048", "--mode", mode, "--trials", "12"]) == 0
    failures = [trial.failure for trial in folders.read(records) if trial.failure]
    assert [failure for failure in failures if not failure.startswith("build")] == []
