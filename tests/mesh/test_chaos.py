import copy
from dataclasses import replace

import pytest

from tests.support.chaos import VICTIMS, Chaos, violations

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return Chaos(tmp_path_factory.mktemp("chaos"), seed=1).run(kills=len(VICTIMS))


def test_nothing_is_lost_when_every_kind_of_process_is_killed(history):
    assert set(history.kills) == set(VICTIMS)
    assert history.acknowledged
    assert violations(history) == []


def test_nothing_is_lost_on_postgres_when_it_is_killed_too(tmp_path, postgres_server):
    history = Chaos(tmp_path, seed=2, postgres=postgres_server).run(kills=len(VICTIMS) + 1)
    assert history.kills["database"] == 1
    assert violations(history) == []


def changed(history, chosen, **fields):
    history.rollouts = [replace(one, **fields) if chosen(one) else one for one in history.rollouts]


DAMAGE = {
    "acknowledged result lost": lambda h: changed(h, lambda one: one.id in h.acknowledged, state="QUEUED"),
    "task 1 skipped": lambda h: changed(h, lambda one: one.task_index == 1, step=None),
    "task 0 trained twice": lambda h: changed(h, lambda one: one.task_index == 1, task_index=0),
    "each step once": lambda h: h.metrics.append(h.metrics[0]),
    "neither whole": lambda h: h.calls.clear(),
    "do not add up": lambda h: changed(h, lambda one: one.step == 2, reward=0.0),
    "process left": lambda h: h.processes_left.append("envoy"),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_checker_can_fail(history, complaint):
    damaged = copy.deepcopy(history)
    DAMAGE[complaint](damaged)
    assert any(complaint in violation for violation in violations(damaged))
