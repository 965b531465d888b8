"""The rules of the source tree that no linter holds. CONTRIBUTING.md states them."""

import ast
import re
import tomllib
from collections import Counter

import pytest

from tests.support.paths import ROOT

WHEEL = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
SOURCE = {
    file: file.read_text()
    for package in WHEEL["packages"]
    for file in (ROOT / package).rglob("*.py")
    if file.parent.name not in ("v1", "template")
}


@pytest.mark.parametrize("package", WHEEL["packages"])
def test_a_packages_root_holds_at_most_eight_modules(package):
    assert len([file for file in (ROOT / package).glob("*.py") if file.name != "__init__.py"]) <= 8


def test_no_two_classes_that_can_be_imported_share_a_name():
    classes = [node.name for text in SOURCE.values() for node in ast.parse(text).body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(classes).items() if count > 1 and not name.startswith("_")] == []


def test_one_module_calls_torchs_private_operators():
    assert [file.name for file, text in SOURCE.items() if re.search(r"torch\.(ops\.|_[a-z])", text)] == [
        "private_ops.py"
    ]
