import itertools
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh_cli.checks.machine import known_problems
from rollmesh_cli.local_run.reward_statistics import describe_rewards, interval, pass_at
from rollmesh_cli.output.terminal import harmless


@given(st.lists(st.sampled_from([0, 0.5, 1]), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass(rewards, data):
    k = data.draw(st.integers(1, len(rewards)))
    passed = [reward >= 1 for reward in rewards]
    assert pass_at(k, passed) == pytest.approx(fmean(1 in draw for draw in itertools.combinations(rewards, k)))


def test_interval_of_passes_and_failures_is_wilsons():
    assert interval([[1]] * 8 + [[0]] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert interval([[0]] * 16) == pytest.approx((0, 0.1936), abs=1e-4)
    assert interval([[1, 0]]) is None


def test_interval_covers_the_true_mean_though_a_tasks_samples_are_alike():
    dice, covered = random.Random(0), 0
    for _ in range(200):
        low, high = interval(
            [[level + dice.gauss(0, 0.01) for _ in range(8)] for level in [dice.random() for _ in range(30)]]
        )
        covered += low < 0.5 < high
    assert covered >= 180


def test_signal_is_the_share_of_groups_whose_rewards_differ():
    groups = [[1, 0, 0], [1, 1, 1], [0.1 + 0.2, 0.3], [], [0, 0.5]]
    described = describe_rewards(groups, [[reward >= 1 for reward in group] for group in groups])
    assert (described["signal"], list(described["pass_at_k"])) == (0.5, ["1", "2", "3"])
    assert describe_rewards([], []) == {"interval": None, "pass_at_k": {}, "signal": None}


def test_known_bad_combinations_are_named():
    packages = {"torch": "2.13.0+cpu", "transformers": "5.20.0", "verl": "0.8.0"}
    found = " ".join(known_problems(packages, ["A100"], "1.31.2"))
    assert all(part in found for part in ("Envoy 1.31.2", "CPU build", "transformers 5.20.0", "verl 0.8.0"))
    assert not list(known_problems({"torch": "2.13.0+cpu", "transformers": "5.9.0"}, [], "1.40.2"))


def test_text_cannot_steer_the_terminal():
    assert harmless("a\x1b[2J\r\x9b\u202eb\n\té") == "a\\x1b[2J\\r\\x9b\\u202eb\n\té"
