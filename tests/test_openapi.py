"""The OpenAPI document: its examples work, and nothing that it leads a fuzzer to gives a 5xx."""

import shutil
import subprocess
import sys

import pytest

from tests.servers import TOKEN, Server, free_port


@pytest.fixture(scope="module")
def own_server(base, adapter_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")
    shutil.copytree(adapter_dir / "dora", folder / "examples/adapters/pirate")
    # A fuzzed source that looks like a repository must not reach the real Hub.
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{(port := free_port())}"}
    flags = ["--adapter-dir", "examples/adapters", "--max-model-len", 96]
    with Server(base, folder, *flags, env=env, port=port) as server:
        yield server


def test_each_route_has_an_example_that_works(own_server, adapter_dir):
    document = own_server.client.get("/openapi.json").json()
    operations = [(m, path, op) for path, ops in document["paths"].items() for m, op in ops.items()]
    operations.sort(key=lambda each: each[:2] == ("delete", "/admin/adapters/{name}"))
    for method, path, operation in operations:
        for parameter in operation.get("parameters", []):
            if parameter["in"] == "path":
                path = path.replace("{name}", parameter["examples"]["example"]["value"])
        content, options = operation.get("requestBody", {}).get("content", {}), {}
        if "application/json" in content:
            name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
            schema = document["components"]["schemas"][name]
            fields = schema["properties"].items()
            by_field = {key: field["examples"][0] for key, field in fields if "examples" in field}
            options["json"] = schema.get("examples", [by_field])[0]
        elif content:
            files = (adapter_dir / "lora").iterdir()
            options["files"] = [("files", (file.name, file.read_bytes())) for file in files]
        response = own_server.admin.request(method, path, **options)
        assert response.is_success, (method, path, response.text)


def test_schemathesis_finds_no_5xx(own_server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{own_server.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--phases", "examples,fuzzing", "--seed", "0"]
    command += ["--max-examples", "30", "--header", f"Authorization: Bearer {TOKEN}"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (output.returncode, "passed" in output.stdout) == (0, True), (
        output.stdout + output.stderr
    )
    assert "Traceback" not in own_server.log.read_text()
