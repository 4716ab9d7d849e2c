"""No credential reaches the journal, the collector, our log, the report or the page."""

import logging
import os
import string
import subprocess
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

import otel_train as ot
from otel_train.base import guard, text
from otel_train.base.text import storable
from otel_train.cli import main
from otel_train.store.journal import reader
from otel_train.testing import capture
from tests import jobs
from tests.models import loader, setup, update

SECRET = "SEKRET" + "_value"


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(text, "_secrets", ())
    text._cached.cache_clear()


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("https://bob:{}@host/a.pt", "https://host/a.pt"),
        ("https://{}@host/repo/a.pt", "https://host/repo/a.pt"),
        ("s3://AKIA:{}/more@bucket/a.pt", "s3://bucket/a.pt"),
        ("postgres://bob:p@{}@db:5432/x", "postgres://db:5432/x"),
        ("403 for url: https://host/a?X-Amz-Signature={}&b=c.", "403 for url: https://host/a"),
        ("('https://host/a?{}', 3)", "('https://host/a', 3)"),
        ("Max retries with url: /a.pt?sig={} (Caused by", "Max retries with url: /a.pt (Caused by"),
        ("['-H', 'Authorization: Bearer {}']", "['-H', 'Authorization: Bearer ***']"),
        ("{{'Authorization': 'Basic {}'}}", "{{'Authorization': 'Basic ***'}}"),
        ("curl -H bearer {}", "curl -H bearer ***"),
        ("X-Api-Key: {}", "X-Api-Key: ***"),
        ("Config(hf_token='{}', lr=0.1)", "Config(hf_token='***', lr=0.1)"),
        ('{{"api_key": "{}"}}', '{{"api_key": "***"}}'),
        ("host=db password={} port=1", "host=db password=*** port=1"),
        ("['login', '--token', '{}']", "['login', '--token', '***']"),
        ("login --api-key {}", "login --api-key ***"),
        ("L['key'] == 'hf_" + "a1" * 17 + "'", "L['key'] == '***'"),
        (
            '  File "a.py", line 3, in f\n    f("{}")\n    ^^^\n  File "b.py", line 4, in g\nE: x',
            '  File "a.py", line 3, in f\n  File "b.py", line 4, in g\nE: x',
        ),
        (
            '  |   File "a.py", line 3, in f\n  |     get("{}")\n  | ValueError: x',
            '  |   File "a.py", line 3, in f\n  | ValueError: x',
        ),
    ],
)
def test_what_is_taken_out(given, stored):
    assert storable(given.format(SECRET)) == stored.format()


@pytest.mark.parametrize(
    "plain",
    [
        "hf://datasets/org/name@main/train.parquet",
        "https://host:8080/runs/me@work/a.pt",
        "Unexpected token: something. Did you mean max_tokens=1048576?",
        "KeyError: 'input_ids'",
        "checkpoints/task-specific-fine-tuning-of-a-model/step=100.pt",
    ],
)
def test_what_stays(plain, monkeypatch):
    monkeypatch.setenv("INPUT_KEY", "input_ids")
    monkeypatch.setenv("HF_TOKEN_PATH", "checkpoints")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "something")
    monkeypatch.setenv("DB_PASSWORD", "specifi")
    assert storable(plain) == plain


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_TOKEN", " {}\n"),
        ("wandb_api_key", "{}"),
        ("PGPASSWORD", "{}"),
        ("AWS_SECRET_ACCESS_KEY", "{}"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=b,authorization=Bearer%20{}"),
    ],
)
def test_the_value_of_a_secret_variable_is_hidden_also_once_that_is_gone(
    variable, value, monkeypatch
):
    monkeypatch.setenv(variable, value.format(SECRET))
    assert storable(f"refused {SECRET}.") == "refused ***."
    monkeypatch.delenv(variable)
    assert storable(f"again {SECRET}") == "again ***"


