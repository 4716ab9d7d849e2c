"""A statement about several ranks, or about installed code, names the right place."""

import pytest

from otel_train.diagnose.failures.death_words import Words
from otel_train.diagnose.failures.failure import SIGNAL, RankFailure
from otel_train.diagnose.failures.progress import Progress
from otel_train.sensors import places


@pytest.mark.parametrize(
    ("phases", "place"),
    [
        (["dataloading"], "It was in dataloading."),
        (["forward", "forward"], "They were in forward."),
        (["dataloading", "gradient_sync"], "Rank 0 was in dataloading."),
    ],
)
def test_one_ranks_place_is_not_given_for_the_others(phases, place):
    group = [RankFailure(r, 5, "SIGINT", SIGNAL, phase=each) for r, each in enumerate(phases)]
    progress = {each.rank: Progress("vm", 4) for each in group}
    assert Words(group, group[0], progress, None, [], False).statement().code == place


def test_the_demo_is_the_users_code_when_it_is_installed(monkeypatch):
    package = "/env/lib/python3.11/site-packages/otel_train/"
    monkeypatch.setattr(places, "_PACKAGE", package)
    monkeypatch.setattr(places, "_DEMO", f"{package}cli/demo.py")
    assert places.is_users_file(f"{package}cli/demo.py")
    assert places.is_our_file(f"{package}cli/report.py")
