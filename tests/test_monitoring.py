"""A real Prometheus scrapes the chart's pod, and runs every query that the chart ships."""

import json
import math
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests import oracle
from tests.deployment import CHART, NAMESPACE, RELEASE, ROOT, Pod, on_cpu, program
from tests.servers import Process, free_port, wait_until

DASHBOARD = json.loads((CHART / "monitoring" / "dashboard.json").read_text())
(RULES,) = yaml.safe_load((CHART / "monitoring" / "alerts.yaml").read_text())["groups"]
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}
VARIABLES = {"$namespace": NAMESPACE, "$job": RELEASE, "$adapter": ".*", "$__rate_interval": "5m"}
PROVOKED = {"DoraserveServerErrors", "DoraserveAdapterFailing", "DoraserveOverloaded"}


class Prometheus(Process):
    """Configured as the operator would from the release's ServiceMonitor and PrometheusRule."""

    def __init__(self, objects, pod, folder):
        (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
        target = {"targets": [pod.url.removeprefix("http://")], "labels": {"namespace": NAMESPACE}}
        job = {
            "job_name": objects["Service"]["metadata"]["name"],
            "metrics_path": endpoint["path"],
            "static_configs": [target],
            "metric_relabel_configs": [
                {key.replace("sourceLabels", "source_labels"): value for key, value in rule.items()}
                for rule in endpoint["metricRelabelings"]
            ],
        }
        config = {
            "global": {"scrape_interval": endpoint["interval"], "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [job],
        }
        (folder / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule"]["spec"]))
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        self._client = httpx.Client(base_url=f"http://{address}/api/v1", timeout=60)
        command = [program("prometheus"), f"--web.listen-address={address}"]
        super().__init__(command, folder / "prometheus.log", cwd=folder)

    def query(self, expression, at=None):
        """The series that hold a number."""
        for variable, value in VARIABLES.items():
            expression = expression.replace(variable, value)
        reply = self._client.get("/query", params={"query": expression, "time": at or time.time()})
        if reply.status_code == 503:  # It is starting.
            return []
        assert reply.is_success, reply.text
        return [s for s in reply.json()["data"]["result"] if math.isfinite(float(s["value"][1]))]

    def wait_for_scrape(self):
        now = time.time()
        self.wait_for(lambda: self.query(f"timestamp(up) > {now} and up == 1"))

    def active_alerts(self, at=None):
        return {series["metric"]["alertname"] for series in self.query("ALERTS", at)}


@pytest.fixture(scope="module")
def objects():
    return on_cpu(
        adapterDir={"persistentVolumeClaim": {"claimName": "adapters"}},
        store={"shared": True},
        settings={"max-running": 1, "max-queue": 0},
        monitoring={"serviceMonitor": True, "alerts": True, "dashboard": True, "interval": "500ms"},
        autoscaling={"enabled": True, "prometheusUrl": "http://prometheus:9090"},
    )


def send_traffic(pod):
    """Calls that succeed, that fail once accepted, that find no room, and that find no queue."""

    def call(adapter, tokens=4):
        body = {"prompt": [5] * 70, "adapter": adapter, "max_tokens": tokens, "ignore_eos": True}
        return pod.client.post("/generate", json=body).status_code

    assert [call(name) for name in (None, "dora", "lora", "overflows")] == [200, 200, 200, 422]
    assert pod.client.post("/admin/adapters/dora/merge", headers=pod.bearer).status_code == 200
    assert pod.client.post("/admin/adapters/lora/merge", headers=pod.bearer).status_code == 507
    with ThreadPoolExecutor(4) as threads:
        wait_until(lambda: 429 in list(threads.map(call, [None] * 4, [100] * 4)))


@pytest.fixture(scope="module")
def scraped(objects, base, adapter_dir, tmp_path_factory):
    """Prometheus once the pod has served and gone, the last moment of serving, and its metrics."""
    program("prometheus")
    folder = tmp_path_factory.mktemp("monitoring")
    adapters = shutil.copytree(adapter_dir, folder / "adapters")
    overflows = shutil.copytree(adapters / "lora", adapters / "overflows")
    oracle.edit_tensors(overflows, lambda tensors: {k: t * 1e25 for k, t in tensors.items()})
    with Pod(objects, folder, {"base": base}) as pod, Prometheus(objects, pod, folder) as server:
        pod.wait_started()
        for _ in range(2):  # A rate needs two samples of each series.
            send_traffic(pod)
            server.wait_for_scrape()
        server.wait_for(lambda: server.active_alerts() == PROVOKED, 30)
        moment, text = time.time(), pod.client.get("/metrics").text
        pod.kill()
        yield server, moment, list(text_string_to_metric_families(text))


@pytest.mark.parametrize("title", PANELS)
def test_each_dashboard_query_returns_data(scraped, title):
    prometheus, moment, _ = scraped
    assert PANELS[title]
    for target in PANELS[title]:
        series = prometheus.query(target["expr"], moment)
        assert series, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()


def test_each_dashboard_variable_has_values(scraped, objects):
    prometheus, moment, _ = scraped
    found = {}
    for variable in json.loads(objects["ConfigMap"]["data"]["doraserve.json"])["templating"][
        "list"
    ]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            series = prometheus.query(match[1], moment)
            found[variable["name"]] = {each["metric"][match[2]] for each in series}
    adapters = {"(base)", "dora", "lora", "overflows"}
    assert found == {"namespace": {NAMESPACE}, "job": {RELEASE}, "adapter": adapters}


@pytest.mark.parametrize("name", [rule["alert"] for rule in RULES["rules"]])
def test_what_each_alert_watches_returns_data(scraped, objects, name):
    prometheus, moment, _ = scraped
    (released,) = objects["PrometheusRule"]["spec"]["groups"]
    for group in (RULES, released):
        (expression,) = (rule["expr"] for rule in group["rules"] if rule["alert"] == name)
        watched = re.sub(r"^absent| (>|==) [\d.]+$", "", expression)
        assert prometheus.query(watched, moment), watched
    assert f'namespace="{NAMESPACE}",job="{RELEASE}"' in expression


def test_the_alerts_for_what_went_wrong_are_raised_and_no_others(scraped):
    prometheus, moment, _ = scraped
    assert prometheus.active_alerts(moment) == PROVOKED
    gone = {"DoraserveNotServing", "DoraserveReplicaDown"}
    assert wait_until(lambda: prometheus.active_alerts() == PROVOKED | gone)


def test_each_autoscaling_query_returns_one_number(scraped, objects):
    prometheus, moment, _ = scraped
    queries = [each["metadata"]["query"] for each in objects["ScaledObject"]["spec"]["triggers"]]
    assert [len(prometheus.query(query, moment)) for query in queries] == [1, 1]


def test_the_series_that_lists_adapters_is_served_and_not_stored(scraped):
    prometheus, moment, families = scraped
    assert "vllm:lora_requests_info" in {family.name for family in families}
    assert not prometheus.query("vllm:lora_requests_info", moment)


def test_the_manual_lists_every_metric_and_alert(scraped):
    manual = (ROOT / "docs" / "metrics.md").read_text()
    names = [family.name + "_total" * (family.type == "counter") for family in scraped[2]]
    names += [rule["alert"] for rule in RULES["rules"]]
    assert [name for name in names if f"`{name}`" not in manual] == []
