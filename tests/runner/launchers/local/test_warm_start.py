"""A warm agent cannot tell that its libraries were imported ahead of it."""

import os
import ssl

import certifi
import pytest
import trustme

from tests.runner.launchers.local.test_sandbox import EVALUATOR, agents, needs_sandbox, write
from tests.support.project import Project

SANDBOXES = ["none", pytest.param("required", marks=needs_sandbox)]

# Where each attribute of the classes and modules that a warm start has reason to change was defined.
DESCRIBE_LIBRARIES = """
import os, ssl, sys, threading
import openai, anthropic, httpx, httpx2, marker

def origins(owner):
    return {
        name: [type(value).__name__, getattr(getattr(value, "__code__", None), "co_filename", None)]
        for name, value in vars(owner).items() if callable(value) and name != "__loader__"
    }

def run(task):
    owners = [ssl, ssl.SSLContext, os, type(os.environ), httpx, httpx.Client, httpx2, httpx2.Client]
    owners += [openai.OpenAI, anthropic.Anthropic]
    return {
        "warm": marker.PID != os.getpid(),
        "origins": [origins(owner) for owner in owners],
        "environ": type(os.environ) is os._Environ,
        "hooks": [sys.getprofile(), threading.getprofile(), sys.gettrace()],
    }
"""


def project_with(tmp_path, agent, **libraries):
    for name, code in (libraries | {"marker": "import os\nPID = os.getpid()"}).items():
        write(tmp_path / "site" / f"{name}.py", code)
    settings = {"entry": "agent:run", "env": {"PYTHONPATH": str(tmp_path / "site")}}
    return Project(tmp_path / "project", agent, agent=settings)


@pytest.mark.parametrize("sandbox", SANDBOXES)
async def test_warm_agent_has_the_same_ssl_environ_and_sdks_as_a_cold_one(tmp_path, sandbox):
    project, seen = project_with(tmp_path, DESCRIBE_LIBRARIES), {}
    for warm in (True, False):
        async with agents(project, f"runner.sandbox={sandbox}", f"agent.warm_start={warm}") as run:
            seen[warm] = await run()
        assert seen[warm].pop("warm") is warm

    assert seen[True] == seen[False]
    assert (seen[True]["environ"], seen[True]["hooks"]) == (True, [None, None, None])


async def test_library_is_imported_with_the_stock_environ(tmp_path):
    library = "import os\nPID, KIND = os.getpid(), type(os.environ)"
    project = project_with(tmp_path, f"import library\n{EVALUATOR}", library=library)
    async with agents(project, "runner.sandbox=none") as run:
        assert await run("library.PID != os.getpid(), library.KIND is os._Environ") == [True, True]


@pytest.mark.parametrize("sandbox", SANDBOXES)
@pytest.mark.parametrize(
    "reading",
    [
        "KEY = os.environ['OPENAI_API_KEY']",
        "KEY = os.getenv('OPENAI_API_KEY')",
        "KEY = 'key' if 'OPENAI_API_KEY' in os.environ else None",
        "KEY = os.environb.get(b'OPENAI_API_KEY', b'').decode()",
        "KEY = os.path.expandvars('$OPENAI_API_KEY')",
        "with ThreadPoolExecutor() as pool: KEY = pool.submit(os.getenv, 'OPENAI_API_KEY').result()",
        "sys.setprofile(None); KEY = os.getenv('OPENAI_API_KEY')",
    ],
)
async def test_library_that_reads_a_rollouts_variable_on_import_gets_its_value(tmp_path, sandbox, reading):
    library = f"import os, sys\nfrom concurrent.futures import ThreadPoolExecutor\n{reading}"
    project = project_with(tmp_path, f"import marker, library\n{EVALUATOR}", library=library)
    async with agents(project, f"runner.sandbox={sandbox}") as run:
        assert await run("marker.PID != os.getpid(), library.KEY") == [True, "key"]


AUTHORITIES = "len(httpx.create_ssl_context().get_ca_certs()), len(httpx2.create_ssl_context().get_ca_certs())"


@needs_sandbox
@pytest.mark.parametrize("bundle", [None, certifi.where()], ids=["usual", "named"])
@pytest.mark.parametrize("reach", [None, "sandbox.network=true", "runner.sandbox=none"])
async def test_clients_load_the_authorities_only_where_there_is_a_network(tmp_path, monkeypatch, bundle, reach):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    if bundle:
        monkeypatch.setenv("SSL_CERT_FILE", bundle)
    async with agents(Project(tmp_path, f"import httpx, httpx2\n{EVALUATOR}"), *filter(None, [reach])) as run:
        loaded, variables = await run(f"({AUTHORITIES}), [os.getenv('SSL_CERT_FILE'), os.getenv('SSL_CERT_DIR')]")

    if reach:
        assert loaded[0] == len(ssl.create_default_context(cafile=certifi.where()).get_ca_certs())
        assert variables == [os.getenv("SSL_CERT_FILE"), None]
    else:
        assert loaded == [0, 0]


@needs_sandbox
async def test_authority_that_the_config_names_is_trusted_with_no_network(tmp_path):
    project = Project(tmp_path, f"import httpx, httpx2\n{EVALUATOR}")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    async with agents(project, "agent.env.SSL_CERT_FILE=ca.pem") as run:
        assert await run(AUTHORITIES) == [1, 1]
