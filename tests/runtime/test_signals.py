"""Real signals to real processes. Each process reports when it reaches the moment under test."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent, indent
from urllib.request import ProxyHandler, build_opener

import pytest

from groundling.data.safe_writes import replace_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it lists processes in /proc")

TIMEOUT_SECONDS = 300
# The body replaces the commands, inside the real entry point.
SCRIPT = """
import os, signal, sys, tempfile, time
from pathlib import Path
import groundling.__main__, groundling.cli.main
from groundling.runtime import signals
from groundling.data.safe_writes import replace_file

signals.WORKER_TIMEOUT_SECONDS = signals.UNWIND_TIMEOUT_SECONDS = signals.EXIT_TIMEOUT_SECONDS = 600

def wait_for_signal(*_):
    os.write(1, b"ready\\n")
    for _ in range(60_000):
        time.sleep(0.01)

def command():
{body}

groundling.cli.main.main = command
groundling.__main__.main()
"""


def list_session_processes(session_id):
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session, *_ = path.read_text().rpartition(")")[2].split()
            if int(session) == session_id and state != "Z":
                process_ids.append(int(path.parent.name))
    return process_ids


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_python(directory, *arguments):
    """`directory` is the process's working and temporary directory."""
    with subprocess.Popen(
        ["env", "--default-signal", sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"TMPDIR": str(directory)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def start_command(directory, body, ready_count=1):
    with start_python(directory, "-c", SCRIPT.format(body=indent(dedent(body), "    "))) as process:
        assert [process.stdout.readline() for _ in range(ready_count)] == ["ready\n"] * ready_count
        yield process


def collect_outcome(process, directory):
    """The exit status, standard error and remaining files, once every process of the session has ended."""
    _, error_output = process.communicate(timeout=TIMEOUT_SECONDS)
    wait_until(lambda: not list_session_processes(process.pid))
    return process.returncode, error_output, sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_while_writing_keeps_the_earlier_file(tmp_path, number):
    (tmp_path / "out.csv").write_text("earlier")
    body = """
        with replace_file(Path("out.csv")) as file:
            file.write(b"later")
            wait_for_signal()
    """
    with start_command(tmp_path, body) as process:
        process.send_signal(number)
        assert collect_outcome(process, tmp_path) == (-number, "", ["out.csv"])
    assert (tmp_path / "out.csv").read_text() == "earlier"


@pytest.mark.parametrize("module", ["signal", "typing", "cyclopts", "numpy"])
def test_ctrl_c_during_an_import_prints_nothing(tmp_path, module):
    code = f"""
        import os, sys
        def interrupt_import(event, arguments):
            if event == "import" and arguments[0] == {module!r}:
                os.kill(os.getpid(), 2)
        sys.addaudithook(interrupt_import)
        from groundling.__main__ import main
        main()
    """
    with start_python(tmp_path, "-c", dedent(code), "match", "rows.csv") as process:
        status, error_output, _ = collect_outcome(process, tmp_path)
    assert status in (-signal.SIGINT, 128 + signal.SIGINT)
    assert error_output == ""


def test_further_signals_do_not_interrupt_cleanup(tmp_path):
    body = """
        try:
            wait_for_signal()
        finally:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            Path("cleaned").touch()
    """
    with start_command(tmp_path, body) as process:
        process.send_signal(signal.SIGINT)
        assert collect_outcome(process, tmp_path) == (-signal.SIGINT, "", ["cleaned"])


LOST_INTERRUPTS = {
    "discarded by a destructor": """
        type("Resource", (), {"__del__": wait_for_signal})()
        wait_for_signal()
    """,
    "discarded by a native callback": """
        import ctypes
        ctypes.CFUNCTYPE(None)(wait_for_signal)()
        wait_for_signal()
    """,
    "converted by an import": """
        try:
            wait_for_signal()
        except BaseException as error:
            raise ImportError("initialization failed") from error
    """,
}


@pytest.mark.parametrize("cause", LOST_INTERRUPTS)
def test_lost_interrupt_still_ends_the_process(tmp_path, cause):
    with start_command(tmp_path, LOST_INTERRUPTS[cause]) as process:
        process.send_signal(signal.SIGINT)
        assert collect_outcome(process, tmp_path) == (-signal.SIGINT, "", [])


def test_native_code_that_never_returns_leaves_no_partial_file(tmp_path):
    body = """
        import ctypes
        signals.UNWIND_TIMEOUT_SECONDS = 0
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so that it does not end the call
        with replace_file(Path("out.csv")), tempfile.TemporaryDirectory():
            ctypes.CDLL(None).system(b"echo ready; exec >&- 2>&-; while kill -0 $PPID; do sleep 0.1; done")
    """
    with start_command(tmp_path, body) as process:
        process.terminate()
        assert collect_outcome(process, tmp_path) == (128 + signal.SIGTERM, "", [])


def test_signal_to_a_forked_child_does_not_stop_the_command(tmp_path):
    body = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        signals.UNWIND_TIMEOUT_SECONDS = 0
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(600)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        Path(f"status {child.exitcode}").touch()
    """
    with start_command(tmp_path, body, ready_count=0) as process:
        assert collect_outcome(process, tmp_path) == (0, "", ["status -15"])


WORKERS = {
    "pool": """
        from groundling.runtime.parallel import parallel_map
        def run_task(_):
            with tempfile.TemporaryDirectory():
                wait_for_signal()
        parallel_map(run_task, dict.fromkeys("abcdef"), 2, "")
    """,
    "crew": """
        from contextlib import contextmanager
        from types import SimpleNamespace
        from groundling.runtime.worker_pool import open_worker_pool
        @contextmanager
        def create_member():
            with tempfile.TemporaryDirectory():
                yield SimpleNamespace(work=wait_for_signal)
        with open_worker_pool([create_member] * 2, 2, "test") as call:
            call("work")
    """,
    "doom": """
        from groundling.runtime.parallel import parallel_map
        def run_task(_):
            from groundling.worlds.doom.env import DoomEnv
            with DoomEnv() as env:
                env.reset(seed=0)
                wait_for_signal()
        parallel_map(run_task, dict.fromkeys("ab"), 2, "")
    """,
}


@pytest.mark.parametrize(
    ("kind", "send", "number"),
    [
        ("pool", os.killpg, signal.SIGINT),
        ("pool", os.kill, signal.SIGTERM),
        ("crew", os.killpg, signal.SIGINT),
        ("crew", os.killpg, signal.SIGTERM),
        ("doom", os.kill, signal.SIGTERM),
    ],
)
def test_workers_clean_up_and_exit(tmp_path, kind, send, number):
    with start_command(tmp_path, WORKERS[kind], ready_count=2) as process:
        assert len([*tmp_path.iterdir()]) == 2
        send(process.pid, number)
        assert collect_outcome(process, tmp_path) == (-number, "", [])


def test_sigterm_stops_the_play_server(tmp_path):
    with start_python(tmp_path, "-m", "groundling", "play", "--world", "records") as process:
        url = process.stdout.readline().strip()
        with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_SECONDS) as response:
            assert response.status == 200
        process.terminate()
        status, error_output, files = collect_outcome(process, tmp_path)
    assert (status, files) == (-signal.SIGTERM, [])
    assert error_output.endswith("Open:\n")


@pytest.mark.parametrize(("rename_count", "expected"), [(0, "earlier"), (1, "earlier"), (2, "later")])
def test_interrupt_between_renames_leaves_one_complete_directory(
    tmp_path, monkeypatch, rename_count, expected
):
    (path := tmp_path / "copy").mkdir()
    (path / "earlier").touch()
    rename, completed = Path.rename, []

    def rename_then_interrupt(source, target):
        completed.append(rename(source, target))
        if len(completed) == rename_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_then_interrupt)
    with pytest.raises(KeyboardInterrupt), replace_directory(path) as directory:
        (directory / "later").touch()
        if not rename_count:
            raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == [path, path / expected]
