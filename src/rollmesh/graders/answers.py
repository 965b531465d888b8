"""Finding the answer in a task and in an agent's output."""

import json
import re
from typing import Any

from rollmesh.datasets.fields import value_at

# Projects that began as a copy of the Calc-X example import these from here.
from rollmesh.graders.numbers import last_number as last_number
from rollmesh.graders.numbers import only_number as only_number

USUAL_FIELDS = ("answer", "reward_model.ground_truth", "ground_truth")


def text_of(value: Any) -> str:
    """A string as it is, nothing for null, and any other value as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def expected_answers(task: dict[str, Any], field: str | None) -> list[str]:
    """The task's answer, or each of them if it lists several that are right."""
    for path in [field] if field else USUAL_FIELDS:
        try:
            value = value_at(task, path)
        except KeyError:
            continue
        if answers := [text for item in (value if isinstance(value, list) else [value]) if (text := text_of(item))]:
            return answers
        raise LookupError(f"the task's {path!r} is empty")
    raise LookupError(
        f"the task has no field {field or USUAL_FIELDS[0]!r}. Name the right one in `args: {{field: ...}}`"
    )


def without_reasoning(text: str) -> str:
    """What follows the reasoning. Reasoning that never ends holds no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked_answer(text: str) -> str | None:
    """The last answer that is marked as one: in `<answer>` tags, in `\\boxed{}`, or after `####`."""
    if "<answer>" in text:
        inner = text.rpartition("<answer>")[2].partition("</answer>")[0]
        return marked_answer(inner) or inner.strip()
    if (start := text.rfind("\\boxed{")) >= 0:
        return _until_closing_brace(text[start + len("\\boxed{") :]).strip()
    # Further up, those four signs are a Markdown heading.
    if marked := re.search(r"(?<!#)####([^#]*)\Z", text.rstrip().rpartition("\n")[2]):
        return marked[1].strip()
    return None


def final_answer(text: str) -> str:
    text = without_reasoning(text)
    marked = marked_answer(text)
    return text.strip() if marked is None else marked


def _until_closing_brace(text: str) -> str:
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return text[: brace.start()]
    return ""
