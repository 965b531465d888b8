import pytest

from rollmesh.config import dump_config, load_config
from rollmesh.errors import UsageError

MINIMAL = "model: {name: some/model}\nagent: {entry: agent:run}\ndata: {train: train.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(more="", *overrides):
        (tmp_path / "rollmesh.yaml").write_text(MINIMAL + more)
        return load_config(tmp_path, overrides)

    return load


def test_paths_are_relative_to_the_file_and_survive_being_saved_elsewhere(load, tmp_path):
    config = load("grader: {entry: grader:score}", "agent.env={A: '1e-3', B: 2024-13-45}")
    assert config.agent.env == {"A": "1e-3", "B": "2024-13-45"}
    assert (config.project, config.run.dir) == (tmp_path, tmp_path / "runs/default")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "elsewhere/config.yaml") == config


def test_overrides_are_typed_and_replace_their_alternatives(load):
    config = load(
        "train: {epochs: 2}\ngrader: [{entry: g:a}]",
        "train.steps=5",
        "train.learning_rate=3e-5",
        "agent.command=[node, agent.js, 1]",
        "agent.env.QUESTION={{ task.question }}",
        "agent.env.URL=a=b",
        "grader.0.entry=g:b",
    )
    assert (config.train.steps, config.train.epochs, config.train.learning_rate) == (5, None, 3e-5)
    assert (config.agent.entry, config.agent.command) == (None, ["node", "agent.js", "1"])
    assert config.agent.env == {"QUESTION": "{{ task.question }}", "URL": "a=b"}
    assert config.grader[0].entry == "g:b"


@pytest.mark.parametrize(
    ("more", "overrides", "message"),
    [
        ("train: {step: 3}", [], "train.step: unknown key. Did you mean train.steps?"),
        ("trian: {}", [], "trian: unknown key. Did you mean train?"),
        ("learning_rate: 1", [], "Did you mean train.learning_rate?"),
        ("grader: {entri: a:b}", [], "Did you mean grader.entry?"),
        ("", ["model.others.critic.train=false"], "critic.train: unknown key. The keys here are: "),
        ("", ["model.others.critic.nmae=a"], "Did you mean model.others.critic.name?"),
        ("grader: [exact, {name: exact, wieght: 2}]", [], "Did you mean grader.weight?"),
        ("", ["agent.data=a"], "The section `data` belongs at the top level"),
        ("", ["data.train=[a.jsonl, {hub: openai/gsm8k}]"], "A `hub` dataset stands alone"),
        ("", ["data.train=[a.jsonl, [b.jsonl]]"], "A list holds only paths"),
        ("", ["run.zzz=1"], "run.zzz: unknown key. The keys here are: dir, "),
        ("", ["train.steps=many"], "train.steps: should be a valid integer"),
        ("", ["train.steps=0"], "train.steps: should be greater than 0, not 0"),
        ("", ["train.learning_rate=.nan"], "train.learning_rate: should be a finite number"),
        ("", ["train.steps=1", "train.epochs=1"], "train: give `steps` or `epochs`, not both"),
        ("", ["agent.entry=agent"], "agent.entry: 'agent' is not of the form module:name"),
        ("", ["steps"], "'steps' is not of the form KEY=VALUE"),
        ("", ["mesh.database=postgresql://me:hunter2@host/db"], "give the password in PGPASSWORD"),
        ("algorithm: {clip_high: 0.28}", [], "algorithm: `clip_high` needs `loss: clip`"),
        ("algorithm: {loss: clip, ratio_max: 2}", [], "algorithm: `ratio_max` needs `loss: importance`"),
        ("train: 5", [], "train: should be a mapping"),
        ("train: {}\ntrain: {}", [], "line 5: not valid YAML ('train' is given twice)"),
        ("train: [", [], "line 4: not valid YAML"),
    ],
)
def test_mistake_is_named_with_its_place(load, more, overrides, message):
    with pytest.raises(UsageError) as caught:
        load(more, *overrides)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_loads(tmp_path, encoding):
    (tmp_path / "rollmesh.yaml").write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path).model.name == "some/model"


def test_data_given_on_the_command_line_may_be_in_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for file in ("here/mine.jsonl", "here/both.jsonl", "both.jsonl"):
        (tmp_path / file).touch()
    data = load("", "data.train=mine.jsonl", "data.val=both.jsonl").data
    assert (data.train.path, data.val["val"].path) == ([tmp_path / "here/mine.jsonl"], [tmp_path / "both.jsonl"])


def test_option_on_the_command_line_keeps_the_sources_path_and_is_no_path_itself(load, tmp_path, monkeypatch):
    (tmp_path / "here/test").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    data = load("", "data.train.encoding=cp1252", "data.val=folder", "data.val.split=test").data
    assert (data.train.path, data.train.encoding) == ([tmp_path / "train.jsonl"], "cp1252")
    assert (data.val["val"].path, data.val["val"].split) == ([tmp_path / "folder"], "test")


def test_validation_set_on_the_command_line_joins_one_that_has_no_name(load, tmp_path):
    val = load("", "data.val=a.csv", "data.val.hard=b.csv", "data.val.hard.delimiter=;").data.val
    assert {name: (source.path, source.delimiter) for name, source in val.items()} == {
        "val": ([tmp_path / "a.csv"], None),
        "hard": ([tmp_path / "b.csv"], ";"),
    }


def test_grader_may_be_one_word(load):
    assert load("grader: numeric").grader[0].name == "numeric"
    assert load("", "grader=grader:score").grader[0].entry == "grader:score"
