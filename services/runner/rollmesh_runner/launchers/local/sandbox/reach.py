"""What a sandbox with no network can reach all the same: its sidecar, and `sandbox.allowed_hosts`."""

from dataclasses import dataclass

from rollmesh.config.sandbox import SandboxConfig
from rollmesh_sidecar.settings import Egress

_LOOPBACK = ("127.0.0.1", "localhost")


@dataclass(frozen=True)
class Reach:
    """Each port on the sandbox's loopback leads to the same one on this machine's."""

    sidecar_port: int | None = None
    loopback_ports: tuple[int, ...] = ()
    egress: Egress | None = None

    @classmethod
    def of(cls, settings: SandboxConfig, sidecar_port: int | None = None, proxy_port: int | None = None) -> "Reach":
        hosts = [] if settings.network else settings.allowed_hosts
        near = Egress(port=0, hosts=[host for host in hosts if host.partition(":")[0] in _LOOPBACK])
        far = [host for host in hosts if host not in near.hosts]
        egress = Egress(port=proxy_port, hosts=far) if far and proxy_port else None
        return cls(sidecar_port, tuple({port for _, port in near.destinations}), egress)

    @property
    def allowed_ports(self) -> list[int]:
        return [*self.loopback_ports, *([self.egress.port] if self.egress else [])]

    @property
    def ports(self) -> list[int]:
        return sorted({*filter(None, [self.sidecar_port]), *self.allowed_ports})

    @property
    def variables(self) -> dict[str, str]:
        return self.egress.variables if self.egress else {}
