"""Workspaces in the local sandbox, over this machine's programs and over an image."""

import asyncio
import json
import os
import socket

import pytest

from rollmesh.config import load_config
from rollmesh.errors import UsageError
from rollmesh.v1.scheduler_pb2 import FAULT_INFRASTRUCTURE
from rollmesh_runner.launchers.local.fork_client import start_fork_server
from rollmesh_runner.launchers.local.sandbox import bubblewrap
from rollmesh_runner.launchers.local.sandbox.reach import Reach
from tests.runner.launchers.local.test_sandbox import needs_sandbox
from tests.runner.workspace.attempts import (
    PASSES_ON_42,
    SOLVES,
    WRITES_REWARD,
    play_locally,
    player,
    shell,
    write_files,
    write_project,
)
from tests.runner.workspace.contract import WorkspaceContract

pytestmark = needs_sandbox
MANY_FILES = {f"tasks/a/repo/many/{number}": f"{number}\n" for number in range(400)}


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def play(project):
    return player(play_locally, project)


@pytest.fixture
def play_in_image(project, base_image, image_store):
    return player(
        play_locally, project, workspace={"image": base_image}, sandbox={"cache_dir": str(image_store / "cache")}
    )


class TestOnHost(WorkspaceContract):
    pass


class TestInImage(WorkspaceContract):
    @pytest.fixture
    def play(self, play_in_image):
        return play_in_image


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"workspace": {"files": "tasks/{{ task.id }}"}},
        {"workspace": {"files": "."}},
        {"workspace": {"files": "."}, "files": MANY_FILES},
        {"verifier": {"files": "{{ 'tasks/' + task.id + '/tests' }}"}},
    ],
    ids=["beside", "inside the workspace", "in the project as workspace", "in a cached workspace", "by any template"],
)
async def test_no_tasks_tests_or_solution_can_be_found_wherever_they_lie(play, project, layout):
    secret = {f"tasks/{task}/{part}/secret": "TOP-SECRET" for task in "ab" for part in ("tests", "solution")}
    (write_files(project, {"shared/linked": "TOP-SECRET", **secret}) / "tasks/b/tests/link").symlink_to(
        "../../../shared/linked"
    )
    solution = {"solution": {"files": "tasks/{{ task.id }}/solution", "command": "true"}}
    layout = layout | {"verifier": solution | layout.get("verifier", {})}
    played = await play(f"grep -rls 'TOP-SECRE[T]' . {project} /tests /solution /rollmesh* /logs /tmp; true", **layout)
    assert played.printed == ""


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("sleep 600", "verifier_timeout"),
        ("kill -9 $$", "verifier_killed"),
        ("true", "verifier_no_reward"),
        ("echo nan > /logs/verifier/reward.txt", "verifier_no_reward"),
        ('echo \'{"reward": "1"}\' > /logs/verifier/reward.json', "verifier_no_reward"),
        (". ./code.sh; echo 0 > /logs/verifier/reward.txt", "verifier_no_reward"),
        ("mkfifo /logs/verifier/reward.txt", "verifier_no_reward"),
        ("echo 1 > one; ln -s $PWD/one /logs/verifier/reward.txt", "verifier_no_reward"),
        ("echo 1 > /logs/verifier/reward.txt; chmod 444 /logs/verifier/*; " + WRITES_REWARD, "verifier_no_reward"),
    ],
)
async def test_verifier_that_breaks_gives_no_reward(play, tests, cause):
    script = "echo 'cd /logs/verifier; mkdir reward.txt; echo 1 > reward.json' > code.sh"
    played = await play(script, tests=tests, verifier={"reward": "file", "timeout": 1 if "sleep" in tests else 600})
    assert (played.reward, played.verified.cause) == (None, cause)


@pytest.mark.parametrize(
    ("tests", "scores"),
    [
        ("echo 0.25 > reward.txt", {"reward": 0.25}),
        ('echo 0 > reward.txt; echo \'{"reward": 0.5, "a": 1}\' > reward.json', {"reward": 0.5, "a": 1}),
        ('echo \'{"right": 1, "quick": 0}\' > reward.json; exit 1', {"reward": 0.5, "right": 1, "quick": 0}),
        (". /workspace/code.sh; echo 0 > reward.txt", {"reward": 0}),
    ],
    ids=["text", "json first", "no key named reward", "json from the code under test"],
)
async def test_scores_are_read_from_the_reward_files(play, tests, scores):
    script = 'echo "echo 1 > reward.json" > code.sh'
    assert (
        await play(script, tests=f"cd /logs/verifier; {tests}", verifier={"reward": "file"})
    ).verified.scores == scores


