"""The packages in dist/, installed outside the checkout. It needs a package index.

Every command runs with no compiler on the PATH. Of this process's variables, it gets only pip's and
the GPU's.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = sorted(ROOT.glob("client/python/examples/*.py"))
KEPT_VARIABLES = r"(?i)PIP_.*|.*_PROXY|SSL_CERT_.*|.*_CA_BUNDLE|HOME|CUDA_.*|LD_LIBRARY_PATH"
# What every Linux has, by manylinux's policy, and the NVIDIA driver.
SYSTEM_LIBRARY = r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+|cuda|nvidia.*))\.so.*"
CLIENT = """if True:
    import asyncio, importlib.util, pathlib, sys, attnd, numpy
    assert importlib.util.find_spec("torch") is None
    assert pathlib.Path(attnd.__file__).is_relative_to(sys.prefix)
    x = numpy.ones((1, 2, 1, 8), "float32")
    spec = dict(layers=1, kv_heads=1, head_dim=8, dtype="float32")
    address = attnd.serve().address

    async def main():
        async with attnd.AsyncClient(address) as client:
            return await (await client.create_cache(**spec)).attend(0, x, x, x)

    assert numpy.allclose(attnd.Local().attention(x, x, x).out, 1)
    with attnd.Client(address) as client:
        sharded = attnd.ShardedCache([client] * 2, shard_tokens=1, **spec).attend(0, x, x, x)
    assert numpy.allclose(attnd.merge([sharded, asyncio.run(main())]).out, 1)
"""
# Has attnctl verify a request, and prints what that shows and which files the server has loaded.
PROBE = """if True:
    import json, pathlib, subprocess, attnd
    with attnd.serve() as server, attnd.Client(server.address) as client:
        request = "run --random --q-len 512 --causal --verify --server".split()
        subprocess.run(["attnctl", *request, server.address], stdout=subprocess.DEVNULL, check=True)
        maps = pathlib.Path(f"/proc/{server.process.pid}/maps").read_text()
        print(json.dumps(dict(device=client.info().devices[0].name, maps=maps)))
"""


def package(pattern):
    found = list(ROOT.glob(f"dist/{pattern}"))
    assert len(found) == 1, f"expected one dist/{pattern}, got {found}: run scripts/package"
    return found[0]


class Environment:
    """A new virtual environment, whose bin/ is the whole PATH at first."""

    def __init__(self, folder):
        self.folder = folder
        self.path = [folder / "venv/bin"]
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, *command):
        variables = {key: x for key, x in os.environ.items() if re.fullmatch(KEPT_VARIABLES, key)}
        variables["PATH"] = os.pathsep.join(map(str, self.path))
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def install(self, *requirements):
        self.run(
            "pip", "install", "-q", "--disable-pip-version-check", "--no-compile", *requirements
        )

    def assert_serves_alone(self, home):
        """The server gives right answers, with libraries from `home` and not from this system."""
        probe = json.loads(self.run("python", "-c", PROBE))
        if os.environ.get("ATTND_TEST_REQUIRE_GPU") == "1":
            assert probe["device"].startswith("cuda")
        loaded = {Path(path) for path in re.findall(r"(?m) (/\S+\.so[.\d]*)$", probe["maps"])}
        ours = {path for path in loaded if path.is_relative_to(home.resolve())}
        assert any(path.name.startswith("libgrpc") for path in ours)
        assert not [path for path in loaded - ours if not re.fullmatch(SYSTEM_LIBRARY, path.name)]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheels"))
    environment.install(package("attnd-*.whl"), package("attnd_server-*.whl"))
    return environment


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    subprocess.run(["tar", "-xf", package("attnd-*.tar.gz"), "-C", folder], check=True)
    (top,) = folder.iterdir()
    return top


def test_the_guides_five_lines_get_a_verified_answer(wheels):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/guides/install.md").read_text())
    assert len([line for line in code.splitlines() if line]) == 5
    wheels.run("python", "-c", code)


def test_the_wheel_needs_no_library_that_a_system_may_lack(wheels):
    wheels.assert_serves_alone(wheels.folder / "venv")


def test_the_client_works_without_pytorch(wheels):
    wheels.run("python", "-c", CLIENT)
    for example in EXAMPLES:
        wheels.run("python", example)


def test_the_client_from_git_starts_the_tarballs_server(tmp_path, unpacked):
    environment = Environment(tmp_path)
    (tmp_path / "venv/bin/git").symlink_to(shutil.which("git"))
    environment.install(f"git+{ROOT.as_uri()}#subdirectory=client/python")  # What is committed.
    environment.path.append(unpacked / "bin")
    environment.assert_serves_alone(unpacked)
    environment.run("python", "-c", CLIENT)


def test_all_packages_have_one_version(wheels, unpacked):
    version = wheels.run("python", "-c", "import attnd; print(attnd.__version__)").strip()
    for program in ["attnd", "attnctl", unpacked / "bin/attnd", unpacked / "bin/attnctl"]:
        assert wheels.run(program, "--version").split()[-1] == version
    package(f"attnd_server-{version}-py3-none-manylinux_*.whl")
    package(f"attnd-{version}-linux-*.tar.gz")
    with tarfile.open(package(f"attnd-{version}.tgz")) as chart:
        assert f"appVersion: {version}\n" in chart.extractfile("attnd/Chart.yaml").read().decode()


def test_the_packages_have_their_types_and_licenses(unpacked):
    with zipfile.ZipFile(package("attnd-*.whl")) as wheel:
        assert {"attnd/py.typed", "attnd/v1/cache_pb2.pyi"} <= set(wheel.namelist())
    assert (unpacked / "licenses/attnd").read_text() == (ROOT / "LICENSE").read_text()
    assert list(unpacked.glob("licenses/libgrpc*"))
    assert "NVIDIA" in (unpacked / "licenses/cuda-runtime").read_text()
    assert (unpacked / "include/attnd/kernels.h").exists()


def test_the_kernels_have_machine_code_for_every_architecture(unpacked):
    server = unpacked / "bin/attnd"
    if b"built without CUDA" in server.read_bytes():
        pytest.skip("the packages were built without CUDA")
    listing = subprocess.check_output(["cuobjdump", "--list-elf", server], text=True)
    files = [listing.count(f".sm_{number}.") for number in (80, 90, 100, 120)]
    assert files[0] > 0
    assert files == [files[0]] * 4  # No portable source file lacks one of them.
    assert ".sm_90a." in listing
