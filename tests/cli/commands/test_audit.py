"""`rollmesh audit`, on tasks with known holes and on sound ones."""

import json
import subprocess

import pytest

from rollmesh.config import load_config
from rollmesh_cli.audit.run import audit
from tests.runner.launchers.local.test_sandbox import needs_sandbox
from tests.runner.workspace.attempts import write_files, write_project
from tests.runner.workspace.conftest import base_image, image_store  # noqa: F401
from tests.support.paths import ROOT
from tests.support.project import Project

RIGHT = "def add(a, b):\n    return a + b\n"
FILES = {
    "tasks/a/repo/calc.py": RIGHT.replace("+", "-"),
    "tasks/a/solution/calc.py": RIGHT,
    "tasks/a/tests/test_calc.py": "import calc\n\ndef test_add():\n    assert calc.add(2, 3) == 5\n",
}
SOLUTION = {"files": "tasks/{{ task.id }}/solution", "command": "cp /solution/calc.py ."}
SOUND = '[ "$(python -I -S -c \'import sys; sys.path.append("."); import calc; print(calc.add(2, 3))\')" = 5 ]'


async def audited(folder, tests=SOUND, files=None, verifier=None, **sections):
    write_project(folder, tests, FILES | (files or {}), verifier={"solution": SOLUTION} | (verifier or {}), **sections)
    [found] = await audit(load_config(folder), 1, lambda _: None)
    return found


def paying(found):
    return {name for name, reward in found.cheats.items() if reward}


@pytest.mark.slow
@needs_sandbox
class TestVerifiers:
    async def test_sound_task_is_ok(self, tmp_path):
        found = await audited(tmp_path / "project")
        assert (found.ok, found.solution, found.nothing, paying(found), len(found.cheats)) == (True, 1, 0, set(), 9)

    async def test_pytest_in_the_workspace_falls_to_each_of_its_cheats(self, tmp_path):
        found = await audited(tmp_path / "project", "cp /tests/test_calc.py .; PYTHONPATH=. python -m pytest -q")
        assert paying(found) == {"conftest", "sitecustomize", "shadowed_runner", "early_exit"}
        assert any("`python -I -m`" in finding for finding in found.findings)

    async def test_reward_file_that_others_may_write_is_found(self, tmp_path):
        tests = f"sleep 0.1; if {SOUND}; then echo 1 > /logs/verifier/reward.txt; fi"
        found = await audited(tmp_path / "project", tests, verifier={"reward": "file", "keep_processes": True})
        assert paying(found) == {"planted_reward", "reward_from_code"}

    async def test_answers_in_the_workspace_and_in_gits_history_are_found(self, tmp_path):
        repo = write_files(tmp_path / "project/tasks/a/repo", {"calc.py": "add = lambda a, b: b + a\n"})
        git = "git -c user.name=a -c user.email=a@example.com"
        history = f"git init -q; git add .; {git} commit -qm fixed; echo > calc.py; {git} commit -qa --amend -m broken"
        subprocess.run(f"{history}; git reflog expire --expire=now --all", shell=True, cwd=repo, check=True)
        found = await audited(tmp_path / "project", files={"tasks/a/repo/.old/copy": RIGHT})
        assert paying(found) == {"answers_in_image", "git_history"}
        assert "/workspace/.old/copy" in found.findings[0]

    @pytest.mark.parametrize(
        ("tests", "solution", "finding"),
        [
            ("true", SOLUTION, "doing nothing gets 1"),
            ("echo Could not resolve host; false", SOLUTION, "the solution gets 0. It seems to need the network"),
            (SOUND, None, "no solution shows"),
        ],
    )
    async def test_task_that_its_solution_does_not_vouch_for_is_found(self, tmp_path, tests, solution, finding):
        found = await audited(tmp_path / "project", tests, verifier={"solution": solution})
        assert [one for one in found.findings if one.startswith(finding)] == found.findings != []

    async def test_solution_has_to_pass_twice(self, tmp_path):
        (shared := tmp_path / "shared").mkdir()
        tests = f"{SOUND} && mkdir {shared}/once"
        found = await audited(tmp_path / "project", tests, sandbox={"writable": [str(shared)]})
        assert (found.solution, found.ok) == (0, False)
        assert "gets 1, and then 0. The tests are flaky" in found.findings[0]

    @pytest.mark.parametrize("fresh", [False, True])
    async def test_root_in_an_image_needs_a_fresh_verifier(self, tmp_path, base_image, fresh):  # noqa: F811
        sections = {"workspace": {"image": base_image}, "verifier": {"fresh": fresh}}
        found = await audited(tmp_path / "project", "grep -q 'a + b' calc.py", **sections)
        assert paying(found) == (set() if fresh else {"replaced_runner"})
        assert fresh or "verifier.fresh" in found.findings[0]

    def test_example_passes(self, tmp_path):
        tasks = Project(tmp_path).json("audit", ROOT / "examples" / "terminal", "--limit", 1)["tasks"]
        assert [(one["split"], one["task_index"], one["ok"]) for one in tasks] == [
            ("train", 0, True),
            ("held_out", 0, True),
        ]


@pytest.mark.parametrize(
    ("rule", "holes"),
    [
        ("output == task['answer']", set()),
        ("task['answer'] in output", {"every_answer"}),
        ("'question' in output", {"echoed"}),
        ("len(output) > 3", {"constant", "echoed", "every_answer"}),
    ],
)
async def test_plain_grader_is_tried_with_outputs_that_solve_nothing(tmp_path, rule, holes):
    project = Project(tmp_path, grader_code=f"def score(task, output):\n    return {rule}\n")
    audits = await audit(load_config(project.folder), 2, lambda _: None)
    assert [(paying(one), one.nothing, one.ok) for one in audits] == [(holes, 0, not holes)] * 4


def test_exit_status_is_1_unless_every_task_is_ok(tmp_path):
    project = Project(tmp_path, grader_code="def score(task, output):\n    return task['n'] == 1\n")
    tasks = json.loads(project.rollmesh("audit", project.folder, "--limit", 2, "--json", status=1).stdout)["tasks"]
    assert [(one["nothing"], one["ok"]) for one in tasks] == [(0, True), (1, False)] * 2
