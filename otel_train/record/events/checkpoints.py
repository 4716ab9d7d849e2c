"""The hooks report checkpoints that are saved or loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otel_train.base import schema
from otel_train.record import checkpoints
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record
from otel_train.record.rules import LoopRules
from otel_train.record.writes import Write


@dataclass(slots=True, eq=False, repr=False)
class CheckpointEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    loaded_from: str | None = None
    """The path of the last checkpoint that was loaded, which is empty if it had none."""

    def begin(self, name: str, attributes: Mapping[str, Any]) -> Record | None:
        if name is schema.CHECKPOINT_LOAD:
            self.note_load(str(attributes.get(schema.CHECKPOINT_PATH, "")))
        if (outer := self._recorder.innermost(name)) is not None:
            # The user's own span may not know the path that we do.
            if schema.CHECKPOINT_PATH not in (outer.attributes or ()):
                self._recorder.describe(outer, {**attributes, **(outer.attributes or {})})
            return None
        if self._recorder.inside is not None:
            return None
        self._rules.before_pause(name)
        if (continued := checkpoints.add_file(self._recorder, name, attributes)) is not None:
            return continued
        self._loops.ensure_loop()
        return self._loops.open_pause(name, attributes, auto=True)

    def note_load(self, path: str | None) -> None:
        """A checkpoint is loaded. With None, the last one has been used up."""
        self.loaded_from = path

    def begin_write(self) -> Write | None:
        """The open save goes on in the background."""
        if (save := self._recorder.innermost(schema.CHECKPOINT_SAVE)) is None:
            return None
        save.set(schema.CHECKPOINT_MODE, "async")
        return Write(self._recorder, save)

    def end_pending(self, *, patient: bool = False) -> None:
        """End the pending checkpoint; if `patient`, only when it can get no further file.

        Any thread may call this.
        """
        if not (patient and checkpoints.may_get_file(self._recorder)):
            self._recorder.end_pending_checkpoint()