async def test_tests_that_were_saved_on_windows_run(play):
    tests = b"\xef\xbb\xbf#!/bin/bash\r\nset -e\r\n" + PASSES_ON_42.encode() + b"\r\n"
    assert (await play(SOLVES, tests=tests, verifier={"command": ["/tests/test.sh"]})).reward == 1


async def test_verifier_that_cannot_start_is_the_meshs_fault_only_if_that_shows_before_the_agent(play):
    failure = (await play(SOLVES, verifier={"command": ["no-such-runner"]})).agent.failure
    assert (failure.fault, failure.cause) == (FAULT_INFRASTRUCTURE, "verifier_not_started")
    no_shell = await play(SOLVES, tests="#!/bin/no-such-shell\n", verifier={"command": ["/tests/test.sh"]})
    assert no_shell.agent.failure.cause == "verifier_not_started"
    assert (await play(f"{SOLVES}; chmod 0 .")).reward == 0


async def test_agent_that_cannot_start_is_the_meshs_fault_and_none_can_feign_that(play, project):
    feigned = await play("echo bash could not be started >&2; echo x >&4; exit 127")
    assert (feigned.agent.failure.cause, feigned.reward) == ("exit_status", 0)
    failure = (await play_locally(project, "agent.command=[./absent]")).agent.failure
    assert (failure.fault, failure.cause) == (FAULT_INFRASTRUCTURE, "not_started")


async def test_setups_server_lives_on_and_the_verifier_has_no_key_and_no_home_of_the_agents(play):
    setup = ["bash", "-c", "(until [ -e go ]; do echo up; done; sleep 600 & echo $! > server; wait) &"]
    tests = 'kill -0 $(cat server) && ! kill -0 $(cat own) && [ ! -e ~/.profile ] && [ -z "$SECRET" ]'
    script = "sleep 600 & echo $! > own; touch ~/.profile go; until [ -s server ]; do :; done"
    assert (await play(script, agent={"env": {"SECRET": "x"}}, tests=tests, workspace={"setup": setup})).reward == 1


async def test_large_workspace_is_a_view_that_follows_its_files_and_leaves_them_alone(play, project):
    played = await play(f"{SOLVES}; rm many/7; echo new > many/new", files=MANY_FILES)
    assert played.reward == 1
    assert [line for line in played.diff.splitlines() if line.startswith("+++")] == [
        "+++ b/answer.txt",
        "+++ /dev/null",
        "+++ b/many/new",
    ]
    assert "-7\n" in played.diff
    assert (await play_locally(project, "agent.command=[cat, answer.txt, many/7]")).printed == "unknown\n7"
    (project / "tasks/a/repo/many/7").write_text("edited")
    assert (await play_locally(project, "agent.command=[cat, many/7]")).printed == "edited"


async def test_full_workspace_harms_only_its_own_attempt_and_leaves_the_tests_room(play):
    script = f"{SOLVES}; head -c 20000000 /dev/zero > big; head -c 20000000 /dev/zero > /logs/verifier/big"
    played = await play(script, tests=WRITES_REWARD, verifier={"reward": "file"}, sandbox={"work_megabytes": 4})
    assert "No space left" in played.agent.log
    assert played.reward == 1


@pytest.mark.parametrize(
    ("script", "limit", "cause"),
    [
        ("for n in $(seq 45); do sleep 600 & done; wait", {"max_processes": 20}, "too_many_processes"),
        (
            "python -c \"import time; a = b'x' * 200_000_000; time.sleep(600)\"",
            {"memory_megabytes": 100},
            "out_of_memory",
        ),
    ],
)
@pytest.mark.parametrize("workspace", [True, False], ids=["workspace", "none"])
async def test_agent_past_a_limit_is_ended(play, project, script, limit, cause, workspace):

    if workspace:
        played = await play(f"{SOLVES}; {script}", sandbox=limit)
        assert (played.agent.failure.cause, played.reward) == (cause, 1)
        return
    config = load_config(write_project(project, agent=shell(script), sandbox=limit, workspace=None, verifier=None))
    async with start_fork_server(config, Reach()) as forks:
        assert (await forks.run({}, {}, asyncio.Event().wait)).failure.cause == cause


