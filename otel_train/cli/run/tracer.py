"""Keeps the hooks on a whole process's main thread, from the moment that it imports torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import wrapt

from otel_train.cli.run import children
from otel_train.integrations import huggingface, lightning
from otel_train.record.machine import LoopMachine
from otel_train.record.rules import warn_of_no_iterations
from otel_train.runtime import current
from otel_train.runtime.guard import contained, warn_once

if TYPE_CHECKING:
    from otel_train.hooks.install import Lease

_tracer: "_Tracer | None" = None


@contextmanager
def tracing(*, advise: bool) -> Iterator[None]:
    """Trace the block. With `advise`, warn if neither it nor a child of it has trained."""
    global _tracer
    first, _tracer = _tracer is None, _Tracer()
    tracer = _tracer
    with contained("starting to trace"):
        current.watcher = tracer.follow
        if first:
            _install()
        if current.session is not None:
            tracer.follow(current.attach())
        # Not before the script does: it may set variables that torch reads as it is imported.
        wrapt.register_post_import_hook(tracer.on_torch, "torch")
    try:
        yield
    except BaseException as error:
        tracer.finish(_cause(error), advise=advise)
        raise
    tracer.finish(None, advise=advise)


class _Tracer:
    def __init__(self) -> None:
        self.launched = False
        """The process has started others that may train."""
        self._home = (os.getpid(), threading.get_ident())
        self._lease: Lease | None = None
        self._following = self._trained = False

    @contained("starting to trace")
    def on_torch(self, torch: Any) -> None:
        if self._at_home() and not self._following:
            current.attach()

    @contained("following the run")
    def follow(self, machine: LoopMachine | None) -> None:
        """A run starts, or is about to end: the script may have settings of its own."""
        if not self._at_home():
            return
        self.forget_if_idle()
        self._release()
        self._following |= machine is not None
        if machine is not None and not machine.hooked:
            from otel_train.hooks.install import Lease

            self._lease = Lease(machine, opens_loop=True)

    @contained("following the run")
    def forget_if_idle(self) -> None:
        """Leave no run behind that holds nothing but the set-up of another."""
        if self._lease is not None and self._at_home() and not _has_peers():
            self._lease.machine.forget_if_idle()

    @contained("the end of the script")
    def finish(self, error: BaseException | None, *, advise: bool) -> None:
        if not self._at_home():
            return
        if self.launched or not advise:
            self.forget_if_idle()
        if self._lease is not None:
            self._lease.machine.end_program(error)
        self._release()
        current.watcher = None
        if advise and error is None and not (self._trained or self.launched or current.off):
            self._advise()

    def _advise(self) -> None:
        if self._following:
            warn_of_no_iterations()
        else:
            warn_once("no torch", "nothing was traced: the script's main thread imported no torch")

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            self._trained |= lease.machine.has_trained()
            lease.release()

    def _at_home(self) -> bool:
        return self._home == (os.getpid(), threading.get_ident())


def _install() -> None:
    """A forked child inherits all this."""
    attachments = {"transformers.trainer": huggingface.attach_to_every_trainer}
    for package in lightning.PACKAGES:
        connector = f"{package}.trainer.connectors.callback_connector"
        attachments[connector] = lightning.attach_to_every_trainer
    for module, attach in attachments.items():
        wrapt.register_post_import_hook(contained(f"the hooks for {module}")(attach), module)
    children.install(_on_launch)


def _on_launch(*, waits: bool) -> None:
    if _tracer is not None:
        _tracer.launched = True
        if waits:
            _tracer.forget_if_idle()


def _cause(error: BaseException) -> BaseException | None:
    if not isinstance(error, SystemExit):
        return error
    if error.code in (0, None):
        return None
    # mp.spawn catches a rank's exception, hands it to the launcher, and exits.
    return error.__context__ if isinstance(error.__context__, Exception) else error


def _has_peers() -> bool:
    import torch.distributed as dist

    return dist.is_available() and dist.is_initialized()
