"""The Hub and S3, as servers on loopback."""

import hashlib
import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import httpx

from tests.servers import Process, free_port


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub's API as one repository needs."""

    def do_GET(self):
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        commits, headers = self.server.commits, {}
        match parts:
            case ["api", "models", "org", "repo", "tree", commit, *folder]:
                body = [
                    {
                        "type": "file",
                        "path": path,
                        "size": self.server.size or len(data),
                        "oid": "0",
                    }
                    for path, data in commits[commit].items()
                    if path.rpartition("/")[0] == "/".join(folder)
                ]
            case ["api", "models", "org", "repo"]:
                body = {"id": "org/repo", "sha": "a" * 40}
            case ["api", "models", "org", "repo", "revision", "v2"]:
                body = {"id": "org/repo", "sha": "b" * 40}
            case ["org", "repo", "resolve", commit, *path]:
                body = commits[commit]["/".join(path)]
                headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
                self.server.fetched.add(path[-1])
            case _:
                return self.send_error(404)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(200)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(commits):
    """`commits` has the files of org/repo: "a" * 40 is its main branch, and "b" * 40 its v2."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits, hub.fetched, hub.size = commits, set(), None
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def serving_s3(log):
    """With an empty `bucket`. Yields the environment variables that lead to it."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    settings = {"ENDPOINT_URL": url, "ALLOW_HTTP": "true", "REGION": "us-east-1"}
    settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    with Process([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], log) as s3:
        s3.wait_for(lambda: httpx.put(f"{url}/bucket", timeout=60).is_success)
        yield {f"AWS_{name}": value for name, value in settings.items()}
