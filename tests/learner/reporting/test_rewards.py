from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_learner.reporting.rewards import Scores


def test_graded_crashes_are_named_once_they_are_most_of_the_rollouts():
    fine = pb.Rollout(result=pb.Result(reward=0))
    crashed = pb.Rollout(id="g-1", result=pb.Result(reward=0, cause="exit_status", error="claude: not found"))
    assert Scores.of([fine, crashed], "worst").problems() == []
    [problem] = Scores.of([fine, crashed, crashed], "worst").problems()
    assert "2 of 3 rollouts" in problem
    assert "g-1 (exit_status): claude: not found" in problem
