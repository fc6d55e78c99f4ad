"""Nothing about the C++ executor's build can hurt a job.

The compiler here is a script that waits for a go-ahead and then copies the real build.
"""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch

from normops._runtime import build

from .common import NATIVE, ROOT, output_of

pytestmark = pytest.mark.skipif(not NATIVE, reason="NORMOPS_NATIVE=0")

COMPILER = """#!/bin/sh
echo $$ >> {folder}/started
while [ "$1" != -o ]; do shift; done
echo half > "$2"
while [ ! -e {folder}/go ]; do sleep 0.05; done
cp {library} "$2"
"""
PRELUDE = """
import os, pathlib, threading, time, torch, normops
from normops._runtime.native import native
from tests.common import DEVICE, randn
folder = pathlib.Path(os.environ["CXX"]).parent

def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def executor():
    x = randn(2, 4, 6)
    expected = (x - x.mean(2, True)) / (x.var(2, False, True) + 1e-5).sqrt()
    with normops.explain() as report:
        torch.testing.assert_close(torch.nn.functional.instance_norm(x), expected)
    return next(iter(report.rows)).outcome.split()[-1] + " " + " ".join(report.notes)

def enable():
    normops.enable(device=DEVICE, ops=["instance_norm"])

def started():
    wait_for((folder / "started").exists)

def finish():
    (folder / "go").touch()
    wait_for(lambda: not native.is_building())
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        compiler = folder / "compiler"
        compiler.write_text(COMPILER.format(folder=folder, library=build.library_path()))
        compiler.chmod(0o755)
        self.environment = {"CXX": str(compiler), "NORMOPS_CACHE_DIR": str(self.cache)}
        self.library = self.cache / build.library_path().name

    def run(self, script, **environment):
        code = PRELUDE + textwrap.dedent(script)
        return output_of("-c", code, **self.environment | environment).splitlines()

    @property
    def compilers(self):
        started = self.folder / "started"
        return list(map(int, started.read_text().split())) if started.exists() else []

    def strays(self):
        def alive():
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                try:
                    if os.fsencode(self.folder / "compiler") in path.read_bytes():
                        yield path
                except OSError:
                    continue

        deadline = time.monotonic() + 10
        while (found := list(alive())) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    assert not machine.strays()


def test_a_running_job_takes_the_build_up(machine):
    lines = machine.run("enable(); print(executor()); finish(); executor(); print(executor())")
    assert lines == ["Python The C++ executor is not in use: it is being built.", "C++ "]
    assert machine.run("enable(); print(executor())") == ["C++ "]
    assert len(machine.compilers) == 1
    assert {path.suffix for path in machine.cache.iterdir()} == {".so", ".lock"}


def test_with_several_threads_it_waits_for_the_next_enable(machine):
    lines = machine.run("""
        enable()
        called, done = threading.Event(), threading.Event()
        def other():
            torch.nn.functional.instance_norm(randn(2, 4, 6)); called.set(); done.wait()
        threading.Thread(target=other).start()
        called.wait(); finish(); executor(); print(executor()); done.set()
        enable(); print(executor())
    """)
    assert lines[0].startswith("Python")
    assert "several threads" in lines[0]
    assert lines[1] == "C++ "


def test_eight_ranks_at_once(machine):
    lines = machine.run(
        """
        ranks = []
        for _ in range(8):
            if not (pid := os.fork()):
                enable(); started(); finish(); enable(); os.write(1, (executor() + chr(10)).encode()); os._exit(0)
            ranks.append(pid)
        assert not any(os.waitpid(pid, 0)[1] for pid in ranks)
    """,
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
    )
    assert lines == ["C++ "] * 8
    assert len(machine.compilers) == 1


def test_exit_during_the_build_and_forked_workers(machine):
    lines = machine.run("""
        enable(); started()
        print(sum(torch.utils.data.DataLoader(range(4), num_workers=2)).item())
        print(native.is_building())
    """)
    assert lines == ["6", "True"]
    assert not machine.strays()
    assert not machine.library.exists()


def test_a_job_that_is_killed_during_the_build(machine):
    script = "enable(); started(); print(os.fork() or time.sleep(60), flush=True); time.sleep(60)"
    command = [sys.executable, "-c", PRELUDE + script]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | machine.environment, stdout=subprocess.PIPE
    ) as job:
        worker = int(job.stdout.readline())
        job.kill()
    try:  # a forked worker that outlives it keeps neither the compiler nor the lock
        assert not machine.strays()
        assert machine.run("enable(); finish(); enable(); print(executor())") == ["C++ "]
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_compiler_that_is_killed(machine):
    (line,) = machine.run("""
        enable(); started(); wait_for((folder / "started").read_text)
        os.kill(int((folder / "started").read_text()), 9)
        wait_for(lambda: not native.is_building()); print(executor())
    """)
    assert line.startswith("Python The C++ executor is not in use: its build ended with status 137")
    assert [path.suffix for path in machine.cache.iterdir()] == [".lock"]


def test_a_file_system_without_locks(machine):
    (line,) = machine.run("""
        import errno, fcntl
        def refuse(*_):
            raise OSError(errno.ENOLCK, "No locks available")
        fcntl.lockf = refuse
        enable(), finish(), enable()
        print(executor())
    """)
    assert line.split() == ["C++"]
    assert {path.suffix for path in machine.cache.iterdir()} == {".so", ".lock"}


def test_a_corrupt_file_is_built_again(machine):
    machine.cache.mkdir()
    machine.library.write_bytes(build.library_path().read_bytes()[:9000])
    lines = machine.run("enable(); print(executor()[:6]); finish(); enable(); print(executor())")
    assert lines == ["Python", "C++ "]


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"CXX": "/nowhere/g++"}, "there is no C++ compiler"),
        ({"NORMOPS_CACHE_DIR": "/proc/normops"}, "its cache cannot be written"),
        ({"NORMOPS_NATIVE": "0"}, "NORMOPS_NATIVE=0 turns it off"),
    ],
)
def test_python_serves_where_it_cannot_be_built(machine, environment, reason):
    script = "enable(); wait_for(lambda: not native.is_building()); print(executor())"
    (line,) = machine.run(script, **environment)
    assert line.startswith(f"Python The C++ executor is not in use: {reason}")
    assert not machine.compilers


def test_another_torch_gets_another_file(monkeypatch):
    before = build.library_path()
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    assert build.library_path() != before
