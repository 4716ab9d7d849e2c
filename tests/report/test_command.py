"""`report` on files: what it prints, and what it does with bad input."""

import json
import random

import pytest
from rich.text import Text

from otel_train.cli.report import report
from otel_train.store.otlp import otlp_json
from otel_train.store.reader import run
from otel_train.store.reader.stored import Unreadable
from tests.diagnose.synthetic import Job
from tests.report.spans import Rank, ranks_of, requests_of, write_journals


def slow_loader(**options):
    job = Job.healthy(4, 60, noise=0)
    job.work["dataloading"][2, 20:] += 0.05
    return list(ranks_of(job, steps_per_request=10, **options))


def write_lines(path, ranks):
    path.write_text("".join(otlp_json.dumps(request) + "\n" for request in requests_of(ranks)))
    return path


@pytest.fixture
def as_json(capsys):
    def read(path, **options):
        report(path, as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return read


def named(document):
    return [(straggler["rank"], straggler["phase"]) for straggler in document["stragglers"]]


def test_the_terminal_gets_the_verdict_first_and_then_the_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("otel_train.views.summary.TRIAL_S", 9)
    report(write_journals(tmp_path, slow_loader()))

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [
        "Rank 2 on node0 is slow in dataloading: it adds 50.0 ms to each step, from step 20 to 59.",
        "Its dataloading takes 55.0 ms, against 5.0 ms on its peers.",
    ]
    assert (
        "rank host steps dataloading forward backward optimizer_step other gradient_sync" in lines
    )
    assert "2 node0 60 38.3 30.0 55.0 8.0 2.0 4.0" in lines
    assert "Goodput: 64% of 9.24 s went into useful steps." in lines


def test_journals_and_json_lines_give_the_same_document(tmp_path, as_json):
    document = as_json(write_journals(tmp_path / "run", slow_loader()))

    assert as_json(write_lines(tmp_path / "spans.jsonl", slow_loader())) == document
    assert (document["run_id"], document["world_size"], document["iterations"]) == ("run1", 4, 60)
    assert document["status"] == "straggler"
    assert document["findings"] == document["hangs"] == document["notes"] == []
    assert document["phases"]["forward"] == pytest.approx({"mean": 0.03, "share": 0.03 / 0.1373333})
    [straggler] = document["stragglers"]
    assert straggler["excess_seconds_per_step"] == pytest.approx(0.05)
    assert [straggler[key] for key in ("rank", "host", "phase", "first_step", "last_step")] == [
        *(2, "node0", "dataloading", 20, 59)
    ]


def test_a_healthy_run_is_said_to_be(tmp_path, as_json):
    document = as_json(write_journals(tmp_path, ranks_of(Job.healthy())))

    assert document["status"] == "healthy"
    assert document["verdict"] == ["No fault found: no rank holds the others back."]


def test_a_missing_rank_is_named_and_there_is_no_all_clear(tmp_path, as_json):
    document = as_json(write_journals(tmp_path, list(ranks_of(Job.healthy()))[:3]))

    assert (document["status"], document["missing_ranks"]) == ("inconclusive", [3])
    assert document["verdict"] == ["No steps were recorded for rank 3."]


def test_iterations_without_phases_are_no_all_clear(tmp_path, as_json):
    ranks = [Rank(number, 2) for number in range(2)]
    for rank in ranks:
        for step in range(20):
            rank.iteration(step, step, {"other": 1.0})

    document = as_json(write_journals(tmp_path, ranks))

    assert document["status"] == "inconclusive"
    assert "have no phases" in document["verdict"][0]


def test_a_run_without_steps_says_so_in_every_form(tmp_path, as_json, capsys):
    rank = Rank(0, 2)
    rank.span("training_loop", 0, 5)

    document = as_json(write_journals(tmp_path, [rank]))
    report(tmp_path, html=tmp_path / "page.html", baseline=tmp_path)

    assert (document["status"], document["goodput"]) == ("inconclusive", None)
    assert capsys.readouterr().out.startswith("No steps were recorded.")
    assert "No steps were recorded." in (tmp_path / "page.html").read_text()


def test_a_torn_journal_of_a_running_job_is_read_up_to_the_tear(tmp_path, as_json):
    ranks = slow_loader()
    del ranks[0].spans[-1]
    write_journals(tmp_path, ranks)
    [segment] = tmp_path.glob("*rank00001/*.journal")
    segment.write_bytes(segment.read_bytes()[:-20])

    document = as_json(tmp_path)

    assert named(document) == [(2, "dataloading")]
    assert [row["iterations"] for row in document["ranks"]] == [59, 50, 60, 60]
    assert "torn" in document["notes"][0]
    assert document["notes"][1].endswith("of iterations that have not ended, or were lost.")


def test_a_collectors_file_has_other_runs_and_programs_left_out(tmp_path, as_json):
    newest = slow_loader(born=499.0, start=500.0, **{"train.run.id": "newest"})
    older = list(ranks_of(Job.healthy(2, 10)))
    users_own = Rank(0, 4, scope="my.app", **{"train.run.id": "newest"})
    users_own.iteration(0, 500, {"forward": 99.0})
    stranger = Rank(0, 1)
    stranger.requests[0].resource_spans[0].ClearField("resource")
    stranger.span("iteration", 0, 1)

    document = as_json(write_lines(tmp_path / "all.json", [*newest, *older, users_own, stranger]))

    assert (document["run_id"], named(document)) == ("newest", [(2, "dataloading")])
    assert document["notes"] == [
        "The input holds 2 runs; this is the newest, newest.",
        "Left out 3 spans of other programs.",
    ]


def test_an_older_run_can_be_picked_by_its_id(tmp_path, as_json):
    older, newest = (
        slow_loader(),
        slow_loader(born=499.0, start=500.0, **{"train.run.id": "newest"}),
    )
    lines = write_lines(tmp_path / "all.json", [*older, *newest])
    write_journals(tmp_path / "runs" / "run1", older)
    write_journals(tmp_path / "runs" / "newest", newest)

    assert as_json(lines, run_id="run1")["run_id"] == "run1"
    assert as_json(tmp_path / "runs", run_id="run1")["run_id"] == "run1"
    with pytest.raises(Unreadable, match=r"no run 'typo'\. The newest are: 'newest', 'run1'"):
        report(lines, run_id="typo")


def test_a_straggler_of_an_earlier_launch_is_still_named(tmp_path, as_json):
    resumed = Job.healthy(2, 30)
    resumed.first_step = 60
    later = ranks_of(resumed, launch="later", born=100.0, start=101.0)

    document = as_json(write_journals(tmp_path, [*slow_loader(), *later]), html=tmp_path / "p.html")

    assert (document["launches"], document["world_size"], document["iterations"]) == (2, 2, 90)
    assert named(document) == [(2, "dataloading")]


def test_only_other_programs_spans_is_an_error_that_says_so(tmp_path):
    rank = Rank(0, 1, scope="my.app")
    rank.span("GET /", 0, 1)

    with pytest.raises(Unreadable, match="holds 1 span, but none of otel_train's"):
        report(write_lines(tmp_path / "web.jsonl", [rank]))


@pytest.mark.parametrize(("text", "cause"), [("", "is empty"), ("a,b\n1,2\n", "not OTLP JSON")])
def test_an_empty_or_foreign_file_is_an_error_that_says_so(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)

    with pytest.raises(Unreadable, match=cause):
        report(tmp_path / "file")


def test_a_page_that_cannot_be_written_is_an_error_that_says_so(tmp_path):
    with pytest.raises(Unreadable, match="Cannot write the page"):
        report(write_journals(tmp_path, slow_loader()), html=tmp_path)


def test_names_from_spans_stay_text_in_the_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")

    report(write_journals(tmp_path, slow_loader(**{"host.name": "[/b][red]:fire:\x1b[2J\n"})))

    out = capsys.readouterr().out
    assert out.count(r"[/b][red]:fire:\x1b[2J\n") == 5
    assert "\x1b[2J" not in out


def test_progress_goes_to_stderr(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "PROGRESS_EVERY", 600)

    report(write_journals(tmp_path, slow_loader()), as_json=True)

    captured = capsys.readouterr()
    assert captured.err.splitlines()[:2] == ["Read 600 spans", "Read 1,200 spans"]
    assert json.loads(captured.out)["iterations"] == 60


def test_the_baseline_shows_the_phase_that_got_slower_and_not_the_waiting(tmp_path, as_json):
    before, after = Job.healthy(seed=1), Job.healthy(seed=2)
    after.work["optimizer_step"][3] += 0.02
    after.work["forward"] -= 0.01
    after.work["dataloading"][0, 50] += 0.5
    write_journals(tmp_path / "before", ranks_of(before))
    write_journals(tmp_path / "after", ranks_of(after))

    baseline = as_json(tmp_path / "after", baseline=tmp_path / "before")["baseline"]

    assert baseline["slower"] == ["optimizer_step"]
    assert baseline["phases"]["optimizer_step"]["rank"] == 3
    assert "Slower: optimizer_step by 20.0 ms. Faster: forward by 10." in baseline["verdict"]


def test_the_baseline_shows_slower_communication(tmp_path, capsys):
    after = Job.healthy(noise=0)
    after.communication_s += 0.03
    write_journals(tmp_path / "before", ranks_of(Job.healthy(noise=0)))

    report(write_journals(tmp_path / "after", ranks_of(after)), baseline=tmp_path / "before")

    assert "from 104 ms to 134 ms. Slower: gradient_sync by 30.0 ms." in capsys.readouterr().out


def damage(rng, rank):
    """Make one span or resource attribute of the rank wrong, in a way that is still OTLP."""
    resource_spans = rng.choice(rank.requests).resource_spans[0]
    span = rng.choice(resource_spans.scope_spans[0].spans)
    attribute = rng.choice([*span.attributes, *resource_spans.resource.attributes])
    field, value = rng.choice(
        [
            ("string_value", "NaN"),
            ("double_value", float("inf")),
            ("double_value", 2.5),
            ("int_value", -3),
            ("int_value", 2**63 - 1),
            ("bytes_value", b"x"),
        ]
    )
    setattr(attribute.value, field, value)
    field, value = rng.choice(
        [
            ("name", rng.choice(["iteration", "hang", "validation_loop", "checkpoint_save", ""])),
            ("span_id", b"short"),
            ("parent_span_id", span.span_id),
            ("start_time_unix_nano", rng.choice([0, 1, 2**64 - 1])),
            ("end_time_unix_nano", rng.choice([0, 2**63 - 1, 2**64 - 1])),
        ]
    )
    setattr(span, field, value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_damaged_spans_still_give_a_report_without_nan(tmp_path, as_json, seed):
    rng = random.Random(seed)
    ranks = list(ranks_of(Job.healthy(3, 12), steps_per_request=4))
    for _ in range(25):
        damage(rng, rng.choice(ranks))

    document = as_json(write_journals(tmp_path, ranks), html=tmp_path / "p.html", baseline=tmp_path)

    assert document["verdict"]
    assert "nan " not in " ".join(document["verdict"])


def test_the_terminal_shows_where_the_training_thread_is_stuck(tmp_path, capsys):
    frames = "".join(f"  frame {number}\n" for number in range(40))
    stack = f"Thread MainThread:\n{frames}\nThread helper:\n  idle\n"
    rank = Rank(0, 1)
    rank.span("hang", 2, 9, attributes={"train.hang.phase": "forward", "train.hang.stack": stack})

    report(write_journals(tmp_path, [rank]))

    out = capsys.readouterr().out
    assert out.startswith("Rank 0 got stuck in forward.")
    assert ("frame 39" in out, "frame 3\n" in out, "idle" in out) == (True, False, False)


def test_a_narrow_terminal_gets_short_headers_and_whole_numbers(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")

    report(write_journals(tmp_path, slow_loader(**{"host.name": "a-long-name." * 3})))

    lines = [line.split() for line in Text.from_ansi(capsys.readouterr().out).plain.splitlines()]
    assert ["data", "forward", "backward", "optim", "other", "sync"] in [w[3:] for w in lines]
    assert ["60", "38.3", "30.0", "55.0", "8.0", "2.0", "4.0"] in [words[2:] for words in lines]
