"""Stop strings that stay in the text. A provider would cut them, and not say which one it had found."""

from rollmesh_gateway.calls.types import Choice


def up_to_stop(choice: Choice, content: str, stops: list[str]) -> str:
    """The choice's next content, up to the end of the first stop string, which is then noted in the choice."""
    before = choice.content[-max(map(len, stops)) :]
    text = before + content
    found = [(text.find(stop) + len(stop), stop) for stop in stops if stop in text]
    if not found:
        return content
    end, choice.stop_sequence = min(found)
    choice.finish_reason = "stop"
    return text[len(before) : end]
