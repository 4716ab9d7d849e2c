"""Hooks for torchdata's loader of nodes. Its StatefulDataLoader is built on torch's."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("torchdata.nodes.loader", _install)


def _install(hooks: "Hooks", module: Any) -> None:
    hooks.fetch(module.LoaderIterator, "_num_yielded")
