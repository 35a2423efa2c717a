"""Runs a pod's container as a process. Only its addresses and its mount paths are rewritten."""

import contextlib
import dataclasses
import os
import re
import subprocess
import tempfile
from pathlib import Path

from chart import container

from processes import CommandError, daemon, free_addresses, http_get, run, wait_for

POD_FIELDS = {"status.podIP": "127.0.0.1", "metadata.name": "attnd-0"}


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    log: Path
    container: dict
    addresses: dict  # Where each of the container's ports really is.

    def address(self, port_name):
        (port,) = (each for each in self.container["ports"] if each["name"] == port_name)
        return self.addresses[port["containerPort"]]

    def probe(self, name):
        request = self.container[name]["httpGet"]
        return http_get(self.address(request["port"]), request["path"])


def write_volumes(pod, secrets, root):
    """Writes or replaces the volumes as the kubelet does, by switching the link `..data`."""
    volumes = {each["name"]: each.get("secret") for each in pod["spec"].get("volumes", [])}
    for mount in container(pod).get("volumeMounts", []):
        assert "subPath" not in mount, "the kubelet would never update it"
        folder = root / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        if (volume := volumes[mount["name"]]) is None:  # An emptyDir, or a claim.
            group = pod["spec"]["securityContext"].get("fsGroup")
            if group and os.geteuid() == 0:
                os.chown(folder, -1, group)
                folder.chmod(0o2777)
            continue
        assert volume["defaultMode"] & 0o004, "root owns the files, and a pod may have no fsGroup"
        version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
        for item in volume["items"]:
            (version / item["path"]).write_text(secrets[volume["secretName"]][item["key"]])
            if not (folder / item["path"]).is_symlink():
                (folder / item["path"]).symlink_to(f"..data/{item['path']}")
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")


def arguments(pod, secrets, root):
    variables = environment(pod, secrets)
    result = [expanded(each, variables) for each in container(pod)["args"]]
    for mount in container(pod).get("volumeMounts", []):
        path = mount["mountPath"]
        result = [re.sub(f"(=|=file:){path}/", rf"\1{root}{path}/", each) for each in result]
    return result


def environment(pod, secrets):
    variables = {}
    for each in container(pod).get("env", []):
        if "value" in each:
            value = expanded(each["value"], variables)
        elif secret := each["valueFrom"].get("secretKeyRef"):
            value = secrets[secret["name"]][secret["key"]]
        else:
            value = POD_FIELDS[each["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[each["name"]] = value
    return variables


def expanded(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


@contextlib.contextmanager
def start_server(pod, secrets, root):
    """Yields a Server, or raises CommandError if it exits instead."""
    write_volumes(pod, secrets, root)
    ports = [each["containerPort"] for each in container(pod)["ports"]]
    addresses = dict(zip(ports, free_addresses(len(ports)), strict=True))
    command = ["attnd"]
    for argument in arguments(pod, secrets, root):
        if listen := re.fullmatch(r"(--(?:admin-)?listen)=0\.0\.0\.0:(\d+)", argument):
            command.append(f"{listen[1]}={addresses[int(listen[2])]}")
        elif owner := re.fullmatch(r"(--advertise-address)=127\.0\.0\.1:(\d+)", argument):
            command.append(f"{owner[1]}={addresses[int(owner[2])]}")
        else:
            assert "listen" not in argument
            command.append(argument)

    log = root / "attnd.log"
    with daemon(*command, log=log, env=environment(pod, secrets)) as process:
        wait_for("attnd", lambda: process.poll() is not None or "attnd ready " in log.read_text())
        if process.poll() is not None:
            raise CommandError(f"exit code {process.returncode}: {log.read_text()}")
        yield Server(process, log, container(pod), addresses)


def run_client(pod, secrets, root, server):
    """Runs the pod to its end, with `server` in the place of the Service."""
    write_volumes(pod, secrets, root)
    command = container(pod)["command"] + [
        re.sub(r"^--server=.*:(\d+)$", lambda m: f"--server={server.addresses[int(m[1])]}", each)
        for each in arguments(pod, secrets, root)
    ]
    return run(*command, env=environment(pod, secrets))
