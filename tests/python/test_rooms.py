"""The package's folders depend on each other in one direction, as the C++ client's targets do."""

import ast
from pathlib import Path

import pytest

import attnd

BASICS = ["v1", "_deadline", "_errors", "_result"]
ROOMS = ["wire", "transport", "regions", "split", "cache", "local"]


def imported_parts(path):
    """The modules and folders of attnd that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "attnd")


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_those_before_it(room):
    allowed = {*BASICS, *ROOMS[: ROOMS.index(room) + 1]}
    paths = list((Path(attnd.__file__).parent / room).glob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_parts(path)) <= allowed, path
