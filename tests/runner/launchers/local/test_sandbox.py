"""The local sandbox, with real agents and no services."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import textwrap
import uuid

import psutil
import pytest
import trustme

from rollmesh.config import load_config
from rollmesh.errors import UsageError
from rollmesh.run.folder import RunFolder
from rollmesh_runner.launchers.agent_env import mesh_variables
from rollmesh_runner.launchers.local.fork_client import NO_ATTEMPT, start_fork_server
from rollmesh_runner.launchers.local.sandbox import bubblewrap
from rollmesh_runner.launchers.local.sandbox.reach import Reach
from tests.support.project import Project, wait_until

needs_sandbox = pytest.mark.skipif(bool(bubblewrap._obstacle()), reason=f"no sandbox: {bubblewrap._obstacle()}")

# Each task is a Python expression, and its output is the value, or the name of the error.
EVALUATOR = """
import json, os, pathlib, socket, subprocess, sys, time

def read(path):
    return pathlib.Path(path).read_text()

def write(path, text="x"):
    return pathlib.Path(path).write_text(text)

def run(task):
    try:
        return eval(task["code"])
    except OSError as error:
        return error.strerror
"""
ABSENT, DENIED, READ_ONLY = "No such file or directory", "Permission denied", "Read-only file system"


def forever():
    return asyncio.Event().wait()


@contextlib.asynccontextmanager
async def agents(project, *overrides, port=None):
    config = load_config(project.folder, ["runner.sandbox=required", *overrides])
    async with start_fork_server(config, Reach.of(config.sandbox, port)) as forks:

        async def run(code="", time_limit=forever):
            env = mesh_variables(f"http://127.0.0.1:{port or 1}", "key", NO_ATTEMPT, "")
            result = await forks.run({"code": code}, env, time_limit)
            return json.loads(result.output_json) if result.output_json else result

        yield run


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def write(path, text="secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@needs_sandbox
async def test_agent_sees_its_project_and_what_is_opened_to_it_and_no_more(home, tmp_path):
    project = Project(home / "project", EVALUATOR)
    RunFolder(project.folder / "old" / "run").create()
    shared, given = write(tmp_path / "shared" / "file").parent, write(home / "given" / "file", "given")
    closed = [write(home / ".ssh" / "key"), write(home / "given" / "answers"), write(tmp_path / "neighbour")]
    closed += [write(project.folder / name) for name in ("lib/.git/object", "old/run/ledger.db", "runs/test/ledger.db")]
    (project.folder / "alias").symlink_to("train.jsonl")
    closed += [project.folder / name for name in ("train.jsonl", "val.jsonl", "alias", "grader.py")]
    settings = {"readable": ["~/given"], "writable": [str(shared)], "hidden": ["grader.py", "~/given/answers"]}
    async with agents(project, f"sandbox={json.dumps(settings)}") as run:
        for path in closed:
            assert await run(f"read({str(path)!r})") in (ABSENT, DENIED), path
        assert await run("read('../given/file')") == "given"
        assert await run("read('sdk.py')[:7]") == "\nimport"
        for path in ("new", "sdk.py", str(given), "runs/new"):
            assert await run(f"write({path!r})") == READ_ONLY
        assert await run(f"write({str(shared / 'file')!r}, 'changed')") == 7
    assert (shared / "file").read_text() == "changed"


@needs_sandbox
async def test_data_that_is_replaced_and_runs_that_start_later_are_hidden_too(tmp_path):
    project = Project(tmp_path, EVALUATOR, run={"dir": "first"})
    async with agents(project) as run:
        write(tmp_path / "new.jsonl").replace(tmp_path / "train.jsonl")
        for name in ("first", "second"):
            RunFolder(tmp_path / name).create()
        assert await run("[read('train.jsonl'), os.listdir('first'), os.listdir('second')]") == ["", [], []]


@needs_sandbox
async def test_project_in_the_home_folder_itself_shows_no_dot_files(home):
    write(home / ".ssh" / "key")
    async with agents(Project(home, EVALUATOR)) as run:
        assert await run("read('.ssh/key')") == ABSENT


@needs_sandbox
async def test_attempts_that_run_at_once_share_no_files_processes_or_network(tmp_path):
    shared = write(tmp_path / "shared" / "file").parent
    places = "[os.environ['HOME'], os.environ['TMPDIR'], '/tmp', '/dev/shm']"
    occupy = f"""(
        [write(place + '/mine') for place in {places}], server := socket.create_server(('127.0.0.1', 8000)),
        write({str(shared / "ready")!r}), time.sleep(600))"""
    async with agents(Project(tmp_path / "project", EVALUATOR), f"sandbox.writable=[{shared}]") as run:
        first = asyncio.create_task(run(occupy))
        await asyncio.to_thread(wait_until, (shared / "ready").exists)
        assert await run(f"[os.path.exists(place + '/mine') for place in {places}]") == [False] * 4
        assert await run("socket.create_connection(('127.0.0.1', 8000))") == "Connection refused"
        assert await run("sorted(filter(str.isdigit, os.listdir('/proc')))") == ["1", "2"]
        # Neither its reaper, which would make its own failure look like the mesh's, nor its neighbour.
        assert await run("[os.kill(1, number) for number in (2, 9, 15)]") == [None] * 3
        assert await run("os.listdir('/proc/1/root')") == DENIED
        assert not first.done()
        first.cancel()
        await asyncio.wait([first])


@needs_sandbox
async def test_agent_has_no_privileges_and_a_bounded_work_folder(tmp_path):
    async with agents(Project(tmp_path, EVALUATOR), "sandbox.work_megabytes=1") as run:
        status = dict(line.split(":\t") for line in (await run("read('/proc/self/status')")).splitlines())
        assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "CapAmb")} == {0}
        assert status["NoNewPrivs"] == "1"
        assert await run("read('/proc/sys/user/max_user_namespaces')") == "0\n"
        mounts = "[bool(os.statvfs(path).f_flag & os.ST_RDONLY) for path in ('/', '/proc/sys', '/dev/null', '/etc')]"
        assert await run(mounts) == [True] * 4
        assert await run("len(os.openpty())") == 2
        assert await run("write('/tmp/large', 'x' * 2**21)") == "No space left on device"


@needs_sandbox
async def test_forwarder_carries_large_and_many_requests_and_the_network_can_be_opened(tmp_path):
    async def count(reader, writer):
        writer.write(b"%d" % len(await reader.read()))
        writer.close()

    project = Project(tmp_path, EVALUATOR)
    async with await asyncio.start_server(count, "127.0.0.1", 0, backlog=512) as server:
        port = server.sockets[0].getsockname()[1]
        connections = f"[socket.create_connection(('127.0.0.1', {port})) for _ in range(100)]"
        ask = f"[(one.sendall(bytes(300_000)), one.shutdown(1), int(one.recv(20)))[2] for one in {connections}]"
        async with agents(project, port=port) as run:
            assert await run(ask) == [300_000] * 100
        async with agents(project, "sandbox.network=true") as run:
            assert await run(ask) == [300_000] * 100


def marked(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or [])]


@needs_sandbox
async def test_time_out_and_the_runners_end_both_end_the_whole_tree(tmp_path):
    mark = uuid.uuid4().hex
    sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)", mark]
    detach = f"subprocess.Popen({sleeper}, start_new_session=True), time.sleep(600)"

    def started():
        return asyncio.to_thread(wait_until, lambda: marked(mark))

    async def time_limit():
        await started()

    async with agents(Project(tmp_path, EVALUATOR)) as run:
        assert (await run(detach, time_limit)).failure.cause == "timeout"
        assert not marked(mark)
        assert "SIGTERM" in (await run("os.kill(os.getpid(), 15)")).failure.error
        abandoned = asyncio.create_task(run(detach))
        await started()
    assert (await abandoned).failure.cause == "keeper_lost"
    wait_until(lambda: not marked(mark))


@needs_sandbox
@pytest.mark.parametrize("place", ["envs/agent", "project/.venv"])
async def test_agents_own_python_runs_from_the_home_or_the_project(home, place):
    project = Project(home / "project", f"import library, editable\n{EVALUATOR}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / place], check=True)
    [packages] = (home / place).glob("lib/*/site-packages")
    # What a library leaves in HOME on import must be there for each attempt, as it would be with no warm start.
    write(packages / "library.py", "import os\nopen(os.path.expanduser('~/cache'), 'w').write('made')")
    write(packages / "editable.pth", str(write(home / "code" / "editable.py", "").parent))
    async with agents(project, f"agent.python={home / place}/bin/python") as run:
        assert await run("sys.prefix, read(os.environ['HOME'] + '/cache')") == [str(home / place), "made"]
        assert await run(f"read({str(write(home / 'envs' / 'notes'))!r})") == ABSENT


@needs_sandbox
@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
async def test_command_under_the_home_runs_with_relative_paths(home, monkeypatch):
    (home / "tools" / "bin").mkdir(parents=True)
    (home / "tools" / "bin" / "node").symlink_to(shutil.which("node"))
    monkeypatch.setenv("PATH", f"{home}/tools/bin{os.pathsep}{os.environ['PATH']}")
    project = Project(home / "project", agent={"command": ["node", "agent.js"]})
    project.write("agent.js", "console.log(require(process.env.ROLLMESH_TASK_FILE).code)")
    async with agents(project) as run:
        assert await run("héllo") == "héllo"


@needs_sandbox
async def test_warm_sdk_uses_the_attempts_key_and_still_checks_certificates(tmp_path, monkeypatch):
    agent = """
    import openai

    client = openai.OpenAI(max_retries=0)

    def run(task):
        try:
            return client.with_options(base_url=task["code"]).get("/", cast_to=str)
        except openai.APIConnectionError as error:
            return str(error.__cause__)
    """

    async def echo_key(reader, writer):
        key = (await reader.readuntil(b"\r\n\r\n")).partition(b"Bearer ")[2].split()[0]
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(key), key))
        writer.close()

    project, trusted = Project(tmp_path, textwrap.dedent(agent)), trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with agents(project, "sandbox.network=true") as run:
        for authority, expected in ((trusted, "key"), (trustme.CA(), "[SSL: CERTIFICATE_VERIFY_FAILED]")):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            async with await asyncio.start_server(echo_key, "127.0.0.1", 0, ssl=context, family=socket.AF_INET) as tls:
                said = await run(f"https://127.0.0.1:{tls.sockets[0].getsockname()[1]}")
            assert str(said).startswith(expected), said


@needs_sandbox
def test_path_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"sandbox\.hidden: .*answres: no such file"):
        bubblewrap.plan_sandbox(load_config(Project(tmp_path).folder, ["sandbox.hidden=[answres]"]), [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
@pytest.mark.parametrize(
    ("bwrap", "reason"),
    [(None, "bubblewrap is not installed"), ("#!/bin/sh\necho 'bwrap: not allowed' >&2; exit 1", "bwrap: not allowed")],
)
async def test_with_no_sandbox_auto_says_why_and_runs_and_required_refuses(tmp_path, monkeypatch, bwrap, reason):
    project = Project(tmp_path, EVALUATOR)
    if bwrap:
        write(tmp_path / "bin" / "bwrap", bwrap).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(bubblewrap, "_obstacle", bubblewrap._obstacle.__wrapped__)
    said = bubblewrap.describe_sandbox(load_config(tmp_path))
    assert said.startswith("none (")
    assert reason in said
    async with agents(project, "runner.sandbox=auto") as run:
        assert "secret-train-0" in await run("read('train.jsonl')")
    with pytest.raises(UsageError, match=f"runner.sandbox: a sandbox is required, but .*{reason}"):
        bubblewrap.describe_sandbox(load_config(tmp_path, ["runner.sandbox=required"]))
