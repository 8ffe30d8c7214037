"""The chart, rendered by helm, and its pods, run as processes on loopback."""

import base64
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.servers import Process, free_port

ROOT = Path(__file__).parent.parent
CHART = ROOT / "deploy" / "chart"
RELEASE, NAMESPACE = "doraserve", "serving"
REQUIRED = {"model": "org/model", "image": {"repository": "doraserve"}}


def program(name):
    if path := shutil.which(name):
        return path
    reason = f"{name} is not on PATH; .ci/install-tools installs it"
    return pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)


def helm(*words, values=None):
    command = [program("helm"), *map(str, words), "--namespace", NAMESPACE]
    command += [] if values is None else ["--values", "-"]
    text = json.dumps(REQUIRED | (values or {}))
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)


def render(**values):
    """The release's objects, by kind."""
    result = helm("template", RELEASE, CHART, values=values)
    assert result.returncode == 0, result.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}


def pod_spec(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def image(instruction):
    """The operands of each such instruction in the Dockerfile's last stage."""
    stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2].replace("\\\n", " ")
    lines = (line.partition(" ") for line in stage.splitlines())
    return [operands for word, _, operands in lines if word == instruction]


def image_environment():
    return dict(pair.split("=", 1) for line in image("ENV") for pair in shlex.split(line))


class Pod(Process):
    """Runs the image's entry point with the rendered arguments and environment, as a kubelet would.

    `volumes` gives folders by volume name; the other volumes are new and empty.
    """

    def __init__(self, objects, folder, volumes=None, secrets=None):
        (self.container,) = pod_spec(objects)["containers"]
        self._mounts = {}
        for mount in self.container["volumeMounts"]:
            place = (volumes or {}).get(mount["name"], folder / mount["name"])
            place.mkdir(parents=True, exist_ok=True)
            self._mounts[mount["mountPath"]] = place

        secrets = dict(secrets or {})
        if made := objects.get("Secret"):
            data = {key: base64.b64decode(text).decode() for key, text in made["data"].items()}
            secrets[made["metadata"]["name"]] = data
        # The rest would hide the tests' Python, or make each pod compile the kernels again.
        kept = ("DORASERVE_", "HF_", "XDG_", "TMPDIR")
        env = {k: self._mounted(v) for k, v in image_environment().items() if k.startswith(kept)}
        for variable in self.container["env"]:
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            value = secrets[source["name"]][source["key"]] if source else variable["value"]
            env[variable["name"]] = value
        port = free_port()
        env |= {"DORASERVE_HOST": "127.0.0.1", "DORASERVE_PORT": str(port)}

        self.url = f"http://127.0.0.1:{port}"
        self.client = httpx.Client(base_url=self.url, timeout=120)
        self.bearer = {"Authorization": f"Bearer {env['DORASERVE_ADMIN_TOKEN']}"}
        entry_point = json.loads(image("ENTRYPOINT")[0])
        command = [sys.executable, "-m", *entry_point, *map(self._mounted, self.container["args"])]
        super().__init__(command, folder / "log", env, folder)

    def probe(self, kind):
        return self.client.get(self.container[f"{kind}Probe"]["httpGet"]["path"]).is_success

    def wait_started(self):
        self.wait_for(lambda: self.probe("startup"))

    def upload(self, name, adapter):
        files = [("files", (path.name, path.read_bytes())) for path in adapter.glob("adapter_*")]
        route = f"/admin/adapters/{name}/files"
        return self.client.put(route, files=files, headers=self.bearer).raise_for_status().json()

    def _mounted(self, word):
        flag, equals, path = word.rpartition("=")
        for mount, place in self._mounts.items():
            if Path(path).is_relative_to(mount):
                return f"{flag}{equals}{place / Path(path).relative_to(mount)}"
        return word


def on_cpu(**values):
    """A release that serves the model in its volume `base`."""
    settings = {"dtype": "float32", "served-model-name": "tiny"} | values.pop("settings", {})
    volumes = {
        "extraVolumes": [{"name": "base", "persistentVolumeClaim": {"claimName": "base"}}],
        "extraVolumeMounts": [{"name": "base", "mountPath": "/base"}],
    }
    return render(model="/base", gpu={"enabled": False}, settings=settings, **volumes, **values)
