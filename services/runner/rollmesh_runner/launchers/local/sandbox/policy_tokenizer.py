"""The policy's tokenizer, for agents that count tokens or send token ids. A sandbox has no home and no hub."""

import contextlib
import functools
import re
import subprocess
import sys
from pathlib import Path

from rollmesh.config import Config
from rollmesh.datasets.hub import hub_cache
from rollmesh.rpc.credentials import environment_without_credentials

_FILES = (
    *("config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*"),
)
_CACHE_VARIABLES = {"HF_HUB_CACHE", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HOME"}
_DOWNLOAD = "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code={})"
_DOWNLOAD_SECONDS = 120


def tokenizer_paths(config: Config) -> list[Path]:
    """What a sandbox has to show. Of a folder, that is only the tokenizer's files, as answers may lie beside them."""
    if (folder := Path(config.model.name)).is_absolute():
        found = [file for pattern in _patterns(config) for file in folder.glob(pattern) if file.is_file()]
    elif cached := _in_cache(config):
        # The whole of it, as the gateway may still be adding files. A link may lead to a store that models share.
        found = [cached, *(file for pattern in _patterns(config) for file in cached.glob(f"snapshots/*/{pattern}"))]
    else:
        return []
    hidden = [path.resolve() for path in config.sandbox.hidden]
    return [path for path in found if not any(map((path.parent.resolve() / path.name).is_relative_to, hidden))]


def hub_variables(config: Config) -> dict[str, str]:
    """What leads `from_pretrained` to the cache, and spares it from waiting for a hub that is out of reach."""
    return {"HF_HUB_CACHE": str(hub_cache()), "HF_HUB_OFFLINE": "1"} if _in_cache(config) else {}


def _patterns(config: Config) -> tuple[str, ...]:
    return (*_FILES, "*.py") if config.model.trust_remote_code else _FILES


def _in_cache(config: Config) -> Path | None:
    """The model's folder in the hub's cache. An agent with a network, or with a cache of its own, fends for itself."""
    name = config.model.name
    if config.sandbox.network or _CACHE_VARIABLES & config.agent.env.keys() or not re.fullmatch(r"\w[\w./-]*", name):
        return None
    cached = hub_cache() / f"models--{name.replace('/', '--')}"
    if config.inference.engine in ("torch", "vllm") and not any(cached.glob("snapshots/*/tokenizer*")):
        # The engine is about to fetch it in any case, but too late for the sandbox.
        _download(name, config.model.trust_remote_code, cached.parent)
    return cached if cached.is_dir() else None


@functools.cache
def _download(name: str, trusted: bool, cache: Path) -> None:
    """If it fails, so will the gateway, which says why. A remote runner may have no transformers."""
    command, env = [sys.executable, "-c", _DOWNLOAD.format(trusted), name], environment_without_credentials()
    env["HF_HUB_CACHE"] = str(cache)
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd="/", env=env, input=b"", capture_output=True, timeout=_DOWNLOAD_SECONDS)
