import pytest

from rollmesh.config.sandbox import SandboxConfig
from rollmesh.errors import UsageError
from rollmesh_runner.launchers.local.workspace.cache import FolderCache


@pytest.fixture
def use(tmp_path):
    """The cache has room for two entries of the usual size."""
    cache = FolderCache(SandboxConfig(cache_dir=tmp_path, cache_gigabytes=0.0025))

    def use(key, size=1_000_000):
        async def make(folder):
            use.made.append(key)
            (folder / "content").write_bytes(b"x" * size)

        return cache.using(key, make)

    use.made = []
    return use


async def test_what_was_used_longest_ago_is_dropped_unless_it_is_in_use(use):
    async with use("held") as held:
        for key in ("a", "b", "b", "a"):
            async with use(key):
                pass
        assert (held / "content").exists()
    assert use.made == ["held", "a", "b", "a"]


async def test_entry_that_could_never_fit_is_refused_and_leaves_nothing(use, tmp_path):
    with pytest.raises(UsageError, match=r"sandbox\.cache_gigabytes"):
        async with use("huge", 3_000_000):
            pass
    assert not [path for path in (tmp_path / "layers").iterdir() if path.is_dir()]
