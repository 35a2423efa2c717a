"""The tutorial and the guides do what they say. tests/models runs the guide that needs a model."""

import subprocess
import sys

import pytest

import pages
import support


@pytest.mark.parametrize("page", ["tutorial.md", "guides/keep-a-context.md", "guides/load-test.md"])
def test_a_reader_can_follow_the_page(page, tmp_path):
    pages.follow(pages.ROOT / "docs" / page, tmp_path)


def test_the_readmes_python_runs(monkeypatch):
    monkeypatch.setenv("PATH", str(support.BIN_DIR.resolve()))
    (code,) = (text for kind, text in pages.blocks(pages.ROOT / "README.md") if kind == "python")
    printed = pages.run_python(code, {})
    assert printed.startswith("(1, 512, 8, 64)")


def test_the_c_interfaces_example_compiles_as_c_and_runs(tmp_path):
    page = dict(pages.blocks(pages.ROOT / "docs/reference/c-interface.md"))
    (tmp_path / "example.c").write_text(page["c"])
    (tmp_path / "include").symlink_to(pages.ROOT / "kernels/c/include")
    (tmp_path / "lib").symlink_to(support.LIBRARY.parent.resolve())
    script = f'PREFIX="$PWD"\n{page["sh"]}'
    pages.assert_shows(pages.run_shell(script, "", tmp_path), page["text"])


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ("```sh\nbuild/bin/attnctl --no-such-flag\n```", "see --help"),
        ("```python\nprint(12)\n```\n```text\n1\n```", "but this was printed"),
    ],
)
def test_a_page_that_is_wrong_is_noticed(blocks, message, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```sh\nbuild/bin/attnd\n```\n{blocks}\n")
    with pytest.raises(AssertionError, match=message):
        pages.follow(page, tmp_path)


@pytest.mark.parametrize("name", ["causal.py", "decode.py"])
def test_a_python_example_starts_its_own_server(name):
    environment = support.clean_environment() | {"PATH": str(support.BIN_DIR.resolve())}
    example = pages.ROOT / "client/python/examples" / name
    subprocess.run([sys.executable, example], env=environment, check=True)
