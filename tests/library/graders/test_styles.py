from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from trl import rewards

from rollmesh.errors import UsageError
from rollmesh.graders import Transcript
from rollmesh.graders.scorer import BadRewardError, read_score
from rollmesh.graders.styles import adapt

CHAT = [{"role": "user", "content": "2 + 2?"}]
ROLLOUT = Transcript("r", [*CHAT, {"role": "assistant", "content": "4"}], [], 1, 10, 2, [19, 2])


class Scaled:
    def __init__(self, by):
        self.by = by

    def __call__(self, task, output):
        return self.by * output


@pytest.mark.parametrize(
    ("function", "args", "needs_rollout", "result"),
    [
        (lambda row, text: text, {}, False, 3),
        (lambda task, output, rollout: rollout.completion_tokens, {}, True, 2),
        (lambda task, output, trace, /: trace.calls, {}, True, 1),
        (lambda task, output, *, rollout=None: rollout.calls, {}, True, 1),
        (lambda task, output, scale=5: scale, {}, False, 5),
        (lambda task, output, scale: scale, {"scale": 7}, False, 7),
        (lambda task, output, **more: len(more), {"partly": 1}, False, 1),
        (partial(lambda scale, task, output: scale, 4), {}, False, 4),
        (Scaled, {"by": 2}, False, 6),
    ],
)
def test_a_grader_gets_what_its_signature_asks_for(function, args, needs_rollout, result):
    scorer = adapt(function, args)
    assert (scorer.needs_rollout, scorer.call({}, 3, ROLLOUT)) == (needs_rollout, result)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (lambda output: 1, {}, r"must take \(task, output\)"),
        (lambda task, output, rollout, more: 1, {}, "missing a required argument: 'more'"),
        (lambda task, output: 1, {"scale": 1}, "unexpected keyword argument 'scale'"),
        (Scaled, {}, "'by'"),
        (3, {}, "not a function"),
        (lambda completions: [1], {"scale": 1}, "'scale'"),
        (lambda solution_str, other: 1, {}, "'other'"),
    ],
)
def test_a_grader_that_could_never_be_called_is_refused(function, args, message):
    with pytest.raises(UsageError, match=message):
        adapt(function, args)


@pytest.mark.parametrize(
    ("task", "prompt", "completion"),
    [
        ({"prompt": "2 + 2 ="}, "2 + 2 =", "4"),
        ({"prompt": CHAT}, CHAT, [{"role": "assistant", "content": "4"}]),
        ({}, CHAT, [{"role": "assistant", "content": "4"}]),
    ],
)
def test_a_trl_function_gets_a_batch_of_one(task, prompt, completion):
    def reward(prompts, completions, solution, log_metric, **kwargs):
        assert (prompts, completions, solution) == ([prompt], [completion], ["4"])
        log_metric("parsed", 1)
        return np.array([0.5])

    scorer = adapt(reward, {})
    assert scorer.needs_rollout
    assert read_score(scorer.call(task | {"solution": "4", "id": 1}, "4", ROLLOUT)) == (0.5, {"parsed": 1})


def test_a_trl_function_may_count_tokens():
    scorer = adapt(lambda completion_ids, **kwargs: [len(ids) for ids in completion_ids], {})
    assert read_score(scorer.call({}, "4", ROLLOUT)) == (2, {})


async def test_a_trl_function_may_be_async_and_must_return_one_reward():
    async def reward(completions, scores):
        return scores[0]

    scorer = adapt(reward, {})
    assert scorer.is_async
    assert await scorer.call({"scores": [1], "other": 0}, "", None) == {"score": 1}
    for scores in (1, [1, 1], []):
        with pytest.raises(BadRewardError, match="list of one"):
            await scorer.call({"scores": scores}, "", None)


def test_a_verl_function_gets_its_arguments_and_its_extra_numbers_are_kept():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        assert (data_source, extra_info) == ("sums", {"index": 3, "num_turns": 2, "rollout_reward_scores": {}})
        return {"score": (solution_str == ground_truth) + bonus, "acc": True, "pred": solution_str}

    task = {"data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 3}}
    assert read_score(adapt(compute_score, {"bonus": 1}).call(task, "4", None)) == (2, {"acc": 1})
    assert adapt(lambda solution_str, ground_truth, method="strict": ground_truth, {}).call(task, "", None) == "4"
    assert adapt(lambda predict_str, ground_truth: predict_str + ground_truth, {}).call(task, "5", None) == "54"
    assert adapt(lambda **given: given["ground_truth"], {}, "verl").call(task, "", None) == "4"


def test_verl_s_other_kinds_of_scorer_are_called_as_verl_calls_them():
    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [float(solution_strs == ground_truths == ["4"])]

    with_details = lambda completion, test_cases: (completion == test_cases, "details")  # noqa: E731
    for function in (batched, with_details):
        assert read_score(adapt(function, {}).call({"answer": "4"}, "4", ROLLOUT)) == (1, {})


def test_a_policy_that_gives_no_tokens_still_has_its_reasoning_shown():
    reply = {"role": "assistant", "reasoning_content": "2 and 2", "content": "4"}
    rollout, text = Transcript("r", [*CHAT, reply], [], 1, 10, 2), "<think>\n2 and 2\n</think>\n\n4"
    assert adapt(rewards.think_format_reward, {}).call({}, "4", rollout) == {"score": 1}
    verl = adapt(lambda solution_str: solution_str, {})
    assert [verl.call({"answer": 4}, output, rollout) for output in ("4", "four")] == [text, "four"]


@pytest.mark.parametrize(
    ("factory", "args"),
    [
        (rewards.get_soft_overlong_punishment, {"max_completion_len": 6, "soft_punish_cache": 4}),
        (rewards.get_repetition_penalty_reward, {}),
        (lambda scale, base=0: lambda completion_ids, **kwargs: [scale], {"scale": -0.5}),
    ],
)
def test_a_function_that_makes_a_trl_function_is_called_with_the_args(factory, args):
    ids = [7, 7, 7, 7, 8]
    [at_home] = factory(**args)(completion_ids=[ids])
    assert (
        adapt(factory, args).call({}, "4", replace(ROLLOUT, completion_ids=ids)) == {"score": at_home} != {"score": 0}
    )


def test_a_trl_function_may_abstain_with_nan_and_its_metrics_are_averaged():
    def reward(completions, log_metric, trainer_state):
        log_metric("passed", 1)
        log_metric(name="passed", value=trainer_state.global_step / trainer_state.max_steps)
        return [float("nan")]

    assert read_score(adapt(reward, {}).call({}, "4", ROLLOUT)) == (None, {"passed": 0.5})


@pytest.mark.parametrize(
    "one", [1, 1.0, True, np.float32(1), np.int8(1), np.True_, np.array(1), Decimal(1), Fraction(1)]
)
def test_any_kind_of_number_is_a_score(one):
    score, _ = read_score(one)
    assert (type(score), score) == (float, 1)


@pytest.mark.parametrize(
    "bad",
    [
        float("nan"),
        float("inf"),
        np.float32("nan"),
        "1",
        b"1",
        [1],
        np.ones(1),
        1j,
        10**400,
        {"reward": 1},
        np.str_("1"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_anything_else_is_refused(bad):
    with pytest.raises(BadRewardError):
        read_score(bad)
