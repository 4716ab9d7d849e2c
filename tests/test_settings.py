from pathlib import Path

import pytest

import otel_train as ot
from otel_train.base import settings
from otel_train.export.otlp.endpoint import resolve
from otel_train.testing import capture


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.delenv("OTEL_TRACES_EXPORTER")
    monkeypatch.delenv("OTEL_METRICS_EXPORTER")
    return lambda **variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.mark.parametrize("start", [ot.init, ot.instrument])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_evry": 5}, "unknown setting log_evry; did you mean log_every?"),
        ({"detail": "phase"}, "detail='phase' must be one of .*; did you mean phases?"),
        ({"log_every": 0}, "log_every=0 must be a whole number, 1 or more"),
        ({"log_every": True}, "log_every=True must be a whole number"),
        ({"trace_every": 2.5}, "trace_every=2.5 must be a whole number"),
        ({"hang_timeout": float("nan")}, "hang_timeout=nan must be a number above 0"),
        ({"wandb": "ture"}, "did you mean true?"),
        ({"endpoint": "ftp://user:secret@host"}, "^endpoint must be an address"),
        ({"endpoint": "host:port"}, "^endpoint must be an address"),
        ({"exporters": ["console"]}, "must be a list of SpanExporter objects"),
        ({"summary_dir": "s4://bucket"}, "^summary_dir cannot be opened"),
        ({"run_id": "x" * 300}, "too long"),
    ],
)
def test_a_wrong_setting_raises_at_start_up(start, arguments, message):
    with pytest.raises(ot.SettingError, match=message):
        start(**arguments)


def test_a_wrong_variable_raises_under_its_own_name(monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_LOGEVERY", "5")
    with pytest.raises(
        ot.SettingError, match="OTEL_TRAIN_LOGEVERY; did you mean OTEL_TRAIN_LOG_EVERY"
    ):
        ot.training_loop().start()


def test_wrong_methods_raise():
    class Trainer:
        def loop(self):
            pass

    for methods, message in [
        ({}, "has none of the methods"),
        ({"lop": "training_loop"}, "did you mean loop"),
        ({"loop": "training"}, "did you mean training_loop"),
    ]:
        with pytest.raises(ot.SettingError, match=message):
            ot.instrument(methods=methods)(Trainer)


def test_variables_as_people_type_them(environ):
    environ(
        OTEL_TRAIN_DETAIL=" Iterations\r",
        OTEL_TRAIN_NVTX="TRUE",
        OTEL_TRAIN_WANDB=" Off ",
        OTEL_TRAIN_ENDPOINT="NONE",
        OTEL_TRAIN_LOG_EVERY=" 10 ",
        OTEL_TRAIN_TRACE_EVERY="7",
        OTEL_TRAIN_FLOPS_PER_TOKEN="6E9",
        OTEL_TRAIN_RUN_NAME=" MyRun ",
        OTEL_TRAIN_DIR="~/Runs",
        OTEL_TRAIN_RUN_ID="",
        OTEL_TRAIN_SERVICE_HOST="a Kubernetes Service called otel-train",
    )
    assert settings.load({"trace_every": 3}) == settings.Settings(
        detail="iterations",
        nvtx=True,
        wandb=False,
        endpoint="none",
        log_every=10,
        trace_every=3,
        flops_per_token=6e9,
        run_name="MyRun",
        dir=Path.home() / "Runs",
    )


@pytest.mark.parametrize("name", ["../x", "..", "/etc/x", "a\\b", "*", "é :: ü"])
@pytest.mark.parametrize("setting", ["run_name", "run_id"])
def test_nothing_is_written_outside_dir(setting, name, tmp_path):
    with capture(dir=tmp_path / "deep" / "runs", **{setting: name}) as captured, ot.iteration():
        ot.log(loss=1)
    [run] = (tmp_path / "deep" / "runs").iterdir()
    assert all(path.is_relative_to(run) for path in tmp_path.rglob("*") if path.is_file())
    key = "service.name" if setting == "run_name" else "train.run.id"
    assert captured.spans[0]["resource"][key] == name
    assert (run / "telemetry_callback_rank0000.json").exists()


def test_the_standard_resource_variables(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "theirs")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=a%20b, host.name=node7")
    with capture(run_name="ours") as captured, ot.span("x"):
        pass
    resource = captured.spans[0]["resource"]
    assert [resource[key] for key in ("service.name", "team", "host.name")] == [
        "theirs",
        "a b",
        "node7",
    ]


@pytest.mark.parametrize(
    ("address", "url", "protocol"),
    [
        ("", "http://localhost:4318/v1/traces", "http/protobuf"),
        ("collector", "http://collector:4318/v1/traces", "http/protobuf"),
        (" collector:4318/ ", "http://collector:4318/v1/traces", "http/protobuf"),
        ("HTTP://collector:9/otlp/", "http://collector:9/otlp/v1/traces", "http/protobuf"),
        ("https://collector/v1/traces/", "https://collector/v1/traces", "http/protobuf"),
        ("collector:443", "https://collector:443/v1/traces", "http/protobuf"),
        ("[::1]:4318", "http://[::1]:4318/v1/traces", "http/protobuf"),
        ("collector:4317", "http://collector:4317", "grpc"),
        ("grpc://collector/", "http://collector:4317", "grpc"),
    ],
)
def test_endpoints(address, url, protocol, environ):
    endpoint = resolve(address.strip() or None, "traces")
    assert (endpoint.url, endpoint.protocol) == (url, protocol)
    # The short forms without TLS belong to our own setting.
    environ(
        OTEL_EXPORTER_OTLP_ENDPOINT=address if "http" in address.lower() or not address else url
    )
    endpoint = resolve(None, "traces")
    assert (endpoint.url, endpoint.protocol) == (url, protocol)


def test_a_signals_own_variables_win(environ):
    environ(
        OTEL_EXPORTER_OTLP_ENDPOINT="general:1",
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT="http://own:2/as/it/is",
        OTEL_EXPORTER_OTLP_METRICS_PROTOCOL=" GRPC ",
        OTEL_EXPORTER_OTLP_COMPRESSION="Gzip",
        OTEL_EXPORTER_OTLP_TIMEOUT="2500",
        OTEL_EXPORTER_OTLP_HEADERS=" Authorization = Basic a%2Cb== ,x=1,",
    )
    traces, metrics = resolve(None, "traces"), resolve(None, "metrics")
    assert (traces.url, traces.gzip, traces.timeout_s) == ("http://own:2/as/it/is", True, 2.5)
    assert traces.headers == {"authorization": "Basic a,b==", "x": "1"}
    assert (metrics.url, metrics.protocol) == ("https://general:1", "grpc")
    assert resolve("hosted.example", "traces").url == "https://hosted.example/v1/traces"
    assert resolve("none", "traces") is None


def test_a_wrong_standard_variable_warns_without_its_value(environ, warned):
    names = ("ENDPOINT", "PROTOCOL", "COMPRESSION", "TIMEOUT", "HEADERS", "CERTIFICATE")
    environ(**{f"OTEL_EXPORTER_OTLP_{name}": "top secret" for name in names})
    endpoint = resolve(None, "traces")
    assert (endpoint.url, endpoint.headers) == ("http://localhost:4318/v1/traces", {})
    assert sorted(name for name in names for warning in warned() if name in warning) == sorted(
        names
    )
    assert "secret" not in "".join(warned())
