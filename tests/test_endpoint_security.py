"""When TLS is used. Other hosts' addresses are only resolved, and never connected to."""

import importlib
import itertools
from urllib.parse import urlsplit

import grpc
import pytest

import otel_train as ot
from otel_train.base import settings
from otel_train.cli import main
from otel_train.cli.doctor import surroundings
from otel_train.export.otlp.endpoint import resolve
from tests.receiver import Receiver
from tests.tls import Tls

EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


@pytest.fixture
def otlp(monkeypatch):
    """Call it to set OTEL_EXPORTER_OTLP_ variables, or with None to remove them."""
    monkeypatch.delenv("OTEL_TRACES_EXPORTER")
    monkeypatch.delenv("OTEL_METRICS_EXPORTER")

    def set_all(**values):
        for name, value in values.items():
            monkeypatch.delenv(f"OTEL_EXPORTER_OTLP_{name}", raising=False)
            if value is not None:
                monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))

    return set_all


def sdk_exporter(protocol, signal):
    module, name = EXPORTERS[signal]
    package = f"opentelemetry.exporter.otlp.proto.{protocol}"
    return getattr(importlib.import_module(f"{package}.{module}"), name)()


@pytest.mark.parametrize("signal", EXPORTERS)
@pytest.mark.parametrize("prefix", ["", "own"])
def test_grpc_variables_mean_what_they_mean_to_the_sdk(signal, prefix, otlp, monkeypatch):
    class Channel(Exception):
        """Raised in place of making one."""

    def refuse(scheme):
        def make(target, *args, **options):
            raise Channel(f"{scheme}://{target}")

        return make

    # The SDK imports these by name.
    sdk = importlib.import_module("opentelemetry.exporter.otlp.proto.grpc.exporter")
    for module in (sdk, grpc):
        monkeypatch.setattr(module, "secure_channel", refuse("https"))
        monkeypatch.setattr(module, "insecure_channel", refuse("http"))
    prefix = f"{signal.upper()}_" if prefix else ""
    schemes = ["", "http://", "https://", "grpc://"]
    hosts = ["host.invalid", "host.invalid:4317", "host.invalid:443", "localhost:4317"]
    addresses = [None, *map("".join, itertools.product(schemes, hosts))]
    for address, insecure, headers in itertools.product(
        addresses, [None, "true", "TRUE", "false", "1"], [None, "key=secret"]
    ):
        values = {"ENDPOINT": address, "INSECURE": insecure, "HEADERS": headers}
        otlp(PROTOCOL="grpc", **{prefix + name: value for name, value in values.items()})
        with pytest.raises(Channel) as theirs:
            sdk_exporter("grpc", signal)
        assert resolve(None, signal).url == str(theirs.value), values


@pytest.mark.parametrize("signal", EXPORTERS)
def test_http_variables_mean_what_they_mean_to_the_sdk(signal, otlp):
    addresses = [None, "http://host.invalid", "https://host.invalid:9/", "http://host.invalid/a/b"]
    for general, own, insecure in itertools.product(addresses, addresses, [None, "true", "false"]):
        otlp(ENDPOINT=general, INSECURE=insecure, **{f"{signal.upper()}_ENDPOINT": own})
        assert resolve(None, signal).url == sdk_exporter("http", signal)._endpoint


@pytest.mark.parametrize("address", ["host.invalid:4317", "host.invalid:4318", "grpcs://a.invalid"])
def test_a_standard_variable_without_http_means_tls(address, otlp):
    otlp(ENDPOINT=address)
    assert resolve(None, "traces").url.startswith("https://")


@pytest.mark.parametrize(("text", "seconds"), [("10", 10), ("0.5", 0.5), ("10000", 10)])
def test_a_timeout_is_read_as_the_sdk_or_the_specification_has_it(text, seconds, otlp, warned):
    otlp(TIMEOUT=text)
    assert (resolve(None, "traces").timeout_s, warned()) == (seconds, [])


