"""Hooks for checkpoints that safetensors writes and reads."""

from typing import TYPE_CHECKING, Any

from otel_train.integrations.base import argument

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("safetensors.torch", _install)


def _install(hooks: "Hooks", module: Any) -> None:
    hooks.save(module, "serialize_file", argument(1, "filename"))
    hooks.load_while_open(module, "safe_open")
