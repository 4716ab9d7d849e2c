"""Stored runs of real jobs keep their verdicts."""

import json

import pytest

from tests.report.samples import RUNS, verdict_file, verdict_of


def approximately(value):
    """The last digits of a sum depend on numpy's version and on the processor."""
    if isinstance(value, dict):
        return {key: approximately(each) for key, each in value.items()}
    if isinstance(value, list):
        return [approximately(each) for each in value]
    return pytest.approx(value, rel=1e-5, abs=1e-7) if isinstance(value, float) else value


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.name)
def test_a_stored_run_keeps_its_verdict(path):
    assert verdict_of(path) == approximately(json.loads(verdict_file(path).read_text()))
