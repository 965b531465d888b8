"""The variables that a local agent inherits from its runner."""

import site

from rollmesh.config import Config
from rollmesh.rpc.credentials import environment_without_credentials
from rollmesh_runner.launchers.local.programs import activation
from rollmesh_runner.launchers.local.sandbox.namespaces import WORK
from rollmesh_runner.launchers.local.sandbox.policy_tokenizer import hub_variables

# These would send an agent's traffic past its sidecar, or sign it with the user's own key. The last is the runner's.
_NOT_INHERITED = ("OTEL_EXPORTER_", "ANTHROPIC_AUTH_TOKEN", "WANDB_API_KEY", "GRPC_ENABLE_FORK_SUPPORT")


def agents_environment(config: Config, sandboxed: bool) -> dict[str, str]:
    env = _inherited(sandboxed, config.sandbox.network or bool(config.sandbox.allowed_hosts)) | activation(config)
    env |= hub_variables(config) if sandboxed else {}
    return {name: value for name, value in env.items() if name not in config.key_variables}


def _inherited(sandboxed: bool, network: bool) -> dict[str, str]:
    left_out = (*_NOT_INHERITED, "XDG_") if sandboxed else _NOT_INHERITED
    env = {name: value for name, value in environment_without_credentials().items() if not name.startswith(left_out)}
    direct = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    env |= {"no_proxy": direct, "NO_PROXY": direct, "PYTHONUNBUFFERED": "1"}
    if sandboxed:
        # Python would look for `pip install --user` packages under the new HOME.
        env |= {"HOME": WORK, "TMPDIR": WORK, "PYTHONUSERBASE": site.getuserbase()}
    if sandboxed and not network:
        # Each new HTTP client parses a whole file of authorities, at more CPU than the rest of a short rollout.
        # Given only a folder, it reads one when a server calls for it, and no TLS server is in reach.
        env.pop("SSL_CERT_FILE", None)
        env.setdefault("SSL_CERT_DIR", "/etc/ssl/certs")
    return env
