"""Ways to reshape a conversation that a chat template would refuse, or would lose a part of.

Each changes only the shape that it is named for, and keeps every word.
"""

from collections.abc import Iterator

from rollmesh.json_types import Json
from rollmesh_gateway.text.messages import as_text, joined

_EMPTY_USER = {"role": "user", "content": ""}


def join_leading_system(messages: list[Json]) -> list[Json]:
    count = _leading_system(messages)
    return [joined(messages[:count], "\n\n"), *messages[count:]] if count else messages


def late_system_as_user(messages: list[Json]) -> list[Json]:
    messages = join_leading_system(messages)
    count = _leading_system(messages)
    return messages[:count] + system_as_user(messages[count:])


def system_as_user(messages: list[Json]) -> list[Json]:
    turns: list[list[Json]] = []
    after_system = False
    for message in messages:
        system = message["role"] == "system"
        fitted = message | {"role": "user"} if system else message
        if (system or after_system) and turns and turns[-1][0]["role"] == fitted["role"]:
            turns[-1].append(fitted)
        else:
            turns.append([fitted])
        after_system = system
    return [joined(turn, "\n\n") for turn in turns]


def arguments_in_an_object(messages: list[Json]) -> list[Json]:
    """An API takes any text as a call's arguments."""

    def wrapped(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        changed = call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}
        return changed if isinstance(arguments, str) else call

    return [one | {"tool_calls": [*map(wrapped, one["tool_calls"])]} if _calls(one) else one for one in messages]


def stray_results_as_text(messages: list[Json]) -> list[Json]:
    """For results that do not come straight after their calls."""
    fitted = []
    for message, results in _with_results(messages):
        if _calls(message):
            fitted += [message, *results]
        else:
            fitted += map(as_text, [message, *results])
    return fitted


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    fitted = []
    for message, results in _with_results(messages):
        if len(_calls(message)) < 2:
            fitted += [message, *results]
            continue
        for call in _calls(message):
            fitted.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if result := next((result for result in results if result.get("tool_call_id") == call["id"]), None):
                results.remove(result)
                fitted.append(result)
        fitted += results
    return fitted


def text_before_calls(messages: list[Json]) -> list[Json]:
    fitted = []
    for message in messages:
        if _calls(message) and message["content"].strip():
            fitted += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            fitted.append(message)
    return fitted


def text_before_earlier_calls(messages: list[Json]) -> list[Json]:
    """For a template that drops the text beside a call once an answer follows."""
    answers = [place for place, one in enumerate(messages) if one["role"] == "assistant" and not _calls(one)]
    last = max(answers, default=0)
    return text_before_calls(messages[:last]) + messages[last:]


def join_neighbours(role: str, messages: list[Json]) -> list[Json]:
    turns: list[list[Json]] = []
    for message in messages:
        if turns and turns[-1][-1]["role"] == message["role"] == role and not _calls(turns[-1][-1]):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[-1] | {"content": "\n\n".join(filter(None, (one["content"] for one in turn)))} for turn in turns]


def user_first(messages: list[Json]) -> list[Json]:
    count = _leading_system(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], _EMPTY_USER, *messages[count:]]


def user_somewhere(messages: list[Json]) -> list[Json]:
    return messages if any(message["role"] == "user" for message in messages) else user_first(messages)


def user_if_none_at_all(messages: list[Json]) -> list[Json]:
    """A begun turn may be the only message."""
    return messages or [_EMPTY_USER]


def question_somewhere(messages: list[Json]) -> list[Json]:
    """Qwen's templates do not count a user's turn that holds only a tool's result."""
    texts = (message["content"].strip() for message in messages if message["role"] == "user")
    if any(not (text.startswith("<tool_response>") and text.endswith("</tool_response>")) for text in texts):
        return messages
    count = _leading_system(messages)
    return [*messages[:count], _EMPTY_USER, *messages[count:]]


def user_last(messages: list[Json]) -> list[Json]:
    return [*messages, _EMPTY_USER] if messages and messages[-1]["role"] == "assistant" else messages


def space_for_empty(role: str, messages: list[Json]) -> list[Json]:
    return [
        one | {"content": " "} if one["role"] == role and not (one["content"] or _calls(one)) else one
        for one in messages
    ]


def _calls(message: Json) -> list[Json]:
    return message.get("tool_calls") or []


def _leading_system(messages: list[Json]) -> int:
    return next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _with_results(messages: list[Json]) -> Iterator[tuple[Json, list[Json]]]:
    """Each message, with the tool results that follow it."""
    starts = [place for place, message in enumerate(messages) if message["role"] != "tool" or not place]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        yield messages[start], messages[start + 1 : end]
