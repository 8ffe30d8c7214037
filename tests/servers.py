"""Real servers on loopback, for tests and benchmarks."""

import json
import os
import socket
import subprocess
import sys
import time

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

TOKEN = "test-admin-token"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=30.0):
    """What `condition` returns once it is true. A refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except httpx.TransportError:
            pass
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        time.sleep(0.02)


def raw_post(path, body):
    """The bytes of a call, for tests that treat the connection as no HTTP client would."""
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


class Process:
    """A child process with its output in a file. It ends with the `with` block."""

    def __init__(self, command, log, env=None, cwd=None):
        self.log = log
        environment = {k: v for k, v in (os.environ | (env or {})).items() if v is not None}
        with log.open("ab") as file:
            self.process = subprocess.Popen(
                [str(word) for word in command], env=environment, cwd=cwd, stdout=file, stderr=file
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait_for(self, condition, seconds=180):
        def holds():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        try:
            return wait_until(holds, seconds)
        except BaseException:
            self.kill()
            raise

    @property
    def memory(self):
        return psutil.Process(self.process.pid).memory_info().rss


class Server(Process):
    def __init__(self, model, folder, *flags, env=None, port=None, program=None, wait=True):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=300)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.admin = httpx.Client(base_url=self.url, timeout=300, headers=headers)
        defaults = ["--port", self.port, "--store-dir", folder / "store", "--dtype", "float32"]
        program = program or [sys.executable, "-m", "doraserve"]
        command = [*program, "serve", model, *defaults, "--device", "cpu", *flags]
        env = {"DORASERVE_ADMIN_TOKEN": TOKEN} | (env or {})
        super().__init__(command, folder / f"server-{self.port}.log", env, folder)
        if wait:
            self.wait_ready()

    def wait_ready(self):
        self.wait_for(lambda: self.client.get("/ready").is_success)

    def generate(self, **body):
        response = self.client.post("/generate", json=body)
        assert response.is_success, response.text
        return response.json()

    def stream(self, **body):
        text = self.client.post("/generate", json=body | {"stream": True}).raise_for_status().text
        return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]

    def load(self, name, source, **body):
        return self.admin.put(f"/admin/adapters/{name}", json={"source": str(source), **body})

    def samples(self):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = (s for s in self.samples() if s.name == name and labels.items() <= s.labels.items())
        return sum(sample.value for sample in found)