@given(st.integers(0, 60_000), st.integers(0, 60_000), st.sampled_from([200, 512, 4096]))
def test_no_cut_leaves_a_part_of_a_secret(before, after, limit):
    for edge in (limit // 2 - 25, 4 * limit + 4090):
        for lengths in ((before, after), (edge, after), (before, edge)):
            given = f"{'x' * lengths[0]} Bearer {'7' * 40} {'y' * lengths[1]}"
            stored = storable(given, limit)
            assert "7777" not in stored and len(stored) <= limit


@given(st.text(string.printable + "é\ud800", max_size=300))
def test_text_without_a_pattern_of_a_secret_is_only_made_valid(given):
    stored = storable(given)
    assert stored.encode().decode() == stored
    assert stored == given or not given.isascii() or set(given) & set("@?=:-_ ")


def fetch(how, token):
    if how == "url":
        raise OSError(f"403 Forbidden for url: https://bob:{SECRET}@host/a.pt?Signature={SECRET}")
    if how == "command":
        subprocess.run(["false", os.environ["MY_TOKEN"]], check=True)
    if how == "worker":
        next(iter(torch.utils.data.DataLoader([0], collate_fn=fails, num_workers=1)))
    while not jobs.recorded().named("hang"):
        time.sleep(0.1)


def fails(samples):
    raise ValueError(len("SEKRET_in_a_worker"))


def has_secrets(rank, how, endpoint):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(ot.span_processor())

    @ot.instrument(endpoint=endpoint, hang_timeout=1 if how == "hang" else None, log_every=4)
    def train():
        model, optimizer = setup()
        for step, batch in enumerate(loader(12)):
            update(model, optimizer, batch)
            url = f"s3://key:{SECRET}/x@bucket/a.pt?sig={SECRET}"
            ot.log(dataset=url, tokens=3)
            with ot.checkpoint_save(url), ot.span(url, source=url):
                provider.get_tracer("mine").start_span(url, attributes={"url": url}).end()
            if step == 10:
                fetch(how, token="SEKRET_in_the_source")

    try:
        train()
    except Exception as error:
        assert "SEKRET" in str(error)
    ot.shutdown(30)


@pytest.mark.parametrize("how", ["url", "command", "worker", "hang"])
def test_no_output_of_a_job_has_one(how, receiver, capsys):
    job = jobs.run(has_secrets, 1, how, receiver.url, env={"MY_TOKEN": SECRET})
    [journal] = reader.journals(Path("otel_runs"))
    assert main(["report", "--json", "--html", "page.html"]) == main(["report"]) == 0
    files = [path for path in Path("otel_runs").rglob("*.json*") if path.is_file()]
    outputs = {
        "journal": repr([frame.payload for frame in reader.journal_frames(journal, [])]),
        "collector": repr(receiver.received().spans),
        "log": job.output(),
        "report": capsys.readouterr().out,
        "page": Path("page.html").read_text(),
        "files": "".join(path.read_text() for path in files),
    }
    assert [name for name, output in outputs.items() if "SEKRET" in output] == []
    assert "test_credentials.py" in outputs["journal"] and "in fetch" in outputs["journal"]
    assert "s3://bucket/a.pt" in outputs["collector"] and "s3://bucket/a.pt" in outputs["files"]


def test_a_fault_of_ours_is_logged_without_one(caplog):
    caplog.set_level(logging.DEBUG, "otel_train")
    with guard.contained("a test"):
        fetch("url", token="SEKRET_in_the_source")
    guard.faults.clear()
    assert "SEKRET" not in caplog.text
    assert "in fetch" in caplog.text and "internal error in a test" in caplog.text


def test_keys_that_differ_only_in_a_query_are_still_counted_apart():
    with capture() as captured, ot.training_loop(), ot.validation(), ot.iteration():
        ot.log(keys=["https://host/image?id=1", "https://host/image?id=2"])
    assert captured.rows[0]["val/num_unique_url_key"] == 2
