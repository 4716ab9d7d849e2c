"""The same verdict live, from the journals and from OTLP files. See also tests/stack."""

from pathlib import Path

import pytest

from otel_train.store.otlp import otlp_json
from tests.diagnose import scenarios


@pytest.mark.parametrize("trace_every", [pytest.param(1, marks=pytest.mark.slow), 20])
@pytest.mark.parametrize("kind", scenarios.KINDS)
def test_each_kind_of_verdict_is_the_same_everywhere(kind, trace_every, receiver):
    def written():
        lines = (otlp_json.dumps(request) + "\n" for request in receiver.requests)
        Path("traces.jsonl").write_text("".join(lines))
        return "traces.jsonl"

    scenarios.assert_one_verdict(kind, trace_every, receiver.url, written)
