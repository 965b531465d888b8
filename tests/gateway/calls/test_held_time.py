import contextlib
import math
import random

import pytest

from rollmesh_gateway.calls import held_time
from rollmesh_gateway.engines.vllm.line import Line


@pytest.mark.parametrize("seed", range(20))
def test_held_time_is_every_second_with_a_call_open_and_none_worked_on(seed, monkeypatch):
    class Clock:
        now = 1

        def monotonic(self):
            return self.now

    monkeypatch.setattr(held_time, "time", clock := Clock())
    dice, held, calls, expected = random.Random(seed), held_time.HeldTime(), [], 0
    for _ in range(200):
        match dice.choice(["open", "close", "work", "look", "wait"]):
            case "open":
                stack = contextlib.ExitStack()
                calls.append({"stack": stack, "wait": stack.enter_context(held.waiting()), "until": 0})
            case "close" if calls:
                calls.pop(dice.randrange(len(calls)))["stack"].close()
            case "work" if calls:
                call, seconds = dice.choice(calls), dice.choice([0, 1, 3, math.inf])
                call["wait"].working(seconds)
                call["until"] = clock.now + seconds
            case "look":
                assert held.seconds == expected
        expected += bool(calls) and all(call["until"] <= clock.now for call in calls)
        clock.now += 1
    assert held.seconds == expected


def test_only_the_oldest_call_without_a_token_is_a_replicas_work():
    line, turns = Line(), []
    for call in "abcd":
        line.join(call, lambda call=call: turns.append(call))
    for call in "baab":
        line.leave(call)
    assert turns == ["a", "c"]
