"""Alerts, on a real webhook receiver and in wandb's offline files."""

import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import wandb

import otel_train as ot
from otel_train.base.settings import SettingError
from otel_train.export import webhook
from otel_train.export.wandb import verdict
from otel_train.views import live, snapshot
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.hangs.running import AT, for_ever, report_when, train
from tests.receiver import eventually, free_port
from tests.starts import running as starts
from tests.wandb_files import offline_runs

SECRET = "/hooks/T0AB/kz3Vq8pLm2XwR7nd"
NOT_BEGUN = "Training has not begun, as a rank still waits for others."


@pytest.fixture
def chat():
    """A receiver. `answers` has the statuses of its next answers; None is no answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append(json.loads(body))
            server.calls.append((self.path, dict(self.headers)))
            if (status := server.answers.pop(0) if server.answers else 200) is None:
                closing.wait()
                return
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *args):
            pass

    closing, server = threading.Event(), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.calls, server.answers = [], [], []
    server.url = f"http://127.0.0.1:{server.server_port}{SECRET}"
    server.env = {"OTEL_TRAIN_NOTIFY_URL": server.url}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    closing.set()
    server.shutdown()
    server.server_close()


def told(chat):
    return [(post["kind"], post["ranks"]) for post in chat.posts]


def statuses(run):
    return [each["otel_train/status"] for each in run.summaries if "otel_train/status" in each]


def fail(error):
    with pytest.raises(type(error)), ot.training_loop():
        for step in ot.iterations(range(5)):
            if step == 3:
                raise error
    ot.shutdown()


# Stragglers and wasted training


@ot.instrument(log_every=10)
def straggles(rank):
    net = Net(0.002)
    model = torch.nn.parallel.DistributedDataParallel(net)
    if rank == 0:
        wandb.init()
    for step, x in enumerate(batches(60)):
        with ot.dataloading():
            time.sleep(0.04 * rank)
        net.update(model(x + rank).mean())
        if rank == 0:
            wandb.log({"loss": step}, step=step)
    if rank == 0:
        wandb.finish()
    dist.barrier()


@pytest.mark.slow
def test_a_straggler_is_in_the_summary_and_is_told_once(chat):
    jobs.run(straggles, 2, env=chat.env)
    [run] = offline_runs()
    assert run.summary["otel_train/status"] == "straggler"
    assert re.match(r"Rank 1 on \S+ is slow in dataloading", run.summary["otel_train/verdict"])
    assert statuses(run).count("straggler") > 1, "the summary was not live"
    [alert], [post] = run.alerts, chat.posts
    assert (alert.title, alert.level) == ("otel_train: straggler, rank 1", "WARN")
    assert (post["status"], post["ranks"]) == ("straggler", [1])
    assert post["text"].replace("\u200b", "").startswith(f"{post['run_id']}: {post['headline']}\n")
    assert run.values("loss") == list(range(60))

    row = run.having("profiler/data_loading_time_max")[-1]
    assert row["profiler/data_loading_time_max"] >= 0.04
    assert row["profiler/data_loading_time"] < 0.8 * row["profiler/data_loading_time_max"]
    table = json.loads(run.file("otel_train/modules"))
    assert table["columns"] == ["module", "calls", "forward_seconds", "backward_seconds"]
    assert any("Net" in row[0] for row in table["data"])
    assert "is slow in dataloading" in run.file("otel_train/report")


def learns_nothing(rank):
    wandb.init()
    model = torch.nn.Linear(4, 4)

    @ot.instrument(log_every=20)
    def loop():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for _ in range(400):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    loop()
    wandb.finish()


def test_wasted_training_is_told_once(chat):
    jobs.run(learns_nothing, env=chat.env)
    [run] = offline_runs()
    assert [each.title for each in run.alerts] == ["otel_train: not_learning"]
    assert [post["kind"] for post in chat.posts] == ["not_learning"]
    assert run.summary["otel_train/status"] == "finding"


def has_a_nan(rank, scaled):
    if rank == 0:
        wandb.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)

    @ot.instrument(log_every=10)
    def loop():
        for step in range(60):
            x = torch.randn(2, 4) * (torch.nan if (rank, step) == (1, 19) else 1)
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    loop()
    wandb.finish()
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_loss_is_told_once_unless_a_scaler_skips_its_step(chat, scaled):
    jobs.run(has_a_nan, 2, scaled, env=chat.env)
    [run] = offline_runs()
    assert told(chat) == ([] if scaled else [("nonfinite_loss", [1])])
    assert [each.title for each in run.alerts] == ([] if scaled else ["otel_train: nonfinite_loss"])


def has_a_nan_that_passes_and_one_that_stays(rank):
    if rank == 0:
        wandb.init()
    live.CPU_SHARES = (math.inf, math.inf)  # Each window is judged.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @ot.instrument(log_every=10)
    def loop():
        for step in range(160):
            x = torch.randn(2, 4) * (torch.nan if (rank, step) == (1, 95) else 1)
            # Some of these are a window's last step, where they have not yet passed.
            passing = torch.nan if rank == 0 and step in (12, 29, 30, 49, 50, 69) else 0
            (model(x).square().mean() + passing).backward()
            optimizer.step()
            optimizer.zero_grad()

    loop()
    wandb.finish()
    dist.barrier()


@pytest.mark.slow
def test_a_nan_that_stays_is_told_although_one_that_passed_was(chat):
    jobs.run(has_a_nan_that_passes_and_one_that_stays, 2, env=chat.env)
    [run] = offline_runs()
    assert told(chat) == [("nonfinite_loss", [0]), ("nonfinite_loss", [1])]
    first, second = (each.text for each in run.alerts)
    assert "at step 12 on rank 0." in first and "at step 95 on rank 1." in second
    assert "Other ranks had it from step 96." in second


def mixes(rank, names, large):
    snapshot.MOST_SPAN_BYTES *= not large
    ot.init(wandb=True, log_every=10, endpoint="none")
    for step in ot.iterations(range(30)):
        ot.log(dataset=names[step >= 10], tokens=8)
    ot.shutdown()


def test_a_sound_run_has_a_plain_view_and_no_alert(chat):
    jobs.run(mixes, 1, ("web", "web"), False, env=chat.env)
    [run] = offline_runs()
    assert (run.alerts, chat.posts) == ([], [])
    assert list(run.config["otel_train"]) == ["run_id"]
    hidden = {each.name for each in run.metrics if each.options.hidden}
    keys = {key for row in run.rows for key in row}
    assert hidden == {k for k in keys if k.startswith("host/") or k.endswith("/web")} != set()
    assert not [key for key in keys if key.startswith("table_") or key.endswith("_time_max")]
    assert "leaves out the spans" not in run.file("otel_train/report")


def test_a_second_dataset_gets_charts_and_a_large_run_a_page_without_spans():
    jobs.run(mixes, 1, ("web", "code"), True)
    [run] = offline_runs()
    definitions = [each for each in run.metrics if each.name == "data_stats_count_acc/web"]
    assert [each.options.hidden for each in definitions] == [True, False]
    assert [row["iteration"] for row in run.having("table_data_stats/html.path")] == [20, 30]
    assert "leaves out the spans" in run.file("otel_train/report")


def ends_on_a_stalled_disk(rank):
    verdict.REPORT_S, snapshot.read = 0.1, lambda *args, **options: for_ever()
    mixes(rank, ("web", "web"), False)


def test_a_report_that_takes_too_long_leaves_the_live_verdict():
    jobs.run(ends_on_a_stalled_disk)
    [run] = offline_runs()
    assert run.finished
    assert "otel_train/verdict" in run.summary
    assert "otel_train/report" not in run.summary


# Hangs and failures


def hangs_for_a_while(rank):
    def each(step):
        if (rank, step) == (1, AT):
            eventually(Path("go on").exists, 90)

    if rank == 0:
        # wandb writes its file only at the end.
        alert = (run := wandb.init()).alert
        run.alert = lambda *args: (alert(*args), Path("in wandb").touch())
    ot.instrument(hang_timeout=2)(train)(each, 3 * AT)
    dist.barrier()
    wandb.finish()


@pytest.mark.slow
def test_a_hang_is_told_once_while_it_lasts(chat):
    with jobs.Job(hangs_for_a_while, 2, env=chat.env) as job:
        eventually(lambda: chat.posts, 90)
        eventually(Path("in wandb").exists, 90)
        Path("go on").touch()
        assert job.wait() == [0, 0], job.output()
    assert told(chat) == [("hang", [1])]
    [run] = offline_runs()
    [alert] = run.alerts
    assert (alert.title, alert.level) == (f"otel_train: hang at step {AT}", "ERROR")
    assert alert.text.startswith("Rank 1 got stuck")
    assert "hang" in statuses(run)


def hangs_alone(rank):
    ot.instrument(hang_timeout=1, exit_on_hang=True)(train)(lambda step: step == AT and for_ever())


@pytest.mark.slow
def test_a_hang_is_posted_before_the_rank_exits(chat):
    with jobs.Job(hangs_alone, env=chat.env) as job:
        assert job.wait() == [124]
    assert told(chat) == [("hang", [0])]


def ends(rank, how):
    def each(step):
        if step == AT and (rank == 1 or how == "all raise"):
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bad batch")

    if rank == 0 and how == "raises":
        wandb.init()
    try:
        ot.instrument(train)(each)
    finally:
        ot.shutdown()
        wandb.teardown()


@pytest.mark.parametrize("how", ["raises", "killed", "all raise"])
def test_a_failure_is_told_once_and_names_the_first_rank(chat, how):
    with jobs.Job(ends, 3, how, env=chat.env) as job:
        assert all(job.wait())
    assert "internal error" not in "".join(map(job.output, range(3)))
    [post] = chat.posts
    assert post["status"] == "failure"
    assert how == "all raise" or post["ranks"] == [1], post
    assert how == "killed" or "ValueError: a bad batch" in post["text"]
    if how == "raises":
        [run] = offline_runs()
        assert [each.text[:13] for each in run.alerts] == ["Rank 1 failed"]
        assert run.summary["otel_train/status"] == "failure"


SCRIPT = """
    import os, signal, sys, time, torch, torch.distributed as dist

    model = torch.nn.Linear(4, 4)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        import wandb
        wandb.init()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(200):
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        time.sleep(0.02)
        if step == 100 and os.environ.get("RANK") != "0":
            os.kill(os.getpid(), signal.SIGKILL) if "RANK" in os.environ else sys.exit(3)
