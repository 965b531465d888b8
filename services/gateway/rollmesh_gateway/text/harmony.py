"""gpt-oss's replies: messages whose headers name a channel, and a recipient if they call a tool.

`renderers` reads these too, but it first downloads a vocabulary, which a machine with no internet cannot.
"""

import re

from rollmesh_gateway.text.tool_syntax import Parsed, ReplyContext, written_call

_NEXT_MESSAGE = re.compile(r"<\|end\|>(?:\s*<\|start\|>|\s*\Z)?|<\|start\|>")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_BEGUN = {"start": "", "reasoning": "<|channel|>analysis<|message|>", "content": "<|channel|>final<|message|>"}


class Harmony:
    opener = None
    stop_tokens = ("<|return|>", "<|call|>")
    reasoning_tags = None

    def parse(self, text: str, context: ReplyContext) -> Parsed:
        content, calls, reasoning = "", [], ""
        for message in _NEXT_MESSAGE.split(_BEGUN[context.part] + text):
            header, has_body, body = message.partition("<|message|>")
            recipient = _RECIPIENT.search(header)
            if not has_body:
                cut_short = header == "assistant" or recipient or "<|channel|>" in header
                content += "" if cut_short else header
            elif recipient and context.tools and (call := written_call(recipient[1], body)):
                calls.append(call)
            elif not recipient and "<|channel|>analysis" in header:
                reasoning += body
            else:
                content += body
        # The space that joins a reply to a begun turn is the model's own.
        return Parsed(
            content.rstrip() if context.part == "content" else content.strip(),
            calls,
            reasoning.rstrip() if context.part == "reasoning" else reasoning.strip(),
        )
