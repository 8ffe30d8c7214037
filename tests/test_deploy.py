"""The chart: what it renders, what it refuses, and what Kubernetes and the server make of it."""

import json
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deployment import (
    CHART,
    NAMESPACE,
    RELEASE,
    Pod,
    helm,
    image,
    image_environment,
    on_cpu,
    pod_spec,
    program,
    render,
)
from tests.servers import Process, free_port

CLAIM = {"persistentVolumeClaim": {"claimName": "files"}}
BUILT_IN = {
    "replicas": 2,
    "store": {"shared": True, "storageClass": "nfs"},
    "image": {"repository": "doraserve", "tag": "1", "pullSecrets": ["pull"]},
    "apiKey": {"secret": "api"},
    "hubToken": {"secret": "hub"},
    "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
    "adapterDir": CLAIM,
    "service": {"annotations": {"team": "a"}},
    "networkPolicy": {"enabled": True, "egress": [{"ports": [{"port": 443}]}]},
    "monitoring": {"dashboard": True},
    "extraEnv": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "extraEnvFrom": [{"secretRef": {"name": "s3"}}],
    "extraVolumes": [{"name": "more", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
    "podAnnotations": {"team": "a"},
    "podLabels": {"team": "a"},
    "pod": {"nodeSelector": {"pool": "gpu"}, "tolerations": [{"operator": "Exists"}]},
}
RELEASES = {"defaults": {}, "everything": BUILT_IN}
SCALING = {"enabled": True, "prometheusUrl": "http://prometheus:9090"}
GATEWAY = {"enabled": True, "parentRefs": [{"name": "edge"}], "endpointPicker": {"service": "epp"}}
CORE = f"/api/v1/namespaces/{NAMESPACE}"
DEPLOYMENT = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{RELEASE}"


class Cluster:
    """An API server with no nodes, and one namespace that enforces the `restricted` level."""

    def __init__(self, url, token, folder):
        headers = {"Authorization": f"Bearer {token}"}
        self.client = httpx.Client(base_url=url, headers=headers, verify=False, timeout=60)
        self._config = folder / "kubeconfig"
        cluster = {"server": url, "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.touch(0o600)
        self._config.write_text(yaml.safe_dump(config))

    def make_namespace(self):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": NAMESPACE, "labels": labels}}
        self.client.post("/api/v1/namespaces", json=namespace).raise_for_status()
        account = {"metadata": {"name": "default"}}
        self.client.post(f"{CORE}/serviceaccounts", json=account).raise_for_status()

    def helm(self, *words, values=None):
        result = helm(*words, "--kubeconfig", self._config, values=values)
        assert result.returncode == 0, result.stderr
        assert "warning" not in result.stderr.lower()

    def get(self, path):
        return self.client.get(path).raise_for_status().json()

    def admit(self, spec):
        pod = {"metadata": {"name": "pod"}, "spec": spec}
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        return self.client.post(f"{CORE}/pods", json=pod, params=query)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    etcd = [
        program("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
    ]
    api_server = [
        program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={folder / 'tokens'}",
        f"--cert-dir={folder}",
        # It makes this key for TLS before it reads these.
        f"--service-account-key-file={folder / 'apiserver.key'}",
        f"--service-account-signing-key-file={folder / 'apiserver.key'}",
        "--service-account-issuer=test",
    ]
    cluster = Cluster(f"https://127.0.0.1:{port}", "secret", folder)
    with Process(etcd, folder / "etcd.log"), Process(api_server, folder / "api.log") as server:
        server.wait_for(lambda: cluster.client.get("/readyz").is_success)
        cluster.make_namespace()
        yield cluster
        server.kill()


@pytest.mark.parametrize("name", RELEASES)
def test_the_api_server_takes_the_release_and_admits_its_pod_as_restricted(cluster, name):
    cluster.helm("install", name, CHART, values=RELEASES[name])
    spec = cluster.get(DEPLOYMENT.replace(RELEASE, f"{name}-doraserve"))["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert "--device=cuda" in container["args"]
    assert container["lifecycle"]["preStop"] == {"sleep": {"seconds": 15}}
    admitted = cluster.admit(spec)
    assert admitted.status_code == 201, admitted.text

    container["securityContext"]["allowPrivilegeEscalation"] = True
    assert "violates PodSecurity" in cluster.admit(spec).text


def test_an_upgrade_keeps_the_token_and_an_uninstall_keeps_the_store(cluster):
    secret, claim = f"{CORE}/secrets/{RELEASE}-admin", f"{CORE}/persistentvolumeclaims/{RELEASE}"
    cluster.helm("install", RELEASE, CHART, values={})
    token = cluster.get(secret)["data"]["token"]
    cluster.helm("upgrade", RELEASE, CHART, values={"startupSeconds": 60})
    assert cluster.get(DEPLOYMENT)["metadata"]["generation"] == 2
    assert cluster.get(secret)["data"]["token"] == token

    cluster.helm("uninstall", RELEASE)
    assert cluster.client.get(DEPLOYMENT).status_code == 404
    assert "deletionTimestamp" not in cluster.get(claim)["metadata"]
    cluster.helm("install", RELEASE, CHART, values={})
    assert cluster.get(secret)["data"]["token"] != token


def test_the_rendered_command_and_environment_start_the_server(base, adapter_dir, tmp_path):
    objects = on_cpu(
        adapterDir=CLAIM,
        adminToken={"secret": "mine", "key": "admin"},
        apiKey={"secret": "mine", "key": "api"},
        hubToken={"secret": "mine", "key": "hub"},
        settings={
            "merge": ["dora"],
            "max-queue": 1_000_000,
            "memory-fraction": 0.5,
            "kv-cache-memory": "8MiB",
            "accept-other-base": True,
        },
    )
    assert "Secret" not in objects
    secrets = {"mine": {"admin": "for-admins", "api": "for-clients", "hub": "for-the-hub"}}
    with Pod(objects, tmp_path, {"base": base, "adapters": adapter_dir}, secrets) as pod:
        pod.wait_started()
        assert pod.probe("readiness") and pod.probe("liveness")
        body = {"prompt": [3, 4], "adapter": "dora", "max_tokens": 2}
        assert pod.client.post("/generate", json=body).status_code == 401
        key = {"Authorization": "Bearer for-clients"}
        assert pod.client.post("/generate", json=body, headers=key).json()["mode"] == "merged"

        def load(source):
            body, token = {"source": str(source)}, {"Authorization": "Bearer for-admins"}
            return pod.client.put("/admin/adapters/copy", json=body, headers=token).status_code

        assert (load(base), load(adapter_dir / "lora")) == (403, 201)
        assert list((tmp_path / "store").rglob("copy.json"))
    assert pod.process.returncode == 0
    assert "for-" not in pod.log.read_text()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "set model"),
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"replicas": 2}, "need a shared store"),
        ({"replicas": 2, "store": {"existingClaim": "mine"}}, "need a shared store"),
        ({"autoscaling": SCALING}, "need a shared store"),
        ({"replicas": 2, "store": {"shared": True, "persistent": False}}, "need store.persistent"),
        ({"store": {"shared": True}, "autoscaling": {"enabled": True}}, "prometheusUrl"),
        ({"store": {"shared": True}, "autoscaling": SCALING | {"minReplicas": 9}}, "is above"),
        ({"gateway": {"enabled": True}}, "set gateway.parentRefs"),
        ({"settings": {"port": 9000}}, "use service.port"),
        ({"settings": {"drain-timeout": 600}}, "use drain.timeoutSeconds"),
        ({"settings": {"admin-token": "plain"}}, "use adminToken.secret"),
        ({"settings": {"max_queue": 1}}, "max_queue"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"drain": {"preStopSeconds": 0}}, "preStopSeconds"),
        ({"networkPolicy": {"enabled": True, "from": []}}, "from"),
    ],
)
def test_the_chart_refuses(values, message):
    result = helm("template", RELEASE, CHART, values=values)
    assert result.returncode != 0
    assert message in result.stderr