"""


@pytest.mark.slow
def test_the_launcher_tells_of_a_killed_rank(chat):
    launcher = ["-m", "otel_train", "run", *jobs.torchrun(2)]
    done = jobs.script(SCRIPT, launcher=launcher, env=chat.env)
    assert told(chat) == [("failure", [1])], done.stderr
    assert "internal error" not in done.stderr


@pytest.mark.slow
def test_an_exit_status_reaches_wandb_and_the_webhook_once(chat):
    launcher = ["-m", "otel_train", "run", "env", sys.executable]
    done = jobs.script(SCRIPT, launcher=launcher, env=chat.env)
    [run] = offline_runs()
    assert (done.returncode, told(chat)) == (3, [("failure", [0])]), done.stderr
    assert (run.summary["otel_train/status"], len(run.alerts)) == ("failure", 1)


def fails_inside_the_wandb_run(rank):
    with pytest.raises(ValueError, match="x"), wandb.init():
        for _ in ot.iterations(range(30)):
            pass
        raise ValueError("x")


def test_a_wandb_run_that_ends_amid_an_exception_is_not_called_healthy():
    jobs.run(fails_inside_the_wandb_run)
    [run] = offline_runs()
    assert run.summary["otel_train/status"] == "failure"
    assert [each.text for each in run.alerts] == [
        "The job failed.\nRank 0 ended with ValueError: x"
    ]


def test_ctrl_c_is_no_alert(chat):
    ot.init(notify_url=chat.url)
    fail(KeyboardInterrupt())
    assert chat.posts == []


@pytest.mark.slow
def test_a_job_still_dies_of_ctrl_c(chat):
    text = """
        import otel_train as ot, wandb

        wandb.init()
        for _ in ot.iterations(range(3)):
            raise KeyboardInterrupt
    """
    done = jobs.script(text, env=chat.env)
    [run] = offline_runs()
    assert (done.returncode, chat.posts, run.alerts) == (-signal.SIGINT, [], [])
    assert run.summary["otel_train/verdict"] == "The job was interrupted."


# The webhook


def test_the_users_text_makes_no_mention_and_no_link(chat):
    message = "<!channel> @here ~town <@U1> [x](https://a.example/b) www.a.example & more"
    ot.init(notify_url=chat.url, run_name="@all")
    fail(ValueError(message))
    [post] = chat.posts
    assert message in post["evidence"]
    assert "&amp; more" in post["text"]
    assert not re.search(r"[<>]|[@~]\w|&lt;[!@]|\]\(|://|\.example", post["text"])


def test_the_url_is_nowhere_but_in_the_request(chat, caplog):
    caplog.set_level(logging.DEBUG)
    chat.answers = [404]
    ot.init(notify_url=chat.url.replace("//", "//me:pass%40word@"))
    fail(OSError(f"cannot reach {chat.url} with url: {SECRET}"))
    [(path, headers)] = chat.calls
    assert (path, headers["Authorization"]) == (SECRET, "Basic bWU6cGFzc0B3b3Jk")
    assert "notify_url has not taken an alert (HTTP 404)" in caplog.text
    stored = [each.read_bytes().decode("latin-1") for each in Path().rglob("*") if each.is_file()]
    everything = [caplog.text, repr(jobs.recorded().spans), repr(chat.posts), *stored]
    assert "cannot reach" in everything[1]
    assert not [each for each in everything if SECRET[-16:] in each]


def test_a_wrong_url_is_not_shown():
    with pytest.raises(SettingError, match=r"^notify_url must be a URL") as error:
        ot.init(notify_url=f"chat.example{SECRET}")
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(("answers", "calls"), [([503], 2), ([500], 1), ([302], 1)])
def test_only_an_alert_that_has_not_arrived_is_posted_again(chat, monkeypatch, answers, calls):
    monkeypatch.setattr(webhook, "RETRY_S", 0.01)
    chat.answers, hook = answers, webhook.Webhook(chat.url)
    for name in ("first", "first", "second"):
        hook.put(webhook.Post(json.dumps(name).encode(), Path("alerts", name)))
    eventually(lambda: "second" in chat.posts)
    hook.close()
    assert chat.posts == ["first"] * calls + ["second"]


@pytest.mark.parametrize("receiver", ["mute", "dead"])
def test_a_receiver_that_does_not_answer_is_given_up(chat, monkeypatch, warned, receiver):
    monkeypatch.setattr(webhook, "EXIT_S", 0.5)
    monkeypatch.setattr(webhook._send, "__defaults__", (600,))
    chat.answers = [None]
    ot.init(notify_url=chat.url if receiver == "mute" else f"http://127.0.0.1:{free_port()}/x")
    fail(ValueError("x"))
    assert [each.rpartition(" (")[0] for each in warned()] == [
        "otel_train: notify_url has not taken an alert"
    ]


def joins_late(rank):
    ot.init(hang_timeout=1)
    with ot.training_loop():
        if rank:
            for_ever()
        dist.init_process_group("gloo")


@pytest.mark.slow
def test_a_wait_for_ranks_that_we_cannot_see_is_told_with_a_doubt(chat):
    with jobs.Job(joins_late, 2, group=False, env=chat.env):
        [post] = eventually(lambda: chat.posts, 60)
    assert (post["status"], post["headline"], post["ranks"]) == ("inconclusive", NOT_BEGUN, [])
    assert "init_process_group" in post["evidence"]


def never_joins(rank):
    ot.init(hang_timeout=0.3)
    with ot.training_loop(), ot.dataloading():
        for_ever()


@pytest.mark.slow
def test_a_hang_without_a_store_is_told_by_one_rank(chat):
    with jobs.Job(never_joins, 2, group=False, env=chat.env):
        [post] = eventually(lambda: chat.posts, 60)
    assert (post["status"], post["headline"], post["ranks"]) == ("hang", "The job hangs.", [])
    assert "dataloading" in post["evidence"]


# Start-ups

JOIN = "torch.distributed.init_process_group('gloo')"
LOAD = """
import time
def load():
    while not os.path.exists("go"):
        time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("stuck", "before"), [(0, ""), (1, ""), (1, JOIN)])
