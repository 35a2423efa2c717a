"""The two versions of attnd that the guard compares: the release, and this checkout."""

import contextlib
import dataclasses
import os
import subprocess
from pathlib import Path

import attnd

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 900


class CommandError(Exception):
    pass


def environment(**variables):
    """Returns this process's environment, without the variables that stand for flags."""
    return {key: x for key, x in os.environ.items() if not key.startswith("ATTND_")} | variables


def run(*command, cwd=None, **variables):
    """Returns what the command printed. Raises CommandError, with that text, if it failed."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )
    if done.returncode != 0:
        raise CommandError(f"{command[0]} exited with {done.returncode}:\n{done.stdout}")
    return done.stdout


@dataclasses.dataclass(frozen=True)
class Version:
    """Where one version keeps each of the things that users depend on."""

    proto: Path
    python_client: Path
    chart: Path
    build: Path
    programs: Path

    @staticmethod
    def of(source, programs):
        parts = "proto", "client/python", "deploy/helm/attnd"
        return Version(*(source / part for part in parts), programs.parent, programs)

    @contextlib.contextmanager
    def serve(self):
        """Runs its server on loopback. Yields the gRPC address and the admin address."""
        program = self.programs / "attnd"
        with attnd.serve(program=program, env=environment(), device="cpu") as server:
            yield server.address, server.admin_address

    def install(self, prefix):
        """Installs its C++ libraries and headers."""
        run("cmake", "--install", self.build, "--prefix", prefix)
        return prefix


RELEASE_SOURCE = ROOT / "build-release"  # scripts/test-release makes it.
RELEASE = Version.of(RELEASE_SOURCE, RELEASE_SOURCE / "build" / "bin")
TODAY = Version.of(ROOT, Path(os.environ.get("ATTND_BIN_DIR") or ROOT / "build" / "bin").resolve())
