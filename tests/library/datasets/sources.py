from rollmesh.config import Config
from rollmesh.datasets import open_splits


def config_of(folder, **data):
    settings = {"model": {"name": "any"}, "agent": {"entry": "agent:run"}, "data": data}
    return Config.model_validate(settings, context={"folder": folder})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(folder, source, **options):
    tasks = open_splits(config_of(folder, train={"path": source, **options}))["train"]
    by_index = [tasks[index] for index in range(len(tasks))]
    assert repr(by_index) == repr(list(tasks))
    return by_index


def read_saved(folder, name, content, **options):
    write(folder, {name: content})
    return read(folder, name, **options)