def test_a_stuck_start_up_is_told_once_and_names_its_rank(chat, stuck, before):
    text = f"""{LOAD}
if os.environ["RANK"] == "0":
    import wandb
    alert = (run := wandb.init()).alert
    run.alert = lambda *args: (alert(*args), open("in wandb", "w").close())
{before}
if os.environ["RANK"] == "{stuck}":
    load()
{"torch.distributed.barrier()" if before else JOIN}
train()
if os.environ["RANK"] == "0":
    wandb.finish()
"""
    with starts.job(text, 3, chat.env | {"OTEL_TRAIN_HANG_TIMEOUT": "3"}) as job:
        eventually(lambda: chat.posts and Path("in wandb").exists(), 90)
        time.sleep(4)
        Path("go").touch()
        assert job.wait() == [0, 0, 0], job.output()
    assert told(chat) == [("hang", [stuck])]
    assert "load" in chat.posts[0]["code"]
    assert chat.posts[0]["text"].endswith(", in load"), "the stack is missing"
    [run] = offline_runs()
    assert [each.text[:28] for each in run.alerts] == [f"Rank {stuck} got stuck in start-up"]
    assert statuses(run)[0] == "hang" != statuses(run)[-1]


@pytest.mark.slow
def test_a_start_up_that_is_stuck_before_torch_is_told_and_stays_a_hang(chat):
    starts.write(f"import os{LOAD}load()", loop=False)
    command = [sys.executable, *starts.RUN, "train.py"]
    env = os.environ | chat.env | {"OTEL_TRAIN_HANG_TIMEOUT": "0.3", "PYTHONPATH": str(jobs.ROOT)}
    with subprocess.Popen(command, env=env) as process:
        try:
            eventually(lambda: chat.posts, 60)
            time.sleep(2)
            assert report_when(lambda report: True)["status"] == "hang"
        finally:
            Path("go").touch()
    assert (process.returncode, told(chat)) == (0, [("hang", [0])])
    assert not Path("otel_runs").exists(), "a script that has not trained has left a run"


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", JOIN])
def test_a_long_start_up_is_no_alert(chat, before):
    wait = "torch.distributed.barrier()" if before else JOIN
    text = f"{starts.WORKS}\n{before}\nif os.environ['RANK'] == '1': tokenize()\n{wait}\ntrain()"
    with starts.job(text, 2, chat.env | starts.SHORT_TIMEOUT) as job:
        report_when(lambda report: "still starting, at tokenize" in report["verdict"][0])
        time.sleep(4)
        Path("go").touch()
        assert job.wait() == [0, 0]
    assert chat.posts == []


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", JOIN])
def test_a_long_start_up_on_another_disk_is_not_called_a_hang(chat, before):
    text = f"""{starts.WORKS}
{before}
if os.environ["RANK"] == "1":
    tokenize()
{"torch.distributed.barrier()" if before else JOIN}
train()
"""
    starts.write(text)
    with jobs.Job(on_a_disk_of_its_own, 2, group=False, env=chat.env | starts.SHORT_TIMEOUT) as job:
        eventually(lambda: chat.posts, 60)
        Path("go").touch()
        assert job.wait() == [0, 0]
    [post] = chat.posts
    assert (post["status"], post["headline"], post["ranks"]) == ("inconclusive", NOT_BEGUN, [])


def on_a_disk_of_its_own(rank):
    os.environ["OTEL_TRAIN_DIR"] = f"disk{rank}"
    starts.forked(rank, "train.py")
