"""Whatever names a series, in configs/, the docs or the page, names one that is exported."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "configs" / "monitoring"
SERIES = re.compile(r"\b((?:slotwise|llamacpp):[a-z_]+)(?:\{([^}]*)\})?")
ADDED_BY_PROMETHEUS = {"job", "instance"}
READERS = (
    "configs/monitoring/alerts.yml",
    "configs/monitoring/grafana/dashboard.json",
    "configs/routers/llm-d.yml",
    "server/slotwise/web/static/live.js",
    "docs/cluster.md",
)


@pytest.fixture(scope="module")
def families(hybrid):
    hybrid.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 8}).raise_for_status()
    return list(text_string_to_metric_families(hybrid.http.get("/metrics").text))


@pytest.fixture(scope="module")
def labels(families):
    """The labels of each series."""
    return {sample.name: set(sample.labels) for each in families for sample in each.samples}


@pytest.mark.parametrize("file", READERS)
def test_every_series_and_label_is_exported(labels, file):
    named = SERIES.findall((ROOT / file).read_text(encoding="utf-8"))
    assert named
    for name, matchers in named:
        assert name in labels
        assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels[name] | ADDED_BY_PROMETHEUS, name


def test_panels_group_by_labels_that_exist(labels):
    panels = json.loads((MONITORING / "grafana" / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        kept = set(re.findall(r"by \((\w+)\)", target["expr"]))
        assert kept <= labels[SERIES.search(target["expr"])[1]], target
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= kept, target


def test_the_scrape_file_feeds_the_alerts():
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    [rules] = [(MONITORING / name).read_text() for name in config["rule_files"]]
    assert set(re.findall(r'job="(\w+)"', rules)) == {config["scrape_configs"][0]["job_name"]}


def test_the_docs_list_every_series_and_alert(families):
    docs = (ROOT / "docs" / "monitoring.md").read_text(encoding="utf-8")
    exported = {each.name + "_total" * (each.type == "counter") for each in families}
    assert {name for name, _ in SERIES.findall(docs)} == set(filter(SERIES.match, exported))
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    assert set(re.findall(r"`(Slotwise\w+)`", docs)) == {rule["alert"] for rule in group["rules"]}
