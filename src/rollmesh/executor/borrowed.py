"""Running a program of one system in another's image, which may have other libraries, or none.

The program's own loader starts it, and is told where its own libraries now are. No variable is set, so the
program's children are the image's as usual.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence

# Its arguments are the folders to import from, and a module to run with the rest.
_BOOT = (
    "import runpy, sys; sys.path += sys.argv.pop(1).split(':'); "
    "runpy.run_module(sys.argv.pop(1), None, '__main__', True)"
)


def shared_libraries(program: str) -> list[str]:
    """Their paths, with the loader's last. A program that is linked statically has none."""
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=False).stdout
    return re.findall(r"=> (/.*) \(0x", listing) + re.findall(r"(?m)^\s*(/[^=\n]*) \(0x", listing)


def borrowed(program: str, prefix: str, loaded_later: Iterable[str] = ()) -> list[str]:
    """The command that starts the program where this system's files are under `prefix`."""
    program = os.path.realpath(program)
    if not prefix or not (libraries := shared_libraries(program)):
        return [prefix + program]
    folders = dict.fromkeys(
        prefix + os.path.realpath(os.path.dirname(library)) for library in (*libraries, *loaded_later)
    )
    return [prefix + os.path.realpath(libraries[-1]), "--library-path", ":".join(folders), prefix + program]


def running_module(module: str, folders: Sequence[str]) -> list[str]:
    """Python's arguments to run a module from these folders, with nothing taken from its surroundings."""
    return ["-I", "-S", "-X", "utf8", "-c", _BOOT, ":".join(folders), module]
