import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.config.grader import GraderConfig
from rollmesh.errors import UsageError
from rollmesh.graders import Transcript
from rollmesh.graders.loading import load_scorer


def score(name, task, output, rollout=None, **args):
    return load_scorer(GraderConfig(name=name, args=args), Path()).call(task, output, rollout)


@pytest.mark.parametrize(
    ("answer", "output", "right"),
    [
        ("New  York", " New York\n", True),
        ("Paris", "paris", False),
        ("Paris", "It is Paris or Rome", False),
        ("Paris", "<think>Rome?</think>So: <answer>Paris</answer>", True),
        ("Paris", "<think>It is <answer>Paris</answer>", False),
        ("{a}", r"\boxed{b} no, \boxed{{a}}", True),
        (["NYC", "New York"], "NYC", True),
        (0, 0, True),
        ({"a": [1]}, {"a": [1]}, True),
        ("null", None, False),
    ],
)
def test_exact(answer, output, right):
    assert score("exact", {"answer": answer}, output) is right


@pytest.mark.parametrize(
    ("answer", "output", "right"),
    [
        ("3 + 4 = 7 eggs\n#### 1,200", "She makes $1,200.00.", True),
        (18, "#### Step 1\n9 * 2 = 18", True),
        (18, "#### 18", True),
        (18, r"\boxed{18} in 2 steps", True),
        (18, "18, or maybe 19", False),
        (18, "-18", False),
        (-18, "It is \N{MINUS SIGN}18", True),
        (-5, "a loss: -$5", True),
        (3, "pages 1-3", True),
        ("2/3", "about 0.6666667", True),
        ("2/3", r"\frac{2}{3}", True),
        ("2/3", "0.67", False),
        ("$12.50", ".125e2", True),
        ("50%", "50 percent", True),
        (1e-05, "0.00001", True),
        (2**70, str(2**70 + 1), False),
        (3, "1,2,3", True),
        (0, "no idea", False),
        (0, None, False),
        (1, "1/0", False),
        (1, "9" * 10_000, False),
        (1, "1e999999999", False),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_numeric(answer, output, right):
    assert score("numeric", {"answer": answer}, output) is right


@pytest.mark.parametrize("answer", ["12,5", "1.234,5", "1 234", "(3)", "3-", r"\sqrt{2}", "2pi", "n/a", "1 1/2"])
def test_numeric_does_not_guess_what_a_task_s_answer_means(answer):
    with pytest.raises(ValueError, match="not one number"):
        score("numeric", {"answer": answer}, "3")


@given(st.lists(st.sampled_from([*"0123-+.,/e{}# \n٣²", "\\boxed{", "\\frac{", "<answer>", "</think>", "####"])))
def test_no_output_makes_a_text_grader_raise(pieces):
    for name in ("exact", "numeric"):
        assert score(name, {"answer": "1"}, "".join(pieces)) in (True, False)


def test_options_choose_the_field_and_the_strictness():
    assert score("exact", {"reward_model": {"ground_truth": "A"}}, "a", ignore_case=True)
    assert score("numeric", {"steps": [{"sum": 100}]}, "101", field="steps.0.sum", relative_tolerance=0.01)
    assert not score("numeric", {"answer": 100}, "101", tolerance=0.5)


@pytest.mark.parametrize("task", [{"result": 1}, {"answer": None}, {"answer": ""}])
def test_a_task_with_no_answer_is_an_error_and_not_a_wrong_answer(task):
    with pytest.raises(LookupError, match="'answer'"):
        score("exact", task, "")


def test_regex_checks_a_form_or_picks_the_answer():
    assert score("regex", {}, "Answer: B", pattern=r"^Answer: \w$")
    assert not score("regex", {}, "B", pattern=r"^Answer: \w$")
    assert score("regex", {"key": "C"}, "Answer: B. Answer: C", pattern=r"Answer: (\w)", field="key")
    assert not score("regex", {"key": "B"}, "Answer: B. Answer: C", pattern=r"Answer: (\w)", field="key")


# math-verify sets alarms, which would cancel the one that limits this test's time.
@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize(
    ("answer", "output", "right"),
    [
        (r"\frac{1}{2}", r"So \boxed{0.5}.", True),
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", True),
        ("x^2 + 2x + 1", "The answer is $(x+1)^2$", True),
        (r"2\sqrt{3}", "2", False),
        ("2", r"2\sqrt{3}", False),
        ("9 * 2 = 18\n#### 18", "it is 18", True),
        ("18", r"<think>\boxed{18}</think>17", False),
        ("18", None, False),
    ],
)
def test_math(answer, output, right):
    assert score("math", {"answer": answer}, output) is right


def test_math_asks_for_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[math\]'"):
        score("math", {}, "")


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ({"content": "<think>\nr\n</think>\n\n4"}, True),
        ({"reasoning_content": "r", "content": "4"}, True),
        ({"reasoning_content": "r", "content": None}, False),
        ({"reasoning_content": "r", "content": "4</think>4"}, False),
        ({"content": "4"}, False),
        ({"content": "<think> </think>4"}, False),
        ({"content": "4<think>r</think>4"}, False),
    ],
)
def test_think_format(reply, right):
    assert score("think_format", {}, "4", Transcript("r", [reply], [], 1, 0, 0)) is right


@pytest.mark.parametrize(("tokens", "penalty"), [(0, 0), (100, 0), (150, -0.25), (300, -1), (900, -1)])
def test_length_penalty(tokens, penalty):
    rollout = Transcript("r", [], [], 1, 5000, tokens)
    assert score("length_penalty", {}, "", rollout, free_tokens=100, max_tokens=300) == penalty


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("exact", {"feild": "a"}, "grader exact: args.feild is unknown. Did you mean field"),
        ("regex", {}, "args.pattern is required"),
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("numeric", {"tolerance": -1}, "args.tolerance"),
        ("length_penalty", {"max_tokens": 5, "free_tokens": 5}, "less than"),
    ],
)
def test_bad_args_are_named(name, args, message):
    with pytest.raises(UsageError, match=message):
        score(name, {}, "", **args)
