"""Short ways to say what a capture holds."""

from collections import Counter

PHASES = ("dataloading", "forward", "backward", "optimizer_step")
MICRO = ["dataloading", "forward", "backward"]
UNFED = ("iteration", ["forward", "backward", "optimizer_step"])


def inside(captured, without=("gc",)):
    [(name, children)] = captured.tree(without)
    assert name == "training_loop"
    return children


def values(spans, key):
    return [span["attributes"].get(f"train.{key}") for span in spans]


def updates(captured, key="step", **wanted):
    """That attribute of each training iteration."""
    return values(captured.named("iteration", mode="train", **wanted), key)


def in_updates(captured, **wanted):
    """The numbers of dataloading, forward, backward and optimizer_step spans in training."""
    ids = {span["span_id"] for span in captured.named("iteration", mode="train", **wanted)}
    counts = Counter(span["name"] for span in captured.spans if span["parent_id"] in ids)
    return [counts[name] for name in PHASES]


def column(captured, key):
    return [row[key] for row in captured.rows if key in row]
