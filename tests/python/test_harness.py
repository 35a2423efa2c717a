"""The tests' own machinery doesn't hide a failure."""

import shutil
import subprocess
from pathlib import Path

import pytest

import attnd
import support

NO_DRIVER = "echo 'no usable GPU: no NVIDIA driver is installed' >&2"
NO_CUDA = "echo 'no usable GPU: this attnd was built without CUDA' >&2"


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("server", "has_gpu", "required", "outcome"),
    [
        (f"{NO_DRIVER}; exit 1", False, "", pytest.skip.Exception),
        (f"{NO_CUDA}; exit 1", True, "", pytest.skip.Exception),
        (f"{NO_DRIVER}; exit 1", True, "", pytest.fail.Exception),
        (f"{NO_DRIVER}; exit 1", False, "1", pytest.fail.Exception),
        (f"{NO_DRIVER}; kill -KILL $$", False, "", attnd.Error),
        ("echo 'out of memory' >&2; exit 1", False, "", attnd.Error),
    ],
)
def test_a_gpu_test_is_skipped_only_for_want_of_a_gpu(
    monkeypatch, tmp_path, server, has_gpu, required, outcome
):
    write_script(tmp_path / "attnd", server)
    monkeypatch.setattr(support, "BIN_DIR", tmp_path)
    monkeypatch.setattr(support, "machine_has_gpu", lambda: has_gpu)
    monkeypatch.setenv("ATTND_TEST_REQUIRE_GPU", required)
    with pytest.raises(BaseException) as caught, support.run_server(device="cuda"):  # noqa: PT011
        pass
    assert caught.type is outcome


def test_the_slow_checks_go_on_after_a_failure_and_report_it(tmp_path):
    source = Path(__file__).parents[2] / "scripts"
    if not source.exists():
        pytest.skip("a bundle has no scripts")
    scripts = shutil.copytree(source, tmp_path / "scripts")
    write_script(scripts / "sanitize", 'test "$1" = tsan')
    command = [scripts / "test-slow", "asan", "tsan"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    results = [line.split()[:2] for line in done.stdout.splitlines()]
    assert (done.returncode, results) == (1, [["asan", "FAILED"], ["tsan", "passed"]])
    assert subprocess.run([scripts / "test-slow", "tsan"], check=False).returncode == 0
