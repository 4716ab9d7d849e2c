"""`otel-train report` on the dumps of torch's flight recorder."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from otel_train.cli import main
from otel_train.store import dumps
from tests import jobs
from tests.hangs.test_real_hangs import needs_recorder
from tests.receiver import eventually

REAL = jobs.ROOT.parent / "shared" / "real-gpu" / "hangs"
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="the real dumps are in ../shared")
BROKEN = {"lock_gil_1st": [9, 14], "gpu_error_1st": [12, 14]}


@pytest.fixture
def report(capsys):
    def run(*paths):
        assert main(["report", *map(str, paths), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def blamed(found):
    return [(each["rank"], each["kind"]) for each in found["hangs"]]


@needs_real
@pytest.mark.parametrize("name", BROKEN)
def test_real_dumps_name_their_two_broken_ranks(report, name):
    found = report(REAL / name)
    assert (found["status"], found["world_size"], found["doubts"]) == ("hang", 16, [])
    on_gpu = name == "gpu_error_1st"
    assert [(h["rank"], h["on_gpu"]) for h in found["hangs"]] == [(r, on_gpu) for r in BROKEN[name]]


@needs_real
@pytest.mark.parametrize("name", BROKEN)
def test_missing_real_dumps_never_make_an_innocent_rank_a_culprit(report, name):
    for lost in [*([rank] for rank in range(16)), [13, 15], [*range(8)], [*range(8, 16)]]:
        found = report(*(REAL / name / f"_dump_{r}" for r in range(16) if r not in lost))
        assert {each["rank"] for each in found["hangs"]} <= set(BROKEN[name])
        assert found["hangs"] or lost[1:]
        assert (found["status"], found["missing_ranks"]) == ("hang", lost)


def write(folder, rank):
    c10d = torch._C._distributed_c10d
    for form, data in ("pickle", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json()):
        path = Path(folder, form, f"trace_{rank}{'.json' * (form == 'json')}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def waits():
    return dist.all_reduce(torch.ones(3), async_op=True)


def dumping(rank):
    """Rank 2 never comes to a collective of the world. Then it calls another, in a second group."""
    second = dist.new_group()
    dist.barrier()
    write("sound", rank)
    if rank == 2:
        write("absent", rank)
    else:
        held = waits()
        write("absent", rank)
    held = dist.broadcast(torch.ones(3), 0, group=second, async_op=True) if rank == 2 else held
    write("mismatch", rank)
    Path(f"done-{rank}").touch()
    eventually(Path("never").exists, 120)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with jobs.Job(dumping, 3):
            eventually(lambda: len(list(folder.glob("done-*"))) == 3, 60)
    return folder


@pytest.fixture
def absent(written):
    return Path(shutil.copytree(written / "absent" / "pickle", "dumps"))


@needs_recorder
@pytest.mark.parametrize("form", ["pickle", "json"])
def test_dumps_of_gloo_ranks(report, written, form):
    sound, stuck, mixed = (report(written / s / form) for s in ("sound", "absent", "mismatch"))
    assert (sound["status"], sound["hangs"]) == ("inconclusive", [])
    assert (stuck["status"], blamed(stuck)) == ("hang", [(2, "stuck")])
    assert (stuck["hangs"][0]["operation"], stuck["hangs"][0]["host"]) == ("all_reduce", None)
    assert blamed(mixed) == [(2, "mismatch"), (0, "mismatch")]
    functions = [place["function"] for each in mixed["hangs"] for place in each["code"]]
    assert functions == (["dumping", "waits"] if form == "pickle" else [])


@needs_recorder
def test_the_terminal_the_page_and_the_gate_take_dumps(absent, capsys):
    assert main(["report", str(absent), "--html", "page.html", "--fail-on", "hang"]) == 3
    headline = "Rank 2 got stuck outside any collective, while ranks 0-1 wait in all_reduce."
    assert capsys.readouterr().out.startswith(headline)
    assert headline in Path("page.html").read_text(encoding="utf-8")


@needs_recorder
def test_a_missing_dump_is_blamed_only_if_nothing_else_explains_the_hang(report, written):
    def without(case, lost):
        return report(*(written / case / "pickle" / f"trace_{r}" for r in range(3) if r != lost))

    assert blamed(without("absent", 2)) == [(2, "silent")]
    assert blamed(without("absent", 1)) == [(2, "stuck")]
    assert sorted(blamed(without("mismatch", 1))) == [(0, "mismatch"), (2, "mismatch")]
    assert without("absent", 1)["doubts"] == ["There is no dump of rank 1."]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def changed(**fields):
    return lambda data: pickle.dumps(pickle.loads(data) | fields)


FAULTS = {
    "cut": (lambda data: data[: len(data) // 2], "damaged"),
    "empty": (lambda data: b"", "damaged"),
    "text": (lambda data: b'{"entries": [{"state": 3}]}', "damaged"),
    "huge_memo": (lambda data: b"\x80\x02}r\xff\xff\xff\x3f.", "damaged"),
    "class": (changed(extra=MakesAFolder()), "never unpickle"),
    "oversized": (lambda data: data + bytes(1 << 20), "more than 1 MiB"),
    "recorder_off": (changed(entries=[], pg_status={}), "recorder is off"),
    "no_groups": (changed(pg_config={}), "which ranks"),
}


@needs_recorder
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_dump_is_named_and_the_others_are_read(report, absent, monkeypatch, fault):
    monkeypatch.setattr(dumps, "MOST_BYTES", 1 << 20)
    (spoil, reason), path = FAULTS[fault], absent / "trace_0"
    path.write_bytes(spoil(path.read_bytes()))
    found = report(absent)
    assert (blamed(found), found["missing_ranks"]) == ([(2, "stuck")], [0])
    assert [note for note in found["notes"] if "trace_0" in note and reason in note]
    assert not Path("unpickled").exists()


@needs_recorder
def test_a_rank_is_not_blamed_for_a_damaged_dump(report, absent):
    (absent / "trace_2").write_bytes(b"")
    found = report(absent)
    assert (found["status"], found["hangs"]) == ("hang", [])
    assert "no readable dump of rank 2" in found["verdict"][0]


@needs_recorder
@pytest.mark.slow
def test_changed_bytes_never_crash_the_report(report, absent):
    rng, sound = random.Random(0), (absent / "trace_0").read_bytes()
    for _ in range(150):
        data = bytearray(sound)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (absent / "trace_0").write_bytes(data)
        assert report(absent)["status"] == "hang"


def test_a_folder_without_a_readable_dump_is_an_error(capsys):
    Path("trace_0").write_bytes(pickle.dumps({"entries": MakesAFolder()}))
    assert main(["report", "."]) == 1
    assert "never unpickle" in capsys.readouterr().err


def nccl_dump(rank, pending, last_ended):
    """Ranks 0 and 1 share the groups 1 and 2. Only the unfinished entries are there."""
    entries = [
        {"profiling_name": "nccl:all_reduce", "process_group": [str(group), ""], "pg_id": group}
        | {"collective_seq_id": number, "state": state, "retired": retired}
        for group, number, state, retired in pending
    ]
    config = {str(group): {"ranks": "[0, 1]"} for group in range(3)}
    status = {str(group): {"last_completed_collective": n} for group, n in enumerate(last_ended)}
    content = {"pg_config": config, "pg_status": status, "entries": entries}
    Path(f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(content))


@pytest.mark.parametrize(
    ("peer", "last_ended", "culprits"),
    [
        ((2, 8, "scheduled", False), [1, 5, 7], [1]),  # Only its status shows that it went on.
        ((1, 5, "started", True), [1, 4, 7], [1]),  # It has timed out.
        ((1, 5, "scheduled", False), [1, 4, 7], []),
    ],
)
def test_a_gpu_that_its_peer_has_left_behind(report, peer, last_ended, culprits):
    nccl_dump(0, [peer], last_ended)
    nccl_dump(1, [(1, 5, "scheduled", False)], [1, 4, 7])
    found = report(".")
    assert found["status"] == "hang"
    assert [(each["rank"], each["on_gpu"]) for each in found["hangs"]] == [
        (rank, True) for rank in culprits
    ]
