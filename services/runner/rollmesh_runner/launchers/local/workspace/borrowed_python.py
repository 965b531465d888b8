"""Stands in for `python ARGUMENTS` where this machine's Python runs inside an image.

Its first argument holds the folders to import from, since a virtual environment names those by paths that lead
nowhere here.
"""

import json
import os
import runpy
import sys


def main() -> None:
    folders, *arguments = sys.argv[1:]
    for name in [name for name in sys.modules if name.partition(".")[0] in ("rollmesh", "rollmesh_runner")]:
        del sys.modules[name]
    sys.path[:] = json.loads(folders)
    while arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        del arguments[0]  # such as -u
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.argv = arguments
    if arguments[0] == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    elif arguments[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
