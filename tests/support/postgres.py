"""A real PostgreSQL server of the tests' own."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile

from tests.support.ports import free_ports

SEARCH = os.pathsep.join([*os.get_exec_path(), *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)])
MISSING = None if shutil.which("initdb", path=SEARCH) else "PostgreSQL's server is not installed"


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        self._port = free_ports(1)[0]
        self.url = f"postgresql://rollmesh@127.0.0.1:{self._port}/postgres"

    def run(self, program, *arguments):
        user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
        command = [shutil.which(program, path=SEARCH), "--pgdata", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}"
        self.run("pg_ctl", "start", "--wait", "--log", f"{self._folder}/log", "--options", options)

    def crash(self):
        self.run("pg_ctl", "stop", "--mode", "immediate")


@contextlib.contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        server = Postgres(folder)
        server.run("initdb", "--username", "rollmesh", "--auth", "trust", "--no-sync", "--encoding", "UTF8")
        server.start()
        try:
            yield server
        finally:
            server.crash()
