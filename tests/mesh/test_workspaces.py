"""Workspaces in a whole mesh: who is at fault, what is kept, and the `terminal` harness."""

import http.server
import json
import shutil
import subprocess
import threading

import pytest

from rollmesh import Client
from tests.runner.launchers.local.test_sandbox import needs_sandbox
from tests.runner.workspace.attempts import PASSES_ON_42, SOLVES, write_project
from tests.support.paths import ROOT
from tests.support.ports import free_ports
from tests.support.project import ROLLMESH, Project, wait_until

pytestmark = needs_sandbox

AGENT = """
import os, time, urllib.error, urllib.request
from sdk import chat, post

def status(request):
    try:
        request()
    except urllib.error.HTTPError as error:
        return error.code

def run(task):
    chat("hello")
    open("answer.txt", "w").write("41\\n" if task["do"] == "is wrong" else "42\\n")
    if task["do"] == "breaks the tests":
        open("trap.sh", "w").write("kill -9 $$")
    if task["do"] == "fetches":
        refusals = [status(lambda: urllib.request.urlopen(task["closed"]))]
        refusals += [status(lambda: post("reward", {"value": 1}))]
        return f"{urllib.request.urlopen(task['url']).read().decode()} {refusals}"
    assert task["do"] != "crashes"
    time.sleep(600 * (task["do"] == "hangs"))
    return "done"
"""
DOINGS = ["solves", "is wrong", "crashes", "hangs", "breaks the tests", "has no setup", "fetches"]


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"fetched")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(folder := tmp_path_factory.mktemp("mesh") / "project")
    # Not 127.0.0.1, so that it is reached through the proxy.
    with http.server.ThreadingHTTPServer(("127.0.0.2", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.2:{server.server_port}"
        urls = {"url": f"http://{host}", "closed": f"http://127.0.0.2:{free_ports(1)[0]}"}
        rows = [{"id": "b" if doing == "has no setup" else "a", "do": doing, **urls} for doing in DOINGS]
        files = {"agent.py": AGENT, "grader.py": "def score(task, output):\n    return len(output) > 0\n"}
        files |= {"val.jsonl": "".join(f"{json.dumps(row)}\n" for row in rows), "tasks/a/repo/trap.sh": ""}
        write_project(
            folder,
            f". ./trap.sh; {PASSES_ON_42}",
            files,
            agent={"entry": "agent:run", "timeout": 6, "on_failure": "exclude"},
            workspace={"setup": ["cat", "trap.sh"]},
            grader={"entry": "grader:score", "weight": 0.5},
            data={"val": "val.jsonl"},
            sandbox={"allowed_hosts": [host]},
            mesh={"max_attempts": 2},
        )
        project.result = project.json("eval", folder)
        server.shutdown()
    with Client(project.result["run"]) as client:
        project.rollouts = {DOINGS[one.task_index]: client.rollout(one.id) for one in client.rollouts()}
    assert not project.processes()
    return project


def test_verifier_is_a_part_of_the_reward(ran):
    assert (ran.rollouts["solves"].reward, ran.rollouts["solves"].reward_parts) == (1.5, {"verifier": 1, "score": 1})
    assert ran.rollouts["is wrong"].reward == 0.5


@pytest.mark.parametrize(("doing", "cause"), [("crashes", "exception"), ("hangs", "timeout")])
def test_crash_or_time_out_is_graded_and_a_part_that_cannot_score_it_takes_its_lowest(ran, doing, cause):
    rollout = ran.rollouts[doing]
    assert (rollout.reward, rollout.reward_parts, rollout.cause) == (1, {"verifier": 1, "score": 0}, cause)


def test_breaking_the_verifier_counts_as_a_failure_even_where_failures_are_excluded(ran):
    rollout = ran.rollouts["breaks the tests"]
    assert (rollout.fault, rollout.cause, rollout.attempts) == ("agent", "verifier_killed", 1)
    assert (ran.result["counted"], ran.result["reward"]) == (6, pytest.approx((1.5 + 0.5 + 1 + 1 + 0 + 1.5) / 6))


def test_failed_setup_is_retried_and_never_scored(ran):
    rollout = ran.rollouts["has no setup"]
    assert (rollout.fault, rollout.cause, rollout.attempts) == ("infrastructure", "setup_failed", 2)
    assert "trap.sh: No such file" in rollout.history[-1].log


def test_agent_reaches_its_allowed_host_alone_and_may_post_no_reward(ran):
    assert ran.rollouts["fetches"].history[-1].output == "fetched [403, 403]"


def test_show_prints_the_diff_and_the_verifiers_output(ran):
    shown = ran.rollmesh("rollouts", "show", ran.result["run"], ran.rollouts["solves"].id).stdout
    assert "diff:       --- a/answer.txt" in shown
    assert "verifier:   checking" in shown


def test_terminal_agent_runs_what_the_model_writes_and_its_calls_train(tmp_path):
    replies = ["```python\nprint(1)\n```\nFirst:\n```bash\ncat answer.txt; exit 3\n```", f"```\n{SOLVES}\n```", "Done."]
    sections = {"agent": {"harness": "terminal"}, "inference": {"dummy": {"replies": replies}}}
    project = Project(tmp_path / "project")
    write_project(
        project.folder, train={"steps": 1, "tasks_per_step": 1, "group_size": 2}, run={"dir": "runs/test"}, **sections
    )
    project.train()
    with Client(project.run) as client:
        attempt = client.rollout(next(client.rollouts()).id).history[-1]
        assert len(list(client.tokens())) == 2 * 3
    said = [message["content"] for message in attempt.calls[-1].messages if message["role"] == "user"]
    assert said == ["Write the answer.", "unknown\n[exit status 3]", "[exit status 0]"]
    assert (attempt.output, attempt.reward) == ("Done.", 1)


@pytest.mark.slow
def test_remote_runner_grades_harbor_tasks_from_its_own_copy(tmp_path):
    projects = [Project(tmp_path / name) for name in ("trainer", "runner")]
    for project in projects:
        shutil.copytree(ROOT / "examples" / "terminal", project.folder, dirs_exist_ok=True, ignore=lambda *_: ["runs"])
    trainer, runner = projects
    replies = json.dumps(["```bash\ncp backup.txt build.txt\n```"])
    settings = [
        "inference.engine=dummy",
        f"inference.dummy.replies={replies}",
        "learner.backend=dummy",
        "data.val=null",
    ]
    settings += ["runner.kind=remote", "run.dir=runs/test", "train={steps: 1, tasks_per_step: 2, shuffle: false}"]
    with trainer.training(*settings) as training:
        wait_until((trainer.run / "endpoints.json").exists, "the trainer")
        address = json.loads((trainer.run / "endpoints.json").read_text())["scheduler"]
        command = [ROLLMESH, "serve", runner.folder, "--scheduler", address]
        with subprocess.Popen(command, env=trainer.env) as serving:
            try:
                assert training.wait(240) == 0, trainer.printed
            finally:
                serving.terminate()
    assert [(line["scored"], line["reward"]) for line in trainer.metrics()] == [(16, 0.5)]
