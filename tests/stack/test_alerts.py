import subprocess
from pathlib import Path

import pytest
import yaml

from collector.native.processes import CONFIG
from collector.native.programs import program
from otel_train.base.phases import PAUSES, WAIT_PHASES

pytestmark = pytest.mark.stack

CASES = Path(__file__).with_name("alerts.test.yml")


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_accepts_its_configuration():
    promtool("check", "config", CONFIG / "prometheus/prometheus.yml")


def test_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", CASES)

    [group] = yaml.safe_load((CONFIG / "prometheus/alerts.yml").read_text())["groups"]
    fired = {
        check["alertname"]
        for case in yaml.safe_load(CASES.read_text())["tests"]
        for check in case["alert_rule_test"]
        if check["exp_alerts"]
    }
    assert fired == {rule["alert"] for rule in group["rules"] if "alert" in rule}


def test_a_ranks_own_work_is_all_the_phases_of_work():
    phases = "|".join(WAIT_PHASES + PAUSES)
    assert f'train_phase!~"{phases}"' in (CONFIG / "prometheus/alerts.yml").read_text()
