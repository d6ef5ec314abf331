"""The dashboard's and the rules' queries, on a real Prometheus that scrapes a daemon fed by the twin."""

import json
import re
from dataclasses import replace
from math import isfinite
from statistics import median

import pytest
import yaml
from tests.support.deployment import DEPLOY, RULES
from tests.support.hall import ARM
from tests.support.prometheus import start_prometheus

from airtakt.core.errors import InputError
from airtakt.core.inventory import Binding
from airtakt.core.sensors.allocation import Samples
from airtakt.core.telemetry import Telemetry
from airtakt.daemon.process import DaemonProcess
from airtakt.wire.sensor_client import SensorClient
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.live import feed_rounds

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/airtakt.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}

DAEMON_CONFIG = """
[sites.default]
recording.path = "site.recording"
stale_after_s = 3600
sources = [{ location = "udp://127.0.0.1:0" }]  # Stale, as it never receives a report.
"""


@pytest.fixture(scope="module")
def outcomes():
    return []


@pytest.fixture(scope="module")
def prometheus_server(tmp_path_factory, outcomes):
    directory, scenario = tmp_path_factory.mktemp("monitored"), load_scenario("paper")
    (directory / "daemon.toml").write_text(DAEMON_CONFIG)
    [job] = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    with (
        DaemonProcess(directory / "daemon.toml") as daemon,
        daemon.create_client() as client,
        start_prometheus(daemon, job, directory) as prometheus,
    ):
        rounds = feed_rounds(scenario, client)

        def run_round():
            outcomes.append(next(rounds)[1])
            # The twin's sensors apply a table locally and none of its RPCs is rejected, so add both.
            sensor = scenario.sensors.inventory[0].name
            SensorClient(client).allocate([sensor], Samples(queue_delay_s=[0], gain_lin=[1e-9]))
            with pytest.raises(InputError):
                client.roll_back_policy()

        for expression in (
            "count_over_time(site:airtakt_timed_out_rounds:ratio_rate15m[1m]) > 5",
            "airtakt_sensor_limit_out_of_reach",
        ):
            prometheus.wait_for(expression, run_round)
        prometheus.wait_for(f"sum(airtakt_rounds_total) == {len(outcomes)}")
        client.update_inventory([replace(ARM, bindings=(Binding(label="rnti:1:0x4601"),))])
        client.report(Telemetry(source="gnb", epoch=0, sequence=0, complete_until_s=0, ran_restarted=True))
        for alert in ("AirtaktSourceStale", "AirtaktDeviceUnresolved"):
            prometheus.wait_for(f'ALERTS{{alertname="{alert}"}}')
        yield prometheus


@pytest.mark.parametrize("title", PANELS)
def test_panel_queries_return_uniquely_named_series(prometheus_server, title):
    for target in PANELS[title]["targets"]:
        series = prometheus_server.query(target["expr"])
        if title == "Harm per flow":  # The twin's learners harm no flow.
            assert "`urllc_learner_downtime_seconds`" in (DEPLOY.parent / "docs/api.md").read_text()
            assert target["expr"].startswith("airtakt_urllc_learner_downtime_seconds{")
            continue
        assert series, target["expr"]
        assert all(isfinite(value) for _, value in series)
        legend_labels = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        names = {tuple(labels[name] for name in legend_labels) for labels, _ in series}
        assert PANELS[title]["type"] == "table" or len(names) == len(series)


def test_panel_values_match_twin_outcomes(prometheus_server, outcomes):
    def query_panel(title):
        return prometheus_server.query_scalar(PANELS[title]["targets"][0]["expr"])

    assert query_panel("Median round") == pytest.approx(median(item.delay_s for item in outcomes))
    assert query_panel("Round delay") == pytest.approx(outcomes[-1].delay_s)
    assert 0.1 < query_panel("Mean peak age") < 0.25  # Between the mean inter-arrival time and the limit.


def test_variables_list_the_site_and_its_devices(prometheus_server):
    options = {}
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            options[variable["name"]] = {labels[match[2]] for labels, _ in prometheus_server.query(match[1])}
    assert options == {"site": {"default"}, "device": set(load_scenario("paper").urllc_names)}


def test_every_series_used_by_a_rule_exists(prometheus_server):
    selectors = {
        item for rule in RULES for item in re.findall(r"[\w:]*airtakt_[\w:]+(?:{.*?})?", rule["expr"])
    }
    assert len(selectors) > 20
    assert [item for item in selectors if not prometheus_server.query(item)] == []


def test_panels_do_not_overlap():
    positions = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    covered = [(p["x"] + x, p["y"] + y) for p in positions for x in range(p["w"]) for y in range(p["h"])]
    assert len(set(covered)) == len(covered)
    assert max(x for x, _ in covered) == 23
