"""The checks for training that is wasted, however fast it runs. They need no times of phases."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import takewhile

from otel_train.diagnose import wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import UNSYNCHRONIZED, Finding
from otel_train.diagnose.table.code import code_at
from otel_train.diagnose.table.setup import OWN_EXCHANGE, Setup

LONG_STEPS = 15
"""Steps change nothing for a long time if the inspected ones that show it are this far apart."""
SILENT_STEPS, LOCAL_STEPS = 5, 70
"""Local SGD runs under `no_sync` on purpose, and gets longer to average its weights."""


def has_updates(evidence: Evidence) -> bool:
    return any(sum(bool(e.optimizer) for e in setups) > 1 for setups in evidence.setups.values())


def has_batches(evidence: Evidence) -> bool:
    return sum(sum(bool(e.batch) for e in setups) > 1 for setups in evidence.setups.values()) > 1


def not_learning(evidence: Evidence) -> Iterator[Finding]:
    """It must hold on every rank, up to the latest inspected step."""
    ranks = [[each for each in setups if each.optimizer] for setups in evidence.setups.values()]
    for stuck, explain in (
        (_rate_is_zero, _explain_rate),
        (_has_no_gradient, _explain_no_gradient),
        (_gets_zeros, _explain_zeros),
    ):
        spells = [stuck(setups) for setups in ranks if setups]
        if not spells or not all(s and s[-1].step - s[0].step >= LONG_STEPS for s in spells):
            continue
        spell = min(spells, key=len)
        first, last = spell[0].step, spell[-1].step
        what, detail, advice = explain(spell[-1])
        yield Finding(
            kind="not_learning",
            summary=f"The model does not learn: {what}.",
            evidence=f"It was so in all {len(spell)} inspected steps from {first:,} to {last:,}. "
            f"{detail}",
            advice=advice,
            seconds_per_step=evidence.mean_step_s,
            cost_seconds=evidence.mean_step_s * _steps_since(evidence, first),
            first_step=first,
            last_step=last,
        )
        return


def _latest(setups: list[Setup], holds: Callable[[Setup], bool]) -> list[Setup]:
    return list(takewhile(holds, reversed(setups)))[::-1]


def _rate_is_zero(setups: list[Setup]) -> list[Setup]:
    # Weights that still change are updated in some other way, or in other steps.
    return _latest(setups, lambda each: each.rate == 0 and each.weights == setups[-1].weights)


def _has_no_gradient(setups: list[Setup]) -> list[Setup]:
    return _latest(setups, lambda each: each.no_gradient and each.weights == setups[-1].weights)


def _gets_zeros(setups: list[Setup]) -> list[Setup]:
    """Experts take turns, so it must be the same weights each time."""
    last = setups[-1]
    spell = _latest(setups, lambda each: each.zero_gradients > 0 and each.live == last.live)
    # A whole batch can have nothing to teach, as when all its rewards are equal.
    least = 4 if last.zero_gradients == last.gradients else 3
    # Where a large part is merely unused, several other layers still learn.
    few_live = last.gradients - last.zero_gradients <= max(3, last.gradients / 10)
    most = 2 * last.zero_gradients >= last.gradients
    return spell if len(spell) >= least and few_live and most else []


def _explain_rate(setup: Setup) -> tuple[str, str, str]:
    return (
        "the learning rate is 0",
        f"That holds for every group of {setup.optimizer}.",
        "Give the scheduler the run's true number of steps, and call scheduler.step() once for "
        "each update. A warm-up stays at 0 if that call is missing. Without a scheduler, set lr.",
    )


def _explain_no_gradient(setup: Setup) -> tuple[str, str, str]:
    return (
        "the optimizer's weights get no gradient",
        f"As {setup.optimizer} steps, every .grad is None.",
        "Make the optimizer from the model that you call, after any copy, cast or change of "
        "layers. Call backward() before step(), with no zero_grad() between them. Look for "
        "detach(), no_grad() or frozen weights on the way to the loss.",
    )


def _explain_zeros(setup: Setup) -> tuple[str, str, str]:
    where = f", up to {setup.last_zero}" if setup.last_zero else ""
    advice = (
        "Look for a loss that is masked out or multiplied by 0, and for zero_grad() between "
        "backward() and step(). Units may also have died: then restart with a lower learning rate. "
        "If the loss has reached 0, there is nothing left to learn."
        if setup.zero_gradients == setup.gradients
        else "Units have probably died or saturated there, as ReLUs do at too high a learning "
        "rate. Restart with a rate ten or more times lower, or with a warm-up. Also look for "
        "layers in a row that all start at zero."
    )
    rate = "" if setup.rate is None else f" The learning rate is {setup.rate:.3g}."
    detail = f"{setup.zero_gradients} of {setup.gradients} gradients are all zero{where}.{rate}"
    return "nearly all its weights get gradients of zero", detail, advice


def duplicate_data(evidence: Evidence) -> Iterator[Finding]:
    """Replicas must agree in each of the latest inspected steps, on batches that change."""
    known = {
        rank: {each.step: each for each in setups if each.batch}
        for rank, setups in evidence.setups.items()
    }
    stages = dict(zip(evidence.table.ranks.numbers, evidence.table.ranks.stages, strict=True))
    groups: dict[object, dict[int, int]] = defaultdict(dict)
    for rank, setups in evidence.setups.items():
        last = setups[-1]
        if known[rank] and (last.replica is not None or last.group is not None):
            replica = rank if last.replica is None else last.replica
            groups[stages.get(rank), last.group].setdefault(replica, rank)
    for replicas in groups.values():
        ranks, copies, steps = list(replicas.values()), {}, []
        for at, rank in enumerate(ranks):
            for earlier in ranks[:at]:
                if shared := _shared_steps(known[earlier], known[rank]):
                    copies[rank], steps = earlier, shared
                    break
        if not copies:
            continue
        alike, share = sorted({*copies, *copies.values()}), len(copies) / len(ranks)
        yield Finding(
            kind="duplicate_data",
            summary="Replicas train on the same batches.",
            evidence=f"{wording.sentence(wording.ranks(alike))} gave the model the same inputs "
            f"in all {len(steps)} inspected steps from {steps[0]:,} to {steps[-1]:,}. Unless their "
            f"losses use different parts of those, {share:.0%} of the work of the {len(ranks)} "
            "replicas that were compared only repeats another's.",
            advice="Give the loader a DistributedSampler, and call its set_epoch() in each epoch. "
            "Split an IterableDataset by rank, and add the rank to the seed of random batches. If "
            "these ranks share a batch on purpose, say so with ot.set_layout(replica=...).",
            seconds_per_step=share * evidence.mean_step_s,
            cost_seconds=share * evidence.mean_step_s * _steps_since(evidence, steps[0]),
            ranks=[] if len(alike) == len(ranks) else alike,
            first_step=steps[0],
            last_step=steps[-1],
        )
        return


def _shared_steps(one: dict[int, Setup], other: dict[int, Setup]) -> list[int]:
    def agree(own: Setup) -> bool:
        peer = other[own.step]
        # Without a wrapper, only equal weights tell replicas from the parts of one model.
        are_replicas = own.group != OWN_EXCHANGE or "" != own.weights == peer.weights
        return own.batch == peer.batch and are_replicas

    spell = _latest([each for each in one.values() if each.step in other], agree)
    return [each.step for each in spell] if len({each.batch for each in spell}) > 1 else []


def unsynchronized_gradients(evidence: Evidence) -> Iterator[Finding]:
    by_step: dict[int, list[Setup]] = defaultdict(list)
    for setups in evidence.setups.values():
        for each in setups:
            by_step[each.step] += [each] if each.optimizer else []
    # Ranks that wait for nobody drift apart, so take the latest step that several have reached.
    reached = [step for step, setups in by_step.items() if len(setups) > 1]
    setups = by_step[max(reached)] if reached else []
    if not setups or not all(
        each.silent_steps >= (SILENT_STEPS if each.bypassed else LOCAL_STEPS) for each in setups
    ):
        return
    weights, batches = {each.weights for each in setups}, {each.batch for each in setups}
    setup = setups[0]
    # Equal batches also keep the weights equal. But compiled code may exchange gradients unseen.
    same_data = len(batches) == 1 and setup.batch and setup.called_at
    if len(weights) == 1 and setup.weights and not same_data:
        return
    first, share = setup.step + 1 - setup.silent_steps, 1 - 1 / max(setup.silent_ranks, 2)
    how = "its DDP wrapper was never called" if setup.bypassed else "it ran only under no_sync()"
    yield Finding(
        kind=UNSYNCHRONIZED,
        summary="The ranks never exchange their gradients, so each trains a model of its own.",
        evidence=f"The model is wrapped for {setup.silent_ranks} ranks, but from step {first:,} to "
        f"{setup.step:,} {how}.{' The weights now differ between ranks.' * (len(weights) > 1)} "
        f"If one rank's model is saved, {share:.0%} of the work is lost.",
        advice="Call the wrapper, as in model(x). A call of model.module, of the unwrapped model "
        "or of one of its methods skips the exchange. If you average the weights yourself now and "
        "then, this finding goes away at the first inspected step after that."
        if setup.bypassed
        else "Run the last forward and backward pass before each update outside no_sync().",
        seconds_per_step=share * evidence.mean_step_s,
        cost_seconds=share * evidence.mean_step_s * _steps_since(evidence, first),
        first_step=first,
        last_step=setup.step,
        code=code_at(setup.called_at, share * evidence.mean_step_s),
    )


def _steps_since(evidence: Evidence, step: int) -> int:
    return min(max(evidence.table.last_step + 1 - step, 1), evidence.steps)
