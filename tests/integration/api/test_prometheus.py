"""A real Prometheus scrapes a cluster, and answers the Grafana dashboard's queries."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from baton.config import AccessConfig
from tests.support.clusters import in_process, wait_for

ROOT = Path(__file__).parents[3]
DASHBOARD = json.loads((ROOT / "deploy/grafana/baton.json").read_text())
KEY = "open-sesame"


@pytest.fixture(scope="module")
def cluster(tiny):
    with in_process(tiny, intake={"served_model_name": "tiny"}, access=[AccessConfig(api_key=KEY)]) as cluster:
        cluster.http.headers["authorization"] = f"Bearer {KEY}"
        yield cluster


@contextmanager
def prometheus(folder, target):
    """Yields a function from a query to its values."""
    job = {"job_name": "baton", "authorization": {"credentials": KEY}, "static_configs": [{"targets": [target]}]}
    (folder / "config.yaml").write_text(json.dumps({"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    words = "--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with subprocess.Popen(["prometheus", *words], cwd=folder) as process, httpx.Client(trust_env=False) as http:

        def query(expression):
            assert process.poll() is None
            with suppress(httpx.ConnectError):
                response = http.get(f"http://{address}/api/v1/query", params={"query": expression})
                if response.status_code != 503:  # still starting
                    assert response.is_success, response.text
                    return [float(each["value"][1]) for each in response.json()["data"]["result"]]
            return []

        try:
            yield query
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
def test_every_query_of_the_dashboard_returns_data(cluster, tmp_path):
    with prometheus(tmp_path, cluster.http.base_url.netloc.decode()) as query:
        wait_for(lambda: query("up") == [1])
        for last in range(3, 7):
            cluster.complete([7] * 40 + [last], max_tokens=50, ignore_eos=True)
        wait_for(lambda: query("sum(baton:e2e_request_latency_seconds_count)") == [4])
        wait_for(lambda: query("sum(baton:kv_blocks_in_use)") == [0])

        counted = {
            "prompt_tokens_total": 4 * 41,
            "generation_tokens_total": 4 * 50,
            "time_to_first_token_seconds_count": 4,
            "request_transfer_time_seconds_count": 4,
            'request_success_total{finished_reason="length"}': 4,
            'prefix_cache_hits_total{role="context"}': 3 * 32,
            "kv_transfer_bytes_total": cluster.total("kv_bytes_received"),
        }
        assert {name: query(f"sum(baton:{name})")[0] for name in counted} == counted

        for panel in DASHBOARD["panels"]:
            for target in panel["targets"]:
                values = query(target["expr"].replace("$model_name", "tiny").replace("$__rate_interval", "5m"))
                assert values and all(map(math.isfinite, values)), (panel["title"], target["expr"], values)
        metric, label = re.findall(r"[\w:]+", DASHBOARD["templating"]["list"][1]["query"])[1:]
        assert query(f'count({metric}{{{label}="tiny"}})') == [2]


def test_the_docs_list_exactly_the_metrics_that_are_served(cluster):
    served = set(re.findall(r"^# TYPE baton:(\w+)", cluster.http.get("/metrics").text, re.MULTILINE))
    section = (ROOT / "docs/observability.md").read_text().partition("## Prometheus")[2]
    first_cells = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == served
