"""What TRL's trainers add to Hugging Face's: rollouts, and batches that hold pairs."""

from collections.abc import Mapping
from typing import Any

from otel_train.integrations.base import TrainerLoop, phases

_ROLLOUT = "_generate_and_score_completions"


class Batches:
    """Counts what a TRL trainer has learned from, which can differ from the batch it fetched."""

    def __init__(self, loop: TrainerLoop, trainer: Any) -> None:
        collator = type(getattr(trainer, "data_collator", None))
        # The trainer may have wrapped the collator, but only inside its loader.
        pairs = "Preference" in collator.__name__ and "Unpaired" not in collator.__name__
        self._pairs = pairs and any(each.__module__.startswith("trl.") for each in collator.__mro__)
        self._prepared: Any = None
        if hasattr(trainer, _ROLLOUT):
            loop.time(trainer, _ROLLOUT, lambda *_, **__: phases.rollout())
            loop.after(trainer, "_prepare_inputs", self._keep)

    def counts(self, batch: Any) -> dict[str, Any]:
        """Return the counts that `batch` does not show by itself."""
        prepared, self._prepared = self._prepared, None
        if isinstance(prepared, Mapping) and {"prompt_mask", "completion_mask"} <= prepared.keys():
            # The batch has only prompts, and serves several updates.
            written = prepared["completion_mask"].count_nonzero(dim=1)
            tokens = written + prepared["prompt_mask"].count_nonzero(dim=1)
            return {"samples": len(written), "tokens": tokens, "assistant_tokens": written}
        if self._pairs and isinstance(batch, Mapping) and "input_ids" in batch:
            # The chosen answers come first, and then the rejected ones.
            return {"samples": len(batch["input_ids"]) // 2}
        return {}

    def _keep(self, prepared: Any, /, *args: Any, **kwargs: Any) -> None:
        self._prepared = prepared
