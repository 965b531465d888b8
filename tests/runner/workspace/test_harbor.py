"""Harbor tasks as they are: read, refused by name, and run."""

import os

import pytest

from rollmesh.config import dump_config, load_config
from rollmesh.datasets import open_splits
from rollmesh.errors import UsageError
from rollmesh.workspaces.planning import plan_task
from rollmesh_runner.preflight import check_plans
from tests.runner.launchers.local.test_sandbox import needs_sandbox
from tests.runner.workspace.attempts import SOLVES, WRITES_REWARD, play_locally, shell, write_files, write_project
from tests.runner.workspace.conftest import BASE

IN_BASE = f'[environment]\ndocker_image = "{BASE}"\n'
TASK = {"instruction.md": "Write it.\n", "tests/test.sh": WRITES_REWARD, "tests/expected.txt": "42\n"}


@pytest.fixture
def harbor(tmp_path):
    def harbor(settings=IN_BASE, files=None, script=SOLVES, agent=None):
        own = {f"set/one/{name}": text for name, text in (TASK | {"task.toml": settings} | (files or {})).items()}
        sections = {"workspace": None, "verifier": None, "agent": agent or shell(script)}
        return write_project(tmp_path / "project", files=own, data={"train": {"harbor": "set"}}, **sections)

    return harbor


def first_plan(project, *overrides):
    config = load_config(project, overrides)
    return plan_task(config, open_splits(config)["train"][0])


def test_tasks_are_rows_in_the_order_of_their_folders_without_canary_lines(harbor):
    text = b"\xef\xbb\xbf<!-- harbor-canary GUID 1 -->\r\n# CANARY too\r\n\r\n# Title\r\nA canary sings.\r\n"
    project = harbor(f"[metadata]\nmade = 2026-01-02\n{IN_BASE}", {"instruction.md": text})
    write_files(project / "set" / "a-first", TASK | {"task.toml": IN_BASE})
    rows = list(open_splits(load_config(project))["train"])
    assert [row["id"] for row in rows] == ["a-first", "one"]
    assert (rows[1]["instruction"], rows[1]["metadata"]) == ("# Title\nA canary sings.\n", {"made": "2026-01-02"})


def test_tasks_own_limits_hold_unless_the_config_sets_them(harbor, tmp_path, monkeypatch):
    monkeypatch.setenv("FROM_HOST", "here")
    variables = 'env = {A = "${FROM_HOST}", B = "${UNSET:-else}"}'
    project = harbor(
        f'[agent]\ntimeout_sec = 7\n[verifier]\ntimeout_sec = 9\n{IN_BASE}memory = "2G"\ncpus = 0.5\n{variables}'
    )
    # The services read the config as it was stored.
    (stored := tmp_path / "stored.yaml").write_text(dump_config(load_config(project)))
    for plan in (first_plan(project), first_plan(stored)):
        assert (plan.steps[0].timeout, plan.steps[0].verifier.script.timeout) == (7, 9)
        assert (plan.surroundings.memory_megabytes, plan.surroundings.cpus) == (2048, 0.5)
        assert plan.surroundings.env == {"A": "here", "B": "else"}
    step = first_plan(project, "agent.timeout=300", "verifier.timeout=5").steps[0]
    assert (step.timeout, step.verifier.script.timeout, step.verifier.reward) == (300, 5, "file")


@pytest.mark.parametrize(
    ("lines", "entrypoint"),
    [
        (b"# ENTRYPOINT /no", ()),
        (b'ENTRYPOINT ["/no"]\r\n  entrypoint ["/start", \\\r\n  "a b"]\r\n', ("/start", "a b")),
        (b"ENTRYPOINT [ -e a ] && /start", ("/bin/sh", "-c", "[ -e a ] && /start")),
        (b'ENTRYPOINT ["/no"]\nENTRYPOINT []', ()),
    ],
)
def test_plan_has_the_dockerfiles_entrypoint_for_pods(harbor, lines, entrypoint):
    project = harbor("", {"environment/Dockerfile": b"FROM base\n" + lines})
    assert first_plan(project, "workspace.image=pushed").surroundings.entrypoint == entrypoint


@pytest.mark.parametrize(
    ("settings", "files", "message"),
    [
        ("[agent", {}, r"one/task\.toml: not valid TOML"),
        ('[agent]\ntimeout_sec = "soon"', {}, r"one/task\.toml: agent\.timeout_sec"),
        ("", {}, "names no image, and has no environment/Dockerfile"),
        (IN_BASE + 'env = {KEY = "${ROLLMESH_SECRET}"}', {}, "needs the variable ROLLMESH_SECRET"),
        (IN_BASE + '[[steps]]\nname = "../.."', {}, "not the name of a folder"),
        (IN_BASE + '[[steps]]\nname = "a"', {}, r"steps/a/instruction\.md: No such file"),
        (IN_BASE, {"environment/docker-compose.yaml": ""}, r"1 task needs Docker Compose \(one\).*skip_unsupported"),
        (IN_BASE + "gpus = 1", {}, "1 task needs GPUs or TPUs"),
    ],
)
def test_task_that_cannot_run_is_refused_with_its_place_and_cause(harbor, monkeypatch, settings, files, message):
    monkeypatch.setenv("ROLLMESH_SECRET", "the run's own")
    with pytest.raises(UsageError, match=message):
        first_plan(harbor(settings, files))


