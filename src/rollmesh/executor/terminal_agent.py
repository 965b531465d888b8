"""The `terminal` harness: the model writes a shell command in a fenced block, and is shown what came of it.

Its task is on standard input. It needs only a shell in the image, since it brings its own Python.
"""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.parse

from rollmesh.runtime.linux import memory_file

SYSTEM = """You work in a Linux shell. To run a command, write it in a block:
```bash
COMMAND
```
You are then shown its output. When the task is done, reply without a block."""
TURNS_VARIABLE, SECONDS_VARIABLE = "TERMINAL_MAX_TURNS", "TERMINAL_COMMAND_SECONDS"
_BLOCK = re.compile(r"```(?:bash|sh|shell|console)?[ \t]*\n(.*?)(?:^```|\Z)|```\w+\n.*?^```", re.DOTALL | re.MULTILINE)
_SHOWN_BYTES = 8000


def main() -> None:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": sys.stdin.read()}]
    reply = ""
    for _ in range(int(os.environ.get(TURNS_VARIABLE, "30"))):
        if (answer := _ask(messages)) is None:
            break
        reply = answer
        if not (command := next(filter(None, _BLOCK.findall(reply)), "").strip()):
            break
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": _run(command)}]
    print(reply)


def _ask(messages: list[dict[str, str]]) -> str | None:
    """None once the context is full."""
    url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        body = json.dumps({"model": "policy", "messages": messages})
        connection.request("POST", f"{url.path}/chat/completions", body, headers)
        status, text = (response := connection.getresponse()).status, response.read()
    if status == 400 and b"context_length_exceeded" in text:
        return None
    if status != 200:
        sys.exit(f"the model call failed with status {status}: {text.decode(errors='replace')}")
    return str(json.loads(text)["choices"][0]["message"]["content"] or "")


def _run(command: str) -> str:
    seconds, shell = float(os.environ.get(SECONDS_VARIABLE, "60")), shutil.which("bash") or "sh"
    # A file, since a server that the command leaves behind would hold a pipe open.
    with memory_file() as output:
        try:
            process = subprocess.Popen(
                [shell, "-c", command], stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            ending = f"[exit status {process.wait(seconds)}]"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            ending = f"[ended after {seconds:g} s]"
        except (OSError, ValueError) as error:
            ending = f"[could not be run: {error}]"
        size, half = os.fstat(output.fileno()).st_size, _SHOWN_BYTES // 2
        shown = os.pread(output.fileno(), _SHOWN_BYTES, 0)
        if size > _SHOWN_BYTES:
            gap = f"\n[{size - _SHOWN_BYTES:,} bytes left out]\n".encode()
            shown = shown[:half] + gap + os.pread(output.fileno(), half, size - half)
    return f"{shown.decode(errors='replace').rstrip()}\n{ending}".lstrip()


if __name__ == "__main__":
    main()
