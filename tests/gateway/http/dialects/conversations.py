"""Random conversations, and the ways in which each API can spell one."""

import json
from dataclasses import dataclass, field

BILLING = "x-anthropic-billing-header: cc_version=2.1.358; cch=1a2b3;"
TEXTS = ["Hello", "Be brief.", " padded ", "two\nlines\n", "Tromsø 🌧", '{"a": 1}', "<b>&'\"", f"It said\n{BILLING}"]
VALUES = ["Oslo", "", "  é\n", 3, -1.5, True, None, [1, "a"], {"z": {"a": []}}]
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "minimum": 1},
    "unit": {"type": "string", "enum": ["C", "F"]},
    "hours": {"type": "array", "items": {"type": "number"}},
}


@dataclass
class Turn:
    role: str
    parts: list[str]
    reasoning: str = ""
    calls: list[tuple[str, str, dict]] = field(default_factory=list)
    """The ID, name and arguments of each."""
    result_of: str = ""


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[dict]


def random_conversation(random):
    def texts(least=1):
        return random.choices(TEXTS, k=random.randint(least, 2))

    def arguments():
        return {key: random.choice(VALUES) for key in random.sample(list(PROPERTIES), random.randint(0, 3))}

    tools = [_tool(random, name) for name in ["weather", "look_up"][: random.randint(0, 2)]]
    turns = [Turn("system", texts(0)) for _ in range(random.choice([0, 1, 1, 2]))]
    for number in range(random.randint(1, 3)):
        if number:
            turns += [Turn("assistant", texts(), random.choice(["", "Hm."])) for _ in range(random.choice([1, 1, 2]))]
        turns += [Turn("user", texts()) for _ in range(random.choice([1, 1, 2]))]
        turns += [Turn("system", texts())] * (random.random() < 0.15)
        for step in range(random.randint(0, 2) if tools else 0):
            names = [f"call{number}{step}{one}00" for one in range(random.randint(1, 2))]
            calls = [(name, random.choice(tools)["name"], arguments()) for name in names]
            turns.append(Turn("assistant", texts(0), random.choice(["", "Look."]), calls))
            turns += [Turn("tool", texts(0), result_of=name) for name in names]
            turns += [Turn("user", texts())] * (random.random() < 0.3)
    return Conversation(turns, tools)


def _tool(random, name):
    properties = {key: PROPERTIES[key] for key in random.sample(list(PROPERTIES), random.randint(0, 3))}
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"name": name, "parameters": parameters} | random.choice([{}, {"description": "Finds out."}])


def _content(random, turn, kind="text"):
    parts = turn.parts
    if turn.role == "system" and random.random() < 0.5:
        parts = [f"{BILLING}\n{parts[0]}", *parts[1:]] if parts and random.random() < 0.5 else [BILLING, *parts]
    return "\n".join(parts) if random.random() < 0.5 else [{"type": kind, "text": text} for text in parts]


def as_chat(conversation, random):
    messages = []
    for turn in conversation.turns:
        role = random.choice(["system", "developer"]) if turn.role == "system" else turn.role
        message = {"role": role, "content": _content(random, turn)}
        message |= {random.choice(["reasoning", "reasoning_content"]): turn.reasoning} if turn.reasoning else {}
        messages.append(message | ({"tool_call_id": turn.result_of} if turn.result_of else {}))
        if turn.calls and random.random() < 0.3:
            messages.append({"role": "assistant", "content": None})
        for call_id, name, arguments in turn.calls:
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            messages[-1].setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
    return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in conversation.tools]}


def as_responses(conversation, random):
    body, turns = {"tools": [{"type": "function", "strict": False} | tool for tool in conversation.tools]}, []
    for number, turn in enumerate(conversation.turns):
        content = _content(random, turn, "output_text" if turn.role == "assistant" else "input_text")
        if turn.reasoning:
            where, kind = random.choice([("content", "reasoning_text"), ("summary", "summary_text")])
            turns.append({"type": "reasoning", where: [{"type": kind, "text": turn.reasoning}]})
        if (number, turn.role) == (0, "system") and isinstance(content, str):
            body["instructions"] = content
        elif turn.result_of:
            turns.append({"type": "function_call_output", "call_id": turn.result_of, "output": content})
        elif turn.parts or random.random() < 0.5:
            role = random.choice(["system", "developer"]) if turn.role == "system" else turn.role
            turns.append({"role": role, "content": content})
        for call_id, name, arguments in turn.calls:
            call = {"call_id": call_id, "name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            turns.append({"type": "function_call"} | call)
    return body | {"input": turns}


def as_anthropic(conversation, random):
    body, messages, after_result = {}, [], False
    for number, turn in enumerate(conversation.turns):
        content = _content(random, turn)
        blocks = [{"type": "text", "text": text} for text in turn.parts]
        if (number, turn.role) == (0, "system"):
            body["system"] = content
        elif turn.role == "assistant" and (turn.reasoning or turn.calls):
            thoughts = [{"type": "thinking", "thinking": turn.reasoning, "signature": "x"}] * bool(turn.reasoning)
            uses = [{"type": "tool_use", "id": one, "name": name, "input": given} for one, name, given in turn.calls]
            groups = random.choice([[thoughts + blocks + uses], [thoughts, blocks, uses]])
            messages += [{"role": "assistant", "content": group} for group in groups if group]
        elif turn.result_of or (after_result and turn.role == "user"):
            if not after_result or random.random() < 0.3:
                messages.append({"role": "user", "content": []})
            result = {"type": "tool_result", "tool_use_id": turn.result_of, "content": content}
            messages[-1]["content"] += [result] if turn.result_of else blocks
        else:
            messages.append({"role": turn.role, "content": content})
        after_result = bool(turn.result_of)
    tools = [{"input_schema" if key == "parameters" else key: tool[key] for key in tool} for tool in conversation.tools]
    return body | {"messages": messages, "tools": tools}