def test_unsupported_tasks_can_be_skipped_and_the_preflight_counts_them_and_those_that_want_the_network(harbor):
    project = harbor(IN_BASE + "allow_internet = true")
    for name in ("two", "three"):
        write_files(project / "set" / name, TASK | {"task.toml": "", "environment/docker-compose.yaml": ""})
    config = load_config(project, ["data.train.skip_unsupported=true"])
    assert [task["id"] for task in open_splits(config)["train"]] == ["one"]
    skipped, network = check_plans(config, open_splits(config))
    assert "2 tasks need Docker Compose (three, two)" in skipped
    assert "1 of the tasks ask for it" in network


def test_tests_that_change_during_a_run_are_noticed(harbor):
    config = load_config(project := harbor())
    task = open_splits(config)["train"][0]
    (project / "set/one/tests/expected.txt").write_text("43\n")
    with pytest.raises(UsageError, match="not those that the run started with"):
        plan_task(config, task)


@needs_sandbox
@pytest.mark.usefixtures("base_image")
class TestRunning:
    async def test_dockerfile_is_built_once_and_its_entrypoint_serves_until_the_tests(self, harbor, monkeypatch):
        start = '#!/bin/sh\necho $$ > /tmp/server\nexec "$@"\n'
        dockerfile = f'FROM {BASE}\nCOPY --chmod=755 start /start\nWORKDIR /srv\nENTRYPOINT ["/start"]\n'
        files = {"environment/Dockerfile": dockerfile, "environment/start": start}
        files["tests/test.sh"] = f"kill -0 $(cat /tmp/server) && {WRITES_REWARD}"
        check = '[environment.healthcheck]\ncommand = "cat /tmp/server"\ninterval_sec = 0.1\nretries = 600'
        project = harbor(check, files, f"{SOLVES}; pwd; ls")
        played = await play_locally(project)
        assert (played.printed, played.reward) == ("/srv\nanswer.txt", 1)
        monkeypatch.setattr("rollmesh_runner.launchers.local.workspace.images._BUILDERS", ())
        assert (await play_locally(project)).reward == 1

    async def test_entrypoint_that_the_image_lacks_is_not_the_agents_fault(self, harbor):
        played = await play_locally(harbor("", {"environment/Dockerfile": f'FROM {BASE}\nENTRYPOINT ["./start"]\n'}))
        assert played.agent.failure.cause == "setup_failed"
        assert "ENTRYPOINT is './start'" in played.agent.failure.error

    @pytest.mark.skipif(os.getuid() != 0, reason="only root can give a sandbox several users")
    async def test_agent_and_verifier_run_as_their_users_with_their_variables(self, harbor):
        settings = f'[agent]\nuser = "worker"\n[verifier]\nenv = {{ONLY = "tests"}}\n{IN_BASE}'
        settings += 'workdir = "/new/"\nenv = {BOTH = "b"}'
        says = 'echo "$(id -u) $HOME $BOTH $ONLY"'
        script = f"{says}; rm given; touch /dev/shm/own; {SOLVES}; ! rm /bin/ls 2>/dev/null"
        files = {"environment/given": "", "tests/test.sh": f"{says}; {WRITES_REWARD}"}
        played = await play_locally(harbor(settings, files, script))
        assert (played.printed, played.verified.output) == ("1500 /home/worker b", "0 /root b tests\n")
        assert "+++ b/answer.txt" in played.diff
        assert played.reward == 1

    @pytest.mark.parametrize("own_image", [False, True])
    async def test_separate_verifier_gets_only_the_artifacts(self, harbor, own_image):
        settings = f'artifacts = ["/app/answer.txt"]\n[verifier]\nenvironment_mode = "separate"\n{IN_BASE}'
        files = {
            "tests/test.sh": f"#!/bin/bash\ncd /app; [ ! -e other ] && cat /logs/artifacts/note && {WRITES_REWARD}"
        }
        files |= {"tests/Dockerfile": f"FROM {BASE}\nCOPY --chmod=755 . /tests/\n"} if own_image else {}
        played = await play_locally(harbor(settings, files, f"{SOLVES}; touch other; echo hi > /logs/artifacts/note"))
        assert (played.reward, played.verified.output) == (1, "hi\n")

    @pytest.mark.parametrize(
        ("top", "first", "second_setup", "reward", "said"),
        [
            ("", "", "true", 0.75, "first\nsecond made"),
            ('multi_step_reward_strategy = "final"', "", "true", 1, "first\nsecond made"),
            ("", "min_reward = 1", "true", 0.5, "first"),
            ("", "", "false", 0.25, "first"),
        ],
        ids=["mean", "final", "under the least reward", "a later setup fails"],
    )
    async def test_steps_share_a_workspace_and_each_has_its_instruction_and_tests(
        self, harbor, top, first, second_setup, reward, said
    ):
        settings = f'{top}\n{IN_BASE}[[steps]]\nname = "a"\n{first}\n[[steps]]\nname = "b"\n'
        files = {
            "tests/shared.sh": "give() { echo $1 > /logs/verifier/reward.txt; }",
            "steps/a/instruction.md": "first",
            "steps/a/tests/test.sh": ". /tests/shared.sh; give 0.5",
            "steps/b/instruction.md": "second",
            "steps/b/workdir/setup.sh": f"echo made > by-setup; {second_setup}",
            "steps/b/tests/test.sh": ". /tests/shared.sh; [ -e first ] && give 1",
        }
        script = "echo $SAID $(cat by-setup /tests/* /logs/verifier/* 2>/dev/null); touch $SAID"
        played = await play_locally(
            harbor(settings, files, agent=shell(script, env={"SAID": "{{ task.instruction }}"}))
        )
        assert (played.printed, played.reward) == (said, reward)
