"""The Collector's files give the live verdict, and the table of steps stays out of Jaeger."""

import pytest

from tests.diagnose import scenarios
from tests.stack.spans import jaeger_get
from tests.stack.stacks import eventually

pytestmark = pytest.mark.stack


@pytest.mark.parametrize("kind", scenarios.KINDS)
def test_each_kind_of_verdict_is_the_same_in_the_collectors_files(stack, kind, tmp_path):
    def written():
        stack.copy_span_files(tmp_path / "files")
        return tmp_path / "files"

    scenarios.assert_one_verdict(kind, 20, stack.url("OTLP_HTTP_PORT"), written)

    def only_ranks_are_services():
        services = jaeger_get(stack, "services")
        assert services
        assert not [service for service in services if "/steps" in service]

    eventually(only_ranks_are_services)
