"""A pytest plugin for the release's own tests. It leaves out those that excluded.toml lists."""

import fnmatch
import importlib
import re
import tomllib
from pathlib import Path

import pytest

EXCLUDED = tomllib.loads(Path(__file__).with_name("excluded.toml").read_text())
PROJECT = (Path(__file__).parents[2] / "CMakeLists.txt").read_text()


def pytest_addoption(parser):
    parser.addoption("--public-names-only", action="store_true", help="for today's client")


def pytest_configure(config):
    # One test expects the server to have the client's version, and a later server has a later one.
    importlib.import_module("attnd").__version__ = re.search(
        r"project\(attnd VERSION (\S+)", PROJECT
    )[1]
    if config.option.public_names_only:
        set_attribute = pytest.MonkeyPatch.setattr

        def set_if_public(self, target, *args, **options):
            """Ignores a change to a private constant, so that the test runs on its real value."""
            if not (isinstance(target, str) and target.startswith("attnd._")):
                set_attribute(self, target, *args, **options)
            elif not re.search(r"\._[A-Z_]+$", target):
                pytest.fail(f"the test replaces {target}, which is private")

        pytest.MonkeyPatch.setattr = set_if_public


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    kinds = ["refusal_became_a_feature", "wrong_result_was_corrected"]
    if config.option.public_names_only:
        kinds += ["uses_a_private_name", "mocks_the_inside"]
    files = {item.path.name for item in items}
    excluded = set()
    for entry in (entry for kind in kinds for entry in EXCLUDED[kind]):
        name, _, cases = entry.partition(" ")
        named = {x for x in items if x.nodeid.partition("[")[0] == name}
        named = {x for x in named if fnmatch.fnmatch(x.nodeid.partition("[")[2], f"*{cases}*")}
        file = name.partition("::")[0]
        if not named and (file in files or not (config.rootpath / file).exists()):
            raise pytest.UsageError(f"excluded.toml lists {entry}, which names no released test")
        excluded |= named
    config.hook.pytest_deselected(items=list(excluded))
    items[:] = [item for item in items if item not in excluded]
