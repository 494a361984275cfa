"""The alert rules and the Grafana dashboard, against a real scrape."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.observed import observed_endpoint, rank_entry

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/monitoring/grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is missing; Debian's `prometheus` has it"
)


@pytest.fixture(scope="module")
def scrape(model):
    with observed_endpoint(model, [rank_entry("decode-0", "decode")]) as endpoint:
        endpoint.call("/health")
        return endpoint.call("/metrics").body.decode()


def promtool(*words, stdin=None):
    result = subprocess.run(["promtool", *words], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_series_that_a_query_names_exists(scrape):
    series = [s for family in text_string_to_metric_families(scrape) for s in family.samples]
    for query in [*QUERIES, *(rule["expr"] for rule in RULES)]:
        selectors = re.findall(r"(twinpool_\w+)(\{.*?\})?", query)
        assert selectors, query
        for name, selector in selectors:
            labels = set(re.findall(r'(\w+)="(\w+)"', selector))
            assert any(s.name == name and labels <= s.labels.items() for s in series), query


def test_every_metric_is_documented(scrape):
    documented = re.findall(r"`(twinpool_\w+)`", (ROOT / "docs/observability.md").read_text())
    assert set(re.findall(r"# TYPE (twinpool_\w+)", scrape)) == set(documented)


@needs_promtool
def test_promtool_accepts_the_rules_the_queries_and_the_scrape(scrape, tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(QUERIES)
    ]
    (tmp_path / "queries.json").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "queries.json")
    promtool("check", "metrics", stdin=scrape)


@needs_promtool
def test_every_alert_fires_for_a_sick_router_and_none_for_a_well_one(tmp_path):
    # Each series: its start and its rise a minute, when well and when sick.
    cases = {
        "up{": ("1+0", "0+0"),
        "twinpool_open_requests{": ("0+0", "0+0"),
        'twinpool_rank_state{state="ready",': ("1+0", "0+0"),
        'twinpool_rank_state{state="dead",': ("0+0", "1+0"),
        'twinpool_requests_total{outcome="completed",': ("0+99", "0+9"),
        'twinpool_requests_total{outcome="failed",': ("0+0", "0+9"),
        'twinpool_requests_total{outcome="refused",': ("0+1", "0+9"),
        'twinpool_target_results_total{target="gap",result="met",': ("0+99", "0+9"),
        'twinpool_target_results_total{target="gap",result="missed",': ("0+1", "0+9"),
        'twinpool_rank_kv_pages{state="held",': ("10+0", "99+0"),
        'twinpool_rank_kv_pages{state="cached",': ("90+0", "1+0"),
        "twinpool_recoveries_total{": ("3+0", "0+1"),
    }
    series = [
        {"series": f'{start}job="any",instance="{instance}"}}', "values": f"{values}x30"}
        for start, both in cases.items()
        for instance, values in zip(("well", "sick"), both, strict=True)
    ]
    check = {
        "expr": 'count by (instance) (ALERTS{alertstate="firing"})',
        "eval_time": "25m",
        "exp_samples": [{"labels": '{instance="sick"}', "value": len(RULES)}],
    }
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.json")
