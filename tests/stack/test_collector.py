"""The Collector by itself: its files, a token, TLS, forwarding, and one on each node."""

import datetime
import ipaddress
import uuid

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from collector.native import processes
from tests.stack import scenarios
from tests.stack.spans import stored_spans
from tests.stack.stacks import eventually, free_ports, http

pytestmark = pytest.mark.stack

TOKEN = "0123-not-for-logs"
BEARER = {"authorization": f"Bearer {TOKEN}"}
GATEWAY = ("collector.yaml", "token.yaml")


@pytest.fixture
def start_collector(tmp_path):
    servers = []

    def start(*configs, **variables):
        variables = {**free_ports(), "OTLP_HOST": "127.0.0.1", "COLLECTOR_TOKEN": TOKEN} | variables
        servers.append(processes.collector(tmp_path / str(len(servers)), variables, configs))
        servers[-1].start()
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        assert TOKEN not in server.log.read_text()


def url(collector, scheme="http"):
    return f"{scheme}://127.0.0.1:{collector.variables['OTLP_HTTP_PORT']}"


def one_span(name):
    request = ExportTraceServiceRequest()
    span = request.resource_spans.add().scope_spans.add().spans.add(name=name)
    span.trace_id, span.span_id = uuid.uuid4().bytes, uuid.uuid4().bytes[:8]
    return request


def post(endpoint, name, headers=(), **options):
    headers = {"content-type": "application/x-protobuf", **dict(headers)}
    body = one_span(name).SerializeToString()
    return http("POST", f"{endpoint}/v1/traces", data=body, headers=headers, **options).status_code


def call(collector, name, headers=(), certificate=None):
    address = f"127.0.0.1:{collector.variables['OTLP_GRPC_PORT']}"
    if certificate:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate))
    else:
        channel = grpc.insecure_channel(address)
    with channel:
        try:
            TraceServiceStub(channel).Export(one_span(name), metadata=list(dict(headers).items()))
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def has(collector, *names):
    assert {span.name for span in stored_spans(collector.folder / "traces")} == set(names)


def test_only_requests_with_the_token_get_in(start_collector):
    gateway = start_collector(*GATEWAY)

    for headers in ({}, {"authorization": "Bearer wrong"}):
        assert post(url(gateway), "refused", headers) == 401
        assert call(gateway, "refused", headers) == grpc.StatusCode.UNAUTHENTICATED
    assert post(url(gateway), "http", BEARER) == 200
    assert call(gateway, "grpc", BEARER) == grpc.StatusCode.OK

    has(gateway, "http", "grpc")


def test_tls_covers_both_ports(start_collector, tmp_path):
    certificate, key = self_signed(tmp_path)
    gateway = start_collector(
        *GATEWAY, "tls.yaml", COLLECTOR_CERT_FILE=str(certificate), COLLECTOR_KEY_FILE=str(key)
    )

    assert post(url(gateway), "clear", BEARER) == 400
    assert call(gateway, "clear", BEARER) == grpc.StatusCode.UNAVAILABLE
    assert post(url(gateway, "https"), "http", BEARER, verify=certificate) == 200
    assert call(gateway, "grpc", BEARER, certificate.read_bytes()) == grpc.StatusCode.OK

    has(gateway, "http", "grpc")


def test_spans_are_forwarded_to_another_back_end_and_kept_too(start_collector):
    back_end = start_collector(*GATEWAY)
    local = start_collector(
        "collector.yaml",
        "forward.yaml",
        FORWARD_ENDPOINT=url(back_end),
        FORWARD_SECRET=BEARER["authorization"],
    )

    assert post(url(local), "forwarded") == 200

    has(local, "forwarded")
    eventually(lambda: has(back_end, "forwarded"))


def test_rotated_files_are_read_with_the_current_one(start_collector, tmp_path):
    (tmp_path / "small.yaml").write_text("exporters: {file: {rotation: {max_megabytes: 1}}}")
    collector = start_collector("collector.yaml", tmp_path / "small.yaml")
    names = [letter * 400_000 for letter in "abcde"]

    assert [post(url(collector), name) for name in names] == [200] * 5

    assert len(list((collector.folder / "traces").iterdir())) == 3
    has(collector, *names)


def test_a_line_torn_by_a_kill_costs_no_acknowledged_span(start_collector):
    collector = start_collector("collector.yaml")
    assert post(url(collector), "before") == 200
    collector.kill()
    # A kill cannot be aimed at the middle of a write, so leave what such a kill leaves.
    file = collector.folder / "traces/traces.jsonl"
    file.write_bytes(file.read_bytes() + file.read_bytes()[:70])

    collector.start()
    assert post(url(collector), "after") == 200

    has(collector, "before", "after")


def test_a_job_reaches_the_gateway_directly_and_through_its_node(start_collector, start_run):
    gateway = start_collector(*GATEWAY)
    node = start_collector("node.yaml", GATEWAY_ENDPOINT=url(gateway))
    header = f"Authorization=Bearer%20{TOKEN}"
    runs = [
        start_run(scenarios.plain, endpoint=url(gateway), OTEL_EXPORTER_OTLP_HEADERS=header),
        start_run(scenarios.plain, endpoint=url(node)),
    ]
    for run in runs:
        run.finish()
    direct, relayed = (stored_spans(run.runs) for run in runs)
    assert direct and relayed

    def all_arrived():
        assert stored_spans(gateway.folder / "traces") == direct | relayed
        page = http(
            "GET", f"http://127.0.0.1:{gateway.variables['COLLECTOR_METRICS_PORT']}/metrics"
        )
        assert all(f'train_run_id="{run.run_id}"' in page.text for run in runs)

    eventually(all_arrived)


def self_signed(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "collector")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    return folder / "cert.pem", folder / "key.pem"
