import socket

import pytest

from rollmesh.runtime.processes import reserved_ports


def any_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_reserved_ports_are_handed_to_nobody_who_asks_for_any_port():
    with reserved_ports(50) as ports:
        assert len(set(ports)) == 50
        assert not set(ports) & {any_port() for _ in range(5000)}


def test_server_can_start_and_restart_on_a_reserved_port_which_refuses_in_between():
    with reserved_ports(1) as (port,):
        for _ in range(2):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            with socket.create_server(("127.0.0.1", port)) as server, socket.create_connection(("127.0.0.1", port)):
                server.accept()[0].close()
