"""Two replicas of the chart's pod behind nginx, replaced one by one as a Deployment does it."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from string import Template

import httpx

from tests.deployment import Pod, on_cpu, program
from tests.servers import Process, free_port, wait_until

CLIENTS = 4
BODY = {"prompt": [3, 4], "adapter": "kept", "max_tokens": 32, "temperature": 0, "ignore_eos": True}
# It neither retries nor marks a replica as down, so that it hides no call that one refuses.
# A reload closes idle connections to clients, which is a race of nginx's own: it keeps none.
NGINX = Template("""
daemon off;
user root;  # Ignored unless it starts as root, whose folders `nobody` could not enter.
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
    keepalive_timeout 0;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_buffering off;
    proxy_request_buffering off;
    proxy_next_upstream off;
    upstream pods { $servers keepalive 8; }
    server {
        listen 127.0.0.1:$port;
        location / { proxy_pass http://pods; }
        location /first/ { proxy_pass $first/; }
    }
}
""")


class Proxy(Process):
    """Spreads calls over the pods. Those under /first/ all go to the first."""

    def __init__(self, folder, pods):
        self._config, self._port = folder / "nginx.conf", free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._write(pods)
        command = [program("nginx"), "-p", folder, "-c", self._config, "-e", "stderr"]
        super().__init__(command, folder / "proxy.log")

    def route_to(self, pods):
        """Takes effect a little later, as a change of endpoints does."""
        self._write(pods)
        self.process.send_signal(signal.SIGHUP)

    def _write(self, pods):
        servers = "".join(f"server {pod.url.removeprefix('http://')} max_fails=0;" for pod in pods)
        text = NGINX.substitute(port=self._port, servers=servers, first=pods[0].url)
        self._config.write_text(text)


def keep_calling(url, stream, stop):
    """The tokens of every reply. Raises at the first call that fails."""
    replies = []
    with httpx.Client(base_url=url, timeout=120) as client:
        while not stop.wait(0.05):
            text = client.post("/generate", json=BODY | {"stream": stream}).raise_for_status().text
            pieces = text.replace("data: ", "").split("\n\n")[:-1] if stream else [text]
            replies.append([token for piece in pieces for token in json.loads(piece)["token_ids"]])
    return replies


def call_across_the_drain(proxy, pod, sent):
    """A call that reaches `pod`, the proxy's first, and is still open when it drains."""

    def body():
        yield b" "
        sent.set()
        wait_until(lambda: not pod.probe("readiness"))
        assert pod.probe("liveness")
        yield json.dumps(BODY).encode()

    headers = {"Content-Type": "application/json"}
    reply = httpx.post(f"{proxy.url}/first/generate", content=body(), headers=headers, timeout=120)
    return reply.raise_for_status().json()["token_ids"]


def wait_in_use(pod):
    pod.wait_for(lambda: 'requests_total{adapter="kept"' in pod.client.get("/metrics").text)


def test_a_rolling_restart_under_load_loses_no_request(base, adapter_dir, tmp_path):
    program("nginx")
    objects = on_cpu(replicas=2, store={"shared": True}, drain={"preStopSeconds": 2})
    volumes, stop = {"base": base, "store": tmp_path / "store"}, threading.Event()
    with ExitStack() as stack:
        # The third starts on an empty store, and the fourth on one that holds the adapter.
        pods = [stack.enter_context(Pod(objects, tmp_path / str(i), volumes)) for i in range(3)]
        for pod in pods:
            pod.wait_started()
        first, second, third = pods
        first.upload("kept", adapter_dir / "dora")
        expected = first.client.post("/generate", json=BODY).json()["token_ids"]
        proxy = stack.enter_context(Proxy(tmp_path, [first, second]))
        proxy.wait_for(lambda: httpx.get(f"{proxy.url}/ready").is_success)

        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS + 1))
        stack.callback(stop.set)
        load = [threads.submit(keep_calling, proxy.url, i % 2 == 0, stop) for i in range(CLIENTS)]
        wait_in_use(second)

        def replace(old, new, other):
            new.wait_started()
            proxy.route_to([old, other, new])
            wait_in_use(new)
            sent = threading.Event()
            held = threads.submit(call_across_the_drain, proxy, old, sent)
            assert sent.wait(30)
            # A call that set out later has come back, so the proxy has routed the held one.
            httpx.post(f"{proxy.url}/generate", json=BODY, timeout=120).raise_for_status()
            proxy.route_to([other, new])
            time.sleep(old.container["lifecycle"]["preStop"]["sleep"]["seconds"])
            old.process.terminate()
            assert held.result() == expected
            assert old.process.wait(60) == 0

        fourth = stack.enter_context(Pod(objects, tmp_path / "3", volumes))
        replace(first, third, second)
        replace(second, fourth, third)
        stop.set()
        for client in load:
            replies = client.result()
            assert replies and all(tokens == expected for tokens in replies)
