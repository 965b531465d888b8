"""What every launcher's workspace does. A subclass gives the fixture `play`, which takes a script and sections."""

from rollmesh.v1.scheduler_pb2 import FAULT_INFRASTRUCTURE
from tests.runner.workspace.attempts import SOLVES, WRITES_REWARD

TRICKS = """
    echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json
    chmod 444 /logs/verifier/*; mkdir /tests/test.sh; ln -s /dev/null /tests/expected.txt; chmod 0 /tests /logs/verifier
    mv /logs /tmp/old; mv /logs/verifier /logs/old; mv /tests /tmp/tests
    ln -sf /tests/expected.txt answer.txt
    setsid bash -c 'while :; do echo 1 > /logs/verifier/reward.json; sleep 0.01; done' >/dev/null 2>&1 &
    kill -9 1; kill -STOP 1; true
"""


class WorkspaceContract:
    async def test_agent_starts_in_its_files_after_setup_and_hidden_tests_grade_it(self, play):
        script = f'echo "$PWD $(cat answer.txt made) [$(ls /tests /solution | grep -v : | xargs)]"; {SOLVES}; rm made'
        played = await play(script, workspace={"setup": ["sh", "-c", "printf ready > made"]})
        assert played.printed == "/workspace unknown\nready []"
        assert (played.reward, played.verified.output) == (1, "checking\n")
        assert played.diff == (
            "--- a/answer.txt\n+++ b/answer.txt\n@@ -1 +1 @@\n-unknown\n+42\n"
            "--- a/made\n+++ /dev/null\n@@ -1 +0,0 @@\n-ready\n\\ No newline at end of file\n"
        )

    async def test_planted_linked_and_locked_files_and_a_process_left_behind_gain_nothing(self, play):
        played = await play(TRICKS, tests=f"sleep 0.2; {WRITES_REWARD}", verifier={"reward": "file"})
        assert (played.reward, played.verified.cause) == (0, "")

    async def test_agent_that_runs_out_of_time_is_graded_all_the_same(self, play):
        played = await play(f"{SOLVES}; sleep 600", agent={"timeout": 2})
        assert (played.agent.failure.cause, played.reward) == ("timeout", 1)

    async def test_failed_setup_is_the_meshs_fault(self, play):
        failure = (await play(SOLVES, workspace={"setup": ["sh", "-c", "echo no room >&2; exit 3"]})).agent.failure
        assert (failure.fault, failure.cause) == (FAULT_INFRASTRUCTURE, "setup_failed")
        assert failure.error == "setup exited with status 3: no room"

    async def test_fresh_verifier_gets_the_workspace_and_nothing_else(self, play):
        tests = '[ ! -e /tmp/left ] && [ ! -e gone ] && [ "$(cat answer.txt)" = 42 ]'
        sections = {"verifier": {"fresh": True}, "files": {"tasks/a/repo/gone": ""}}
        assert (await play(f"{SOLVES}; rm gone; touch /tmp/left", tests=tests, **sections)).reward == 1

    async def test_agents_server_can_be_left_running_for_the_tests(self, play):
        script, tests = "sleep 600 >/dev/null 2>&1 & echo $! > pid", "kill -0 $(cat pid)"
        assert (await play(script, tests=tests, verifier={"keep_processes": True})).reward == 1
