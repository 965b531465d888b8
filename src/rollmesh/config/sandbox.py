"""The `sandbox` section."""

from pydantic import PositiveFloat, PositiveInt

from rollmesh.config.section import Hosts, ProjectPath, Section


class SandboxConfig(Section):
    """What a local agent may reach from its sandbox. `runner.sandbox` says whether it has one."""

    network: bool = False
    """Give agents this machine's network, its loopback servers included. Otherwise they reach only the sidecar."""
    allowed_hosts: Hosts = []
    """What agents may reach with no `network`: `host` for ports 80 and 443, or `host:port`.

    A port on `127.0.0.1` or `localhost` is reached as it is, and any other through the HTTP proxy in their variables.
    """
    readable: list[ProjectPath] = []
    """Files and folders that agents may read, besides the project, their interpreter and the system's programs."""
    writable: list[ProjectPath] = []
    """Files, folders and devices that agents may change. All rollouts share them."""
    hidden: list[ProjectPath] = []
    """Files and folders to keep from agents, besides the data, run folders and version control's."""
    work_megabytes: PositiveInt = 4096
    """The most that an attempt may keep in its workspace, its work folder and /tmp, which are held in memory."""
    memory_megabytes: PositiveInt | None = None
    """An attempt whose processes together use more is ended. By default, a Harbor task's own limit, or none."""
    max_processes: PositiveInt | None = None
    """An attempt with more processes and threads is ended. By default 2,048 with a workspace, and else no limit."""
    cache_dir: ProjectPath | None = None
    """Where images and large workspaces are kept unpacked. By default, `rollmesh` in the user's cache folder."""
    cache_gigabytes: PositiveFloat = 50
    """Past this size, the cache drops what was used longest ago."""