def test_the_grace_period_outlasts_the_hook_and_the_drain():
    spec = pod_spec(render(drain={"preStopSeconds": 40, "timeoutSeconds": 600}))
    assert "--drain-timeout=600" in spec["containers"][0]["args"]
    assert spec["terminationGracePeriodSeconds"] > 640


@pytest.mark.parametrize(
    ("shared", "strategy", "access"),
    [(False, "Recreate", "ReadWriteOnce"), (True, "RollingUpdate", "ReadWriteMany")],
)
def test_pods_overlap_only_on_a_shared_store(shared, strategy, access):
    objects = render(store={"shared": shared})
    assert objects["Deployment"]["spec"]["strategy"]["type"] == strategy
    assert objects["PersistentVolumeClaim"]["spec"]["accessModes"] == [access]


def test_all_that_the_image_writes_is_on_a_volume_of_the_pod():
    spec = pod_spec(render())
    (container,) = spec["containers"]
    mounts = sorted(mount["mountPath"] for mount in container["volumeMounts"])
    assert mounts == json.loads(image("VOLUME")[0])
    assert image("USER") == ["{runAsUser}:{runAsGroup}".format(**spec["securityContext"])]
    assert image("EXPOSE") == [str(container["ports"][0]["containerPort"])]
    environment = image_environment()
    written = [v for k, v in environment.items() if k.endswith(("HOME", "DIR"))]
    assert written and all(any(map(Path(path).is_relative_to, mounts)) for path in written)


def test_the_gateway_reaches_the_pods_and_no_admin_route():
    objects = render(gateway=GATEWAY, service={"port": 80})
    pool, pod = objects["InferencePool"]["spec"], objects["Deployment"]["spec"]["template"]
    assert pool["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (port,) = pod["spec"]["containers"][0]["ports"]
    assert pool["targetPorts"] == [{"number": port["containerPort"]}]
    routes = {
        match["path"]["value"]: backend.get("kind") or backend["port"]
        for rule in objects["HTTPRoute"]["spec"]["rules"]
        for match in rule["matches"]
        for backend in rule["backendRefs"]
    }
    assert routes == {
        "/v1/completions": "InferencePool",
        "/v1/chat/completions": "InferencePool",
        "/generate": 80,
        "/v1/models": 80,
    }


def test_an_upgrade_leaves_the_number_of_replicas_to_the_autoscaler():
    objects = render(store={"shared": True}, autoscaling=SCALING)
    target = objects["ScaledObject"]["spec"]["scaleTargetRef"]["name"]
    assert target == objects["Deployment"]["metadata"]["name"]
    assert "replicas" not in objects["Deployment"]["spec"]