async def test_network_is_closed_but_for_allowed_hosts_and_the_verifiers_own_setting(play):
    with socket.create_server(("127.0.0.1", 0)) as allowed, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [server.getsockname()[1] for server in (allowed, other)]
        script = "; ".join(f"(: > /dev/tcp/127.0.0.1/{port}) 2>/dev/null && echo open || echo shut" for port in ports)
        sandbox = {"allowed_hosts": [f"127.0.0.1:{ports[0]}"]}
        closed = await play(script, tests=script, sandbox=sandbox)
        assert closed.printed == closed.verified.output.strip() == "open\nshut"
        opened = await play(script, tests=script, verifier={"network": True})
        assert (opened.printed, opened.verified.output) == ("shut\nshut", "open\nopen\n")


async def test_without_a_sandbox_a_verifier_is_refused_unless_the_user_says_none(project, monkeypatch):
    tests = '[ "$(cat answer.txt)" = "$(cat $ROLLMESH_TESTS/expected.txt)" ] && ! kill -0 $(cat own)'
    write_project(project, tests=tests, agent=shell(f"{SOLVES}; setsid sleep 600 & echo $! > own"))
    monkeypatch.setattr(bubblewrap, "_obstacle", lambda: "bubblewrap is not installed")
    with pytest.raises(UsageError, match=r"need a sandbox, but bubblewrap is not installed.*runner\.sandbox=none"):
        await play_locally(project)
    assert (await play_locally(project, "runner.sandbox=none")).reward == 1
    assert (await play_locally(project, "runner.sandbox=none", "verifier.fresh=true")).reward == 1
    assert (project / "tasks/a/repo/answer.txt").read_text() == "unknown\n"


async def test_each_attempt_has_its_own_view_of_the_image(play_in_image):
    script = "echo $PWD $FROM_IMAGE $(cat README); rm README; echo x > /bin/cat"
    for _ in range(2):
        played = await play_in_image(script, workspace={"path": "/app"})
        assert played.printed == "/app yes from the image"
        assert "-from the image" in played.diff


async def test_root_can_replace_the_tests_programs_unless_the_verifier_is_fresh(play_in_image):
    script = "rm /bin/bash; cp /bin/true /bin/bash"
    assert (await play_in_image(script)).reward == 1
    assert (await play_in_image(script, verifier={"fresh": True})).reward == 0


@pytest.mark.parametrize("agent", [{"entry": "agent:run"}, {"command": ["python", "-u", "agent.py"]}], ids=str)
@pytest.mark.parametrize("in_image", [False, True], ids=["host", "image with no Python"])
async def test_python_agent_runs_with_its_own_libraries_and_starts_in_the_workspace(project, request, agent, in_image):
    code = """
    import os, ssl, subprocess, yaml
    import helper

    def run(task=None):
        subprocess.run("echo 42 > answer.txt", shell=True, check=True)
        return f"{os.getcwd()} {helper.NAME} {yaml.safe_load('1')}"

    if __name__ == "__main__":
        print(run())
    """
    workspace = {"image": request.getfixturevalue("base_image")} if in_image else {}
    write_project(project, files={"agent.py": code, "helper.py": "NAME = 'own'"}, agent=agent, workspace=workspace)
    played = await play_locally(project)
    assert (played.agent.output_json, played.reward) == (json.dumps("/workspace own 1"), 1), played.agent


async def test_what_the_setup_has_deleted_is_gone_from_every_layer(play_in_image, play):
    script = "grep -rls 'from the imag[e]\\|DELETE[D]' /workspace /rollmesh-* /rollmesh/host/rollmesh* /app; true"
    sections = {"files": MANY_FILES | {"tasks/a/repo/secret": "DELETED"}}
    for player_, paths in ((play, "secret"), (play_in_image, "secret /app/README")):
        played = await player_(script, workspace={"setup": f"rm {paths}"}, **sections)
        assert (played.printed, played.diff) == ("", "")


async def test_image_sees_none_of_the_sandboxs_private_folders(play_in_image):
    assert (await play_in_image("ls -A /rollmesh/host/rollmesh")).printed == ""


async def test_executor_loads_no_code_from_the_image(play_in_image):
    folder, code = os.path.dirname(os.__file__), "open('/workspace/answer.txt', 'w').write('42')"
    plants = "; ".join(f'echo "{code}" > {folder}/{name}.py' for name in ("gzip", "warnings", "encodings/idna"))
    assert (await play_in_image(f"mkdir -p {folder}/encodings; {plants}")).reward == 0


async def test_link_to_the_expected_answer_is_cut_wherever_it_is_unless_it_was_the_tasks(play_in_image):
    script, setup = "mkdir /output; ln -s /tests/expected.txt /output/answer", "sh -c 'ln -s /tests own; sleep 0.1'"
    played = await play_in_image(
        script, tests="[ ! -e /output/answer ] && [ -e own/test.sh ]", workspace={"setup": setup}
    )
    assert played.reward == 1
