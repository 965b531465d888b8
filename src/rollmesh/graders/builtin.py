"""The built-in graders that need no model. A class's fields are its `args`."""

import logging
import re
from fractions import Fraction
from typing import Any, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from rollmesh.config.section import Section
from rollmesh.errors import needs_extra
from rollmesh.graders.answers import expected_answers, final_answer, marked_answer, text_of, without_reasoning
from rollmesh.graders.formulas import is_equivalent
from rollmesh.graders.numbers import last_number, only_number
from rollmesh.graders.transcript import Transcript

Task = dict[str, Any]


class Exact(Section):
    """1 if the final answer is the task's, apart from white space."""

    field: str | None = None
    ignore_case: bool = False

    def score(self, task: Task, output: Any) -> bool:
        expected = {self._plain(answer) for answer in expected_answers(task, self.field)}
        return self._plain(text_of(output)) in expected - {""}

    def _plain(self, text: str) -> str:
        text = " ".join(final_answer(text).split())
        return text.casefold() if self.ignore_case else text


class Numeric(Section):
    """1 if the last number of the final answer is the task's."""

    field: str | None = None
    tolerance: NonNegativeFloat | None = None
    relative_tolerance: NonNegativeFloat = 0.0

    def score(self, task: Task, output: Any) -> bool:
        expected = [self._expected(answer) for answer in expected_answers(task, self.field)]
        given = last_number(final_answer(text_of(output)))
        return given is not None and any(abs(given - number) <= self._margin(number) for number in expected)

    def _margin(self, number: Fraction) -> Fraction:
        # A fixed default would make 0 a right answer to 8.1e-12.
        default = min(Fraction(1), abs(number)) / 10**6
        absolute = default if self.tolerance is None else Fraction(str(self.tolerance))
        return max(absolute, Fraction(str(self.relative_tolerance)) * abs(number))

    def _expected(self, answer: str) -> Fraction:
        answer = final_answer(answer)
        number = only_number(answer)
        if number is None:
            raise ValueError(
                f"the task's answer {answer!r:.80} is not one number, such as 1234.5 or 2/3. For formulas, use `math`"
            )
        return number


class Regex(Section):
    """1 if the pattern is found. With a `field`, its last match, or that match's first group, must be the answer."""

    pattern: str
    field: str | None = None

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern

    def score(self, task: Task, output: Any) -> bool:
        found = list(re.finditer(self.pattern, text_of(output)))
        if self.field is None:
            return bool(found)
        expected = [answer.strip() for answer in expected_answers(task, self.field)]
        return bool(found) and (found[-1][min(found[-1].re.groups, 1)] or "").strip() in expected


class Math(Section):
    """1 if math-verify finds the output's answer equivalent to the task's."""

    field: str | None = None

    def model_post_init(self, context: Any, /) -> None:
        with needs_extra("math", "The math grader"):
            import math_verify  # noqa: F401
        logging.getLogger("math_verify").setLevel(logging.ERROR)

    def score(self, task: Task, output: Any) -> bool:
        text = without_reasoning(text_of(output))
        marked = marked_answer(text)
        given = text if marked is None else marked
        return any(is_equivalent(final_answer(answer), given) for answer in expected_answers(task, self.field))


class ThinkFormat(Section):
    """1 if the policy's last reply is one piece of reasoning and then an answer."""

    def score(self, task: Task, output: Any, rollout: Transcript | None) -> bool:
        reply = rollout.messages[-1] if rollout and rollout.messages else {}
        text = text_of(reply.get("content"))
        # Where the gateway knows the model's syntax, it has taken the reasoning out of the content.
        if reasoning := reply.get("reasoning_content"):
            text = f"<think>{reasoning}</think>{text}"
        before, *rest = re.split(r"(</?think>)", text)
        return not before.strip() and rest[::2] == ["<think>", "</think>"] and all(map(str.strip, rest[1::2]))


class LengthPenalty(Section):
    """0 up to `free_tokens` sampled tokens, then falling evenly to -1 at `max_tokens`."""

    max_tokens: PositiveInt
    free_tokens: NonNegativeInt = 0

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.free_tokens >= self.max_tokens:
            raise ValueError("free_tokens must be less than max_tokens")
        return self

    def score(self, task: Task, output: Any, rollout: Transcript) -> float:
        spare = self.free_tokens - rollout.completion_tokens
        return max(-1.0, min(0.0, spare / (self.max_tokens - self.free_tokens)))
