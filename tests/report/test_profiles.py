"""`report` on traces of torch.profiler: generated ones, real ones from CPUs, and real GPUs'.

No real GPU's trace here has a straggler, a costly sync or a CUDA graph that hides its kernels.
"""

import gzip
import json
import os
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from otel_train.cli import main
from otel_train.diagnose.profiles.profile import summarize
from otel_train.store import profiles
from tests.diagnose.synthetic import Job
from tests.report.spans import ranks_of, write_journals
from tests.report.traces import FP32, LOADER, NCCL, Trace, busy

REAL = Path(
    os.environ.get("REAL_GPU_PROFILES", Path(__file__).parents[3] / "shared/real-gpu/profiles")
)
TIMES = ("total", "compute", "exposed_communication", "idle")


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *options):
        path = source.write(tmp_path / "trace.json") if isinstance(source, Trace) else source
        assert main(["report", str(path), "--json", *map(str, options)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def kinds(document):
    return [each["kind"] for each in document["findings"]]


def milliseconds(document, *names):
    return [1e3 * document["profiles"][0]["gpu"][f"{name}_seconds"] for name in names]


@pytest.mark.parametrize(("name", "old"), [("trace.json", False), ("packed.gz", True)])
def test_the_time_is_split_by_what_hides_what(report, name, old):
    trace = Trace()
    trace.add("kernel", "queued before the profile", -3000, 2000, correlation=900)
    trace.launch(-100, 0, 4000)
    trace.launch(10, 3000, 3000, "record_param_comms", NCCL)
    trace.launch(20, 5500, 1500, "aten::copy_", "Memcpy HtoD", "gpu_memcpy")
    trace.add("kernel", "without a launch", 7500, 500, correlation=901)
    trace.launch(8900, 9000, 1000, "aten::zero_", "Memset", "gpu_memset")
    document = report(trace.write(Path(name), old=old))
    assert milliseconds(document, *TIMES, "exposed_copy") == pytest.approx([10, 5.5, 2, 1.5, 1])
    first = document["profiles"][0]["operators"][0]
    assert (first["name"], first["calls"], first["seconds"]) == ("aten::mm", 1, 0.004)


def test_a_backward_kernel_has_the_module_and_code_of_its_forward(report):
    trace = Trace()
    trace.add("python_function", "nn.Module: Linear_3", 0, 50)
    trace.add("python_function", "model.py(12): forward", 1, 40)
    trace.add("python_function", "torch/nn/functional.py(99): linear", 2, 30)
    trace.launch(3, 10, 100, **{"Sequence number": 5, "Fwd thread id": 0})
    trace.launch(
        60, 110, 300, "MmBackward0", thread=2, **{"Sequence number": 5, "Fwd thread id": 1}
    )
    first = report(trace)["profiles"][0]["operators"][0]
    assert (first["name"], first["module"]) == ("MmBackward0", "Linear_3")
    assert first["code"] == {"file": "model.py", "line": 12, "function": "forward"}


def test_no_fault_is_not_an_all_clear_and_names_the_costs(report):
    document = report(busy())
    assert (document["status"], kinds(document), document["iterations"]) == ("inconclusive", [], 4)
    assert "aten::mm (100%)" in document["verdict"][-1]


def test_fp32_is_found_on_a_gpu_that_could_do_better(report):
    trace = busy(name=FP32)
    assert kinds(report(trace)) == ["full_precision"]
    assert main(["report", "trace.json", "--json", "--fail-on", "full_precision"]) == 3
    trace.header["deviceProperties"][0]["computeMajor"] = 6
    assert main(["report", str(trace.write(Path("old.json"))), "--fail-on", "full_precision"]) == 0


def with_gaps(fill):
    """Each step of 10 ms has a kernel of 4 ms, and then a gap in which the host does `fill`."""
    trace = Trace()
    for step in range(4):
        trace.step(step, start := step * 10_000, 10_000)
        trace.launch(start + 1, start + 10, 4000)
        fill(trace, start)
    return trace


@pytest.mark.parametrize(("thread", "kind"), [(1, "input_bound"), (2, "gpu_idle")])
def test_only_the_training_threads_loader_explains_a_gap(report, thread, kind):
    trace = with_gaps(lambda t, at: t.add("user_annotation", LOADER, at + 100, 9800, thread))
    assert kinds(report(trace)) == [kind]


@pytest.mark.parametrize(("waited_us", "idle_ms"), [(3900, 11.7), (10, 0.03)])
def test_a_sync_costs_the_idle_time_that_it_could_have_saved(report, waited_us, idle_ms):
    def fill(trace, at):
        trace.add("python_function", "train.py(30): log_loss", at + 50, 9000)
        trace.add("cpu_op", "aten::item", at + 4015 - waited_us, waited_us + 10)
        trace.add("cuda_runtime", "cudaStreamSynchronize", at + 4020 - waited_us, waited_us)

    document = report(with_gaps(fill))
    [sync], [finding] = document["profiles"][0]["syncs"], document["findings"]
    assert (sync["operator"], sync["calls"], sync["code"]["line"]) == ("aten::item", 4, 30)
    assert 1e3 * sync["idle_seconds"] == pytest.approx(idle_ms)
    assert (finding["kind"], finding["code"][0]["function"]) == ("gpu_idle", "log_loss")
    assert ("sync" in finding["summary"]) == (waited_us > 1000)


def test_kernels_that_a_graph_hides_are_not_idle_time(report):
    document = report(
        with_gaps(lambda t, at: t.add("cuda_runtime", "cudaGraphLaunch", at + 20, 9, correlation=0))
    )
    assert milliseconds(document, "idle", "hidden") == pytest.approx([0, 18])
    assert kinds(document) == [] and "graphs" in document["doubts"][0]


def write_ranks(late_by_step, world_size=3):
    """In each step one rank's kernel takes 4 ms longer, and the others wait in a collective."""
    for rank in range(3):
        trace = Trace(rank, world_size)
        for step, late in enumerate(late_by_step):
            trace.step(step, start := step * 10_000, 10_000)
            trace.launch(start + 1, start + 10, work := 9500 if rank == late else 5500)
            trace.launch(start + 9, start + 10 + work, 10_000 - work, "record_param_comms", NCCL)
        trace.write(Path(f"ranks/host_{77 - rank}.pt.trace.json"))
    return Path("ranks")


def test_a_rank_that_is_late_in_every_step_is_named(report):
    document = report(write_ranks([0, 2, 2, 2]))
    [slow] = document["stragglers"]
    assert (document["status"], slow["rank"], slow["phase"]) == ("straggler", 2, "compute")
    assert (slow["seconds_per_step"], kinds(document)) == (pytest.approx(0.004), [])


@pytest.mark.parametrize(("late", "world_size"), [([2, 2, 1, 2], 3), ([2], 3), ([2] * 4, 4)])
def test_no_rank_is_blamed_on_less_evidence(report, late, world_size):
    document = report(write_ranks(late, world_size))
    assert document["stragglers"] == []
    assert any(each.startswith("Rank 2 waits least") for each in document["verdict"])


def test_a_damaged_trace_among_others_is_a_doubt(report):
    (write_ranks([2] * 4) / "host_76.pt.trace.json").write_bytes(b"")
    document = report("ranks")
    assert (document["missing_ranks"], document["stragglers"]) == ([1], [])
    assert document["doubts"] and "is empty" in document["notes"][0]


@pytest.mark.parametrize(
    ("kernel_us", "found"), [(12_000, ["regression"]), (10_200, []), (8000, [])]
)
def test_a_baseline_is_compared_by_operator(report, kernel_us, found):
    document = report(busy(kernel_us, steps=6), "--baseline", busy().write(Path("before.json")))
    [change] = document["baseline"]["operators"]
    assert (change["before"], change["after"]) == pytest.approx((0.01, kernel_us / 1e6))
    assert kinds(document) == found
    status = main(["report", "trace.json", "--baseline", "before.json", "--fail-on", "regression"])
    assert status == (3 if found else 0)


def test_a_run_shows_its_newest_profile_beside_its_own_verdict(report, capsys):
    write_journals(run := Path("run"), ranks_of(Job.healthy(1, 40)))
    plain = report(run)
    assert main(["report", "run", "--baseline", str(busy().write(Path("before.json")))]) == 1
    assert "only with a profile" in capsys.readouterr().err
    busy(name=FP32, steps=3).write(run / "profiles/100/rank-0.pt.trace.json.gz")
    busy().write(run / "profiles/20/rank-0.pt.trace.json.gz")
    document = report(run)
    assert (plain["profiles"], document["verdict"]) == ([], plain["verdict"])
    assert [each["steps"] for each in document["profiles"]] == [3]
    assert [each["kind"] for each in document["profile_findings"]] == ["full_precision"]
    assert report(run, "--baseline", "before.json")["baseline"]["operators"]
    assert kinds(report(run / "profiles/100")) == ["full_precision"]
    (run / "profiles/100/rank-0.pt.trace.json.gz").write_bytes(b"")
    assert report(run)["notes"][-1].startswith("Left out the run's profile")


def test_the_terminal_and_the_page_show_names_as_text(report, capsys):
    busy(name="<img src=x>[red]\x1b").write(Path("trace.json"))
    assert main(["report", "trace.json", "--html", "page.html"]) == 0
    assert "<img src=x>[red]\\x1b" in capsys.readouterr().out
    assert "&lt;img src=x&gt;" in Path("page.html").read_text()


TEXT = busy().text().encode()
BAD = {
    "is cut off": TEXT[:-200],
    "is cut off. It": gzip.compress(TEXT)[:-60],
    "is empty": b"",
    "is not valid JSON": TEXT.replace(b'"ph"', b"ph"),
    "of another tool": b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "a", "ts": 1}]}',
    "without operators or kernels": Trace().text().encode(),
    "GB of JSON": TEXT + b" " * 200_000,
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_one_line_with_its_cause(report, capsys, monkeypatch, cause):
    monkeypatch.setattr(profiles, "MOST_BYTES", 100_000)
    Path("a.pt.trace.json").write_bytes(BAD[cause])
    assert main(["report", "a.pt.trace.json"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and "a.pt.trace.json" in line


def test_flaws_that_torch_has_written_do_not_stop_the_reading(report):
    trace = busy(name="NAME")
    trace.events += [{"ph": "X", "cat": "kernel", "name": "no times"}, 7]
    data = trace.text().encode().replace(b"NAME", b"\xff\x01")
    data = data.replace(b'"args": {}', b'"args": {"GB/s": inf, "Addr": 18446744073709551615}')
    Path("flawed.json").write_bytes(b"\xef\xbb\xbf" + data)
    assert milliseconds(report("flawed.json"), "compute") == pytest.approx([40])


def test_a_real_trace_of_a_cpu_names_modules_and_functions(report):
    def augment():
        time.sleep(0.02)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    with profile(activities=[ProfilerActivity.CPU], with_stack=True) as profiler:
        augment()
        model(torch.ones(4, 8)).sum().backward()
    profiler.export_chrome_trace("real.json")
    [own] = report("real.json")["profiles"]
    by_name = {each["name"]: each for each in own["operators"]}
    assert own["gpu"] is None and by_name["aten::addmm"]["calls"] == 1
    assert by_name["aten::tanh_backward"]["module"] == "Sequential_0/Tanh_0"
    summary = summarize(profiles.read_trace(Path("real.json")))
    assert {frame.function: s for frame, s in summary.functions.items()}["augment"] >= 0.019


real = pytest.mark.skipif(
    not REAL.is_dir(), reason="needs the public traces of real GPUs; set REAL_GPU_PROFILES"
)
KNOWN = {
    "h100-bert": ((3.908, 0.307, 0, 3.598), ["gpu_idle"], ("aten::addmm", 26, 0.1976)),
    "mi300-bert": ((3.496, 0.388, 0, 3.105), ["gpu_idle"], ("aten::addmm", 26, 0.1741)),
    "h100-qwen": ((34.892, 31.903, 0, 2.987), [], ("aten::mul", 220, 6.753)),
    "graph-replay": ((10.743, 10.675, 0, 0.025), [], None),
    "mi210-no-operators": ((5.980, 5.343, 0, 0.636), [], None),
    "mi300-triton": ((12.549, 12.549, 0, 0), [], ("aten::mm", 7, 8.030)),
    "mi300-resnet-ddp": ((56.518, 19.562, 35.088, 0.284), ["communication_bound"], None),
    "v100-ddp-busy": ((480.029, 468.761, 0, 7.567), ["full_precision"], None),
    "a100-ddp-idle": ((660.551, 116.047, 39.529, 503.051), ["gpu_idle"], None),
    "a100-graphs-and-syncs": ((1229.072, 211.478, 185.300, 790.654), ["gpu_idle"], None),
    "v100-resnet-0-workers": (
        (996.477, 592.066, 0, 392.919),
        ["input_bound", "full_precision"],
        None,
    ),
    "v100-resnet-4-workers": ((801.550, 595.454, 0, 187.137), ["full_precision"], None),
}


@real
@pytest.mark.parametrize("name", KNOWN)
def test_a_real_gpus_trace_gives_its_known_answers(report, name):
    (times, found, top), document = KNOWN[name], report(REAL / f"{name}.json.gz")
    # The known times have three decimals.
    assert milliseconds(document, *TIMES) == pytest.approx(times, rel=0.01, abs=0.0005)
    assert kinds(document) == found
    if top:
        first = document["profiles"][0]["operators"][0]
        assert (first["name"], first["calls"]) == top[:2]
        assert 1e3 * first["seconds"] == pytest.approx(top[2], rel=0.01)


@real
def test_real_traces_of_eight_ranks_and_of_a_host(report):
    document = report(REAL / "dlrm-8-ranks")
    said = "Rank 7 waits least in collectives (1.6 ms), and rank 1 most (11.1 ms)."
    assert said in document["verdict"] and document["stragglers"] == []
    [host] = report(REAL / "cpu-only.json.gz")["profiles"]
    assert (host["gpu"], host["operators"][0]["name"]) == (None, "aten::copy_")
