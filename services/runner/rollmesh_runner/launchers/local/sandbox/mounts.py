"""Which of this machine's files a sandbox shows. Each keeps its own path, and whatever is not named is not there."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import rollmesh
from rollmesh.config import Config
from rollmesh.datasets import local_paths
from rollmesh.errors import UsageError
from rollmesh.rpc import logins
from rollmesh.run.folder import RunFolder
from rollmesh_runner.launchers.local.programs import Python, files_of_program, find_program, pythons
from rollmesh_runner.launchers.local.sandbox.policy_tokenizer import tokenizer_paths

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /nix/store /sys/devices/system /sys/fs/cgroup"
_OURS = (Path(rollmesh.__file__).parent, Path(__file__).parents[3])
OUR_IMPORT_FOLDERS = tuple(dict.fromkeys(package.parent for package in _OURS))
_VERSION_CONTROL = {".git", ".hg", ".svn", ".jj", ".dvc"}
_LIBRARIES = {"node_modules", "site-packages", "dist-packages", "__pycache__"}


@dataclass(frozen=True)
class View:
    """Where these nest, the innermost decides. A path that is both shown and hidden is hidden."""

    readable: Sequence[Path]
    writable: Sequence[Path] = ()
    hidden: Sequence[Path] = ()

    def mounts(self) -> list[str]:
        """As bubblewrap's options."""
        shown = {path: _existing(paths) for path, paths in (("--ro-bind", self.readable), ("--bind", self.writable))}
        wanted = {path: option for option, paths in shown.items() for path in paths}
        wanted |= dict.fromkeys(_existing(self.hidden), "")
        mounted: dict[Path, str] = {}
        for path, option in sorted(wanted.items()):
            if option != _enclosing(path, mounted):
                mounted[path] = option
        links = dict(link for path in (*self.readable, *self.writable) if path.exists() for link in _links(path))
        options = []
        for path, option in mounted.items():
            # Left to itself, bubblewrap makes the folders on the way for their owner alone.
            options += ([] if _enclosing(path, mounted) else ["--dir", str(path.parent)]) + _mount(path, option)
        for link, target in links.items():
            options += [] if _enclosing(link, mounted) else ["--symlink", target, str(link)]
        covers = [path for path, option in mounted.items() if not option and path.is_dir()]
        return options + [word for path in covers for word in ("--remount-ro", str(path))]


def bare_view(python: Python) -> View:
    """The system's programs, a Python, and the modules of ours that it runs."""
    return View([*map(Path, _SYSTEM.split()), *python.installation, *_OURS])


def project_view(config: Config, private: Sequence[Path]) -> View:
    settings, interpreters = config.sandbox, pythons(config)
    for key in ("readable", "writable", "hidden"):
        if missing := next((path for path in getattr(settings, key) if not path.exists()), None):
            raise UsageError(f"sandbox.{key}: {missing}: no such file or folder")
    home, temporary = Path.home().resolve(), Path(tempfile.gettempdir()).resolve()
    libraries = _existing(path for python in interpreters for path in python.libraries)
    code = [config.project, *(path for path in libraries if not home.is_relative_to(path))]
    readable = [*code, *settings.readable, *(path for python in interpreters for path in bare_view(python).readable)]
    readable += [path for python in interpreters for path in python.libraries if path.resolve() in code]
    readable += tokenizer_paths(config)
    if config.agent.command:
        readable += files_of_program(Path(find_program(config.agent.command[0], "agent.command", config)))
    if settings.network:
        readable.append(Path("/etc/resolv.conf"))  # often a link to a file under /run
    hidden = [*data_and_runs(config), *private, *settings.hidden, logins.folder(), *_closed_to_others(Path("/etc"))]
    hidden += [path for tree in {*code, *settings.readable, *settings.writable} for path in _records_in(tree)]
    hidden += [config.mesh.tls.key] if config.mesh.tls and config.mesh.tls.key else []
    shown = _existing([*readable, *settings.writable])
    hidden += [folder for folder in (home, temporary) if folder not in shown]
    if home == config.project.resolve():
        hidden += [path for path in home.glob(".*") if path.resolve() not in shown]
    return View(readable, settings.writable, hidden)


def data_and_runs(config: Config) -> list[Path]:
    """The data, and the run folder. A folder that holds only runs is hidden whole, with those that are yet to come."""
    run = config.run.dir.resolve()
    only_runs = all(entry == run or RunFolder(entry).is_run() for entry in run.parent.glob("*"))
    return [*local_paths(config), run, *([run.parent] if only_runs else [])]


def _records_in(tree: Path) -> Iterator[Path]:
    """Run folders and version control's, since both hold copies of the data."""
    for folder, folders, files in os.walk(tree):
        if "run.json" in files and RunFolder(Path(folder)).is_run():
            folders.clear()
            yield Path(folder)
        yield from (Path(folder, name) for name in _VERSION_CONTROL.intersection(folders))
        folders[:] = set(folders) - _VERSION_CONTROL - _LIBRARIES


def _closed_to_others(tree: Path) -> Iterator[Path]:
    """An agent of root's has no capabilities, but it still owns files such as /etc/shadow."""
    for folder, folders, files in os.walk(tree):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                if not os.lstat(os.path.join(folder, name)).st_mode & stat.S_IROTH:
                    yield Path(folder, name)


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [path.resolve() for path in paths if os.path.exists(path)]


def _enclosing(path: Path, mounted: dict[Path, str]) -> str:
    """How the nearest mount around a path shows it, or "" if it does not."""
    return next((mounted[parent] for parent in path.parents if parent in mounted), "")


def _mount(path: Path, option: str) -> list[str]:
    if not option:
        return ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", os.devnull, str(path)]
    return ["--dev-bind" if option == "--bind" and path.is_relative_to("/dev") else option, str(path), str(path)]


def _links(path: Path) -> Iterator[tuple[Path, str]]:
    """The symbolic links on the way to a file, each with its target."""
    for step in (path, *path.parents):
        if step.is_symlink():
            link = step.parent.resolve() / step.name
            yield link, os.readlink(link)
            yield from _links(link.parent / os.readlink(link))