@pytest.mark.parametrize("protocol", [None, "grpc", "http/protobuf", "http/json"])
@pytest.mark.parametrize("own_setting", [True, False])
def test_credentials_leave_this_host_in_plain_text_only_on_request(own_setting, protocol, otlp):
    for scheme, port, (headers, user, query), insecure in itertools.product(
        ["", "grpc://", "http://", "https://"],
        ["", ":4317", ":4318", ":80"],
        [("key=secret", "", ""), (None, "me:secret@", ""), (None, "", "/?key=secret")],
        [None, "true"],
    ):
        address = f"{scheme}{user}host.invalid{port}{query}"
        otlp(PROTOCOL=protocol, HEADERS=headers, INSECURE=insecure)
        otlp(ENDPOINT=None if own_setting else address)
        endpoint = resolve(address if own_setting else None, "traces")
        plain = scheme == "http://" or (insecure and scheme != "https://")
        assert urlsplit(endpoint.url).scheme == ("http" if plain else "https"), address
        assert "secret" not in f"{endpoint} {endpoint!r}"


@pytest.mark.parametrize("address", ["localhost", "127.0.0.1:4317", "me:secret@[::1]:4318"])
def test_our_short_forms_for_this_host_stay_plain_with_credentials(address, otlp):
    otlp(HEADERS="key=secret")
    assert resolve(address, "traces").url.startswith("http://")


def test_a_mistyped_variable_exposes_nothing(otlp):
    otlp(ENDPOINT="htps://host.invalid", HEADERS="key=secret")
    assert resolve(None, "traces").headers == {}
    otlp(HEADERS=None, CERTIFICATE="missing.pem")
    assert resolve("host.invalid:4318", "traces").url.startswith("https://")


@pytest.mark.parametrize(
    ("address", "ending"),
    [
        ("host.invalid", "as http://host.invalid:4318"),
        ("grpc://host.invalid", "as http://host.invalid:4317"),
        ("me:secret@host.invalid:9/otlp", "as http://host.invalid:9/otlp"),
        ("grpc://host.invalid:9", "http://host.invalid:9 and set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"),
    ],
)
def test_the_advice_keeps_the_port_path_and_protocol(address, ending, otlp):
    otlp(HEADERS="key=secret")
    assert resolve(address, "traces").advice.endswith(ending)


def train():
    ot.init()
    list(ot.iterations(range(3)))
    ot.shutdown(30)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_address_without_a_scheme_reaches_a_collector_with_tls(protocol, otlp, warned):
    tls = Tls()
    with Receiver(protocol[:4], tls=tls) as receiver:
        otlp(ENDPOINT=f"127.0.0.1:{receiver.port}", PROTOCOL=protocol, HEADERS="key=secret")
        otlp(CERTIFICATE=tls.certificate, CLIENT_CERTIFICATE=tls.certificate, CLIENT_KEY=tls.key)
        train()
    assert receiver.calls[0]["headers"]["key"] == "secret"
    assert warned() == []


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_plain_collector_gets_no_key_and_we_say_what_to_write(protocol, otlp, warned, capsys):
    with Receiver(protocol[:4]) as receiver, pytest.MonkeyPatch.context() as patch:
        patch.setattr("otel_train.export.otlp.delivery._FIRST_DELAY_S", 0.001)
        plain = f"http://127.0.0.1:{receiver.port}"
        otlp(ENDPOINT=f"127.0.0.1:{receiver.port}", PROTOCOL=protocol, HEADERS="key=secret")
        train()
        assert main(["push", "otel_runs"]) == 1
        doctor = surroundings.collector(settings.load({})).detail
        for text in (warned()[0], capsys.readouterr().err, doctor):
            assert f"write the endpoint as {plain})" in text
        assert (receiver.calls, receiver.metrics) == ([], [])
        assert main(["push", "otel_runs", "--endpoint", plain]) == 0
    assert len(receiver.received().named("iteration")) == 3
