"""Reads samples, tokens and datasets off a batch, by the usual names, with no wait for a device."""

from collections.abc import Mapping
from typing import Any

from otel_train.api import run
from otel_train.base.guard import contained
from otel_train.record.values import count_samples
from otel_train.runtime import current

_IGNORED_LABEL = -100


@contained("reading a batch")
def log_batch(batch: Any, loss: Any = None, **known: Any) -> None:
    """Log what `batch` shows. What the trainer has counted itself, `known`, comes first."""
    machine = current.threads.machine
    if machine is None:
        return
    fields = _fields(batch)
    values = {"samples": count_samples(batch), "dataset": _dataset(fields), **_tokens(fields)}
    if machine.validation is not None:
        values["keys"] = _keys(fields)
    run.log(loss=loss, **values | known)


def loss_in(output: Any, name: str = "loss", *, shares: int = 1) -> Any:
    """A step's loss, if it has returned one number, alone or under `name`.

    `shares` undoes a trainer's division of the loss by the number of batches in an update.
    """
    loss: Any = output.get(name) if isinstance(output, Mapping) else output
    if hasattr(loss, "detach") and loss.numel() == 1:
        loss = loss.detach()
    elif not isinstance(loss, float):
        return None
    return loss if shares == 1 else loss * shares


def _fields(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, list | tuple) and batch:
        batch = batch[0]
    return batch if isinstance(batch, Mapping) else {}


def _tokens(fields: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    ids, mask, labels = map(fields.get, ("input_ids", "attention_mask", "labels"))
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_nested:
        return {}
    values: dict[str, Any] = {"tokens": ids.numel()}
    if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        # Not a sum, because packed batches number their sequences in the mask.
        values["tokens"] = mask.count_nonzero(dim=1)
    if isinstance(labels, torch.Tensor) and labels.shape == ids.shape:
        values["assistant_tokens"] = labels.ne(_IGNORED_LABEL).sum(dim=1)
    return values


def _dataset(fields: Mapping[str, Any]) -> list[Any]:
    names = _listed(fields.get("dataset_name"))
    if names and set(names) != {"default"}:
        return names
    return [str(url).rpartition("/")[0] for url in _listed(fields.get("__url__"))] or ["default"]


def _keys(fields: Mapping[str, Any]) -> list[str] | None:
    urls, keys = _listed(fields.get("__url__")), _listed(fields.get("__key__"))
    if len(urls) != len(keys):
        urls = (urls[:1] or [""]) * len(keys)
    return [f"{url}, {key}" for url, key in zip(urls, keys, strict=True)] or None


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple):
        return []
    return [each for each in value if isinstance(each, str | int)]
