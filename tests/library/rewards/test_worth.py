from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.rewards.worth import NoReward, RewardTotals, group_rewards, passes_at, ranking_scores

FAILED, PENALIZED, UNSCORED, LOST = NoReward
rewards = st.sampled_from([-2.0, -0.1, 0.0, 0.1, 0.3, 1.0])
outcomes = st.lists(rewards | st.sampled_from(NoReward), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("group", "on_failure", "expected"),
    [
        ([1, 1, FAILED], "worst", [1, 1, 0]),
        ([-3, 1, FAILED, PENALIZED], "worst", [-3, 1, -3, -3]),
        ([1, FAILED, PENALIZED], "exclude", [1, None, 0]),
        ([1, FAILED, PENALIZED], -2.0, [1, -2, -2]),
        ([1, UNSCORED, LOST], "worst", [1, None, None]),
    ],
)
def test_what_each_rollout_of_a_group_counts_for(group, on_failure, expected):
    assert group_rewards(group, on_failure) == expected


@given(outcomes, st.sampled_from(["worst", "exclude", -1.0]))
def test_mean_is_that_of_the_rollouts_that_count_in_any_order(group, on_failure):
    counted = [reward for reward in group_rewards(group, on_failure) if reward is not None]
    totals = RewardTotals.of(group, on_failure)
    assert (totals.counted, totals.rollouts) == (len(counted), len(group))
    assert totals.mean == (pytest.approx(fmean(counted)) if counted else None)
    assert totals.mean == RewardTotals.of(reversed(group), on_failure).mean


@given(st.lists(rewards, min_size=1, max_size=8), st.data(), st.sampled_from(["worst", "exclude"]))
def test_failing_or_escaping_the_grader_never_raises_a_checkpoints_rank(honest, data, on_failure):
    excuses = st.sampled_from([FAILED, PENALIZED, UNSCORED])
    failing = [data.draw(st.just(reward) | excuses) for reward in honest]
    first, second = ranking_scores([RewardTotals.of(one, on_failure) for one in (honest, failing)])
    assert second <= first


def test_lost_rollouts_do_not_lower_a_rank_unless_they_are_most_of_the_validation():
    validations = [[1, 1, 1, 0], [1, 1, 1, LOST], [1, LOST, LOST, LOST]]
    assert ranking_scores([RewardTotals.of(one, "worst") for one in validations]) == [0.75, 1, 0.25]


def test_a_failure_is_never_a_pass():
    assert [passes_at(-5, outcome) for outcome in (0, *NoReward)] == [True, False, False, None, None]
