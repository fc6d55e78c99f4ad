"""Build `executor.cpp` against the torch that is installed, once, and keep it in a cache."""

import atexit
import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import torch

from .. import _compat

SOURCE = Path(__file__).with_name("executor.cpp")
TORCH = Path(torch.__file__).parent
FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fvisibility=hidden", "-fPIC", _compat.ABI_FLAG]
DIGEST_BYTES = hashlib.sha256().digest_size

# Runs a command, and kills its own process group if our end of its input closes, as it does
# however this process dies.
WATCHDOG = 'exec 3<&0; (read _ <&3; kill 0) & "$@"; status=$?; kill $!; wait; exit $status'

_running: dict[int, subprocess.Popen[bytes]] = {}  # by the process that started it


class BuildError(Exception):
    pass


def library_path() -> Path:
    """The name covers all that the binary depends on, so an upgrade never finds an old one."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "normops"
    facts = torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver()
    key = hashlib.sha256(SOURCE.read_bytes() + repr((facts, FLAGS)).encode()).hexdigest()[:16]
    return Path(os.environ.get("NORMOPS_CACHE_DIR") or cache) / f"executor-{key}.so"


def is_intact(path: Path) -> bool:
    """The file ends in its own checksum. Loading a damaged one could crash the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def command(output: Path, *flags: str) -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    compiler = next((each for each in map(shlex.split, names) if shutil.which(each[0])), None)
    if compiler is None:
        raise BuildError("there is no C++ compiler. Install g++, or set CXX to one")
    return [
        *compiler, *FLAGS, *flags, "-pipe", "-shared", "-isystem", str(TORCH / "include"),
        str(SOURCE), "-o", str(output), f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl",
    ]  # fmt: skip


def build(path: Path) -> None:
    """Return once `path` is intact. Of several processes, one compiles and the others wait."""
    import fcntl  # Windows lacks this module, and never builds.

    command(path)  # This raises if there is no compiler.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            work = path.with_suffix(".tmp")
            try:
                # This kind of lock ends with its process, and a forked child does not hold it.
                fcntl.lockf(lock, fcntl.LOCK_EX)
            except OSError:  # Some network file systems have no locks, so each process builds.
                work = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
            if is_intact(path):
                return
            shutil.rmtree(work, ignore_errors=True)  # A killed build may have left it.
            work.mkdir()
            try:
                _compile(command(work / path.name), work)
                content = (work / path.name).read_bytes()
                (work / path.name).write_bytes(content + hashlib.sha256(content).digest())
                (work / path.name).replace(path)
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise BuildError(
            f"its cache cannot be written ({error}). Set NORMOPS_CACHE_DIR to where it can"
        ) from error


def _compile(arguments: list[str], work: Path) -> None:
    # Its output goes to a file, because forked workers would keep a pipe from ever ending.
    with open(work / "log", "w+b") as log:
        child = _running[os.getpid()] = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG, "normops-build", *arguments],
            stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True,
            env=os.environ | {"TMPDIR": str(work)},
        )  # fmt: skip
        try:
            child.wait()
        finally:
            stop()
        if child.returncode:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            errors = [line for line in lines if "error" in line] or lines or [""]
            raise BuildError(f"its build ended with status {child.returncode}. {errors[0]}".strip())


@atexit.register
def stop() -> None:
    """End this process's build, with all that the compiler has started."""
    if child := _running.pop(os.getpid(), None):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        child.stdin.close()  # type: ignore[union-attr]


def _let_go() -> None:
    """A forked child must not keep the watchdog's input open."""
    while _running:
        _running.popitem()[1].stdin.close()  # type: ignore[union-attr]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
