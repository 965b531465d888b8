"""Writes the Harbor tasks in train/ and held_out/. No file's name is in both."""

import shutil
from pathlib import Path

NAMES = {
    "train": ["notes", "build", "report", "draft", "cache", "photos", "budget", "server", "backup", "todo"],
    "held_out": ["invoice", "recipes", "metrics", "letter", "archive", "journal", "contacts", "summary"],
}
# For each kind: the instruction, the solution, what the tests check, and whether the file is there at the start.
KINDS = {
    "mkdir": ("create a directory named {a}", "mkdir {a}", "[ -d {a} ]", False),
    "touch": ("create an empty file named {a}.txt", "touch {a}.txt", "[ -f {a}.txt ] && [ ! -s {a}.txt ]", False),
    "delete": ("delete the file {a}.txt", "rm {a}.txt", "[ ! -e {a}.txt ]", True),
    "rename": ("rename {a}.txt to {b}.txt", "mv {a}.txt {b}.txt", "[ ! -e {a}.txt ] && holds {b}.txt {a}", True),
    "copy": ("copy {a}.txt to {b}.txt", "cp {a}.txt {b}.txt", "holds {a}.txt {a} && holds {b}.txt {a}", True),
}
SETTINGS = """[agent]
timeout_sec = 60

[verifier]
timeout_sec = 30

[environment]
docker_image = "debian:bookworm-slim"
workdir = "/app"
memory_mb = 512
"""
TESTS = """#!/bin/bash
holds() {{ [ "$(cat "$1")" = "The $2 file." ]; }}

if holds README other && {check}; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
"""


def task_files(kind: str, a: str, b: str) -> dict[str, str]:
    *texts, starts_with_file = KINDS[kind]
    instruction, solution, check = (text.format(a=a, b=b) for text in texts)
    return {
        "task.toml": SETTINGS,
        "instruction.md": f"Write a bash command to {instruction}.\n",
        "environment/README": "The other file.\n",
        **({f"environment/{a}.txt": f"The {a} file.\n"} if starts_with_file else {}),
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": TESTS.format(check=check),
    }


def main() -> None:
    for split, names in NAMES.items():
        shutil.rmtree(folder := Path(__file__).with_name(split), ignore_errors=True)
        for number in range(4 * len(KINDS)):
            kind, first = list(KINDS)[number % len(KINDS)], number + number // len(KINDS) * 2
            a, b = names[first % len(names)], names[(first + 3) % len(names)]
            for name, text in task_files(kind, a, b).items():
                (file := folder / f"{kind}-{a}" / name).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)


if __name__ == "__main__":
    main()
