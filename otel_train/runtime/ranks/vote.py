"""Lets the ranks decide alike, through the job's store, whether a new run begins."""

from typing import Any

from otel_train.base.background import Deadline
from otel_train.base.identity import Identity
from otel_train.runtime.ranks.exchange import Exchange

PATIENCE_S = 5.0
"""The ranks vote at the end of one step, so they are never far apart."""
_YES, _NO = "yes", "no"


class Vote:
    """A question gets a yes only if all ranks say so in time. The store's first answer stands."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._is_futile = False
        """Some rank has not voted, so it trains models of its own or is not traced."""

    def agree(self, own: Identity, question: int, *, yes: bool) -> bool:
        """Give this rank's answer, and return the job's. Only a yes waits for the others."""
        key, answers, counted = f"{own.launch_id}/vote/{question}", [""], [False]
        deadline, yes = Deadline(PATIENCE_S), yes and not self._is_futile

        def ask(store: Any) -> None:
            votes = store.add(f"{key}/count", int(yes and not counted[0]))
            counted[0] = True
            known = _YES if votes == own.world_size else "" if yes and deadline.left_s else _NO
            self._is_futile |= yes and known == _NO
            answers[0] = store.compare_set(key, "", known).decode()

        def is_answered() -> bool:
            self._exchange.submit_store_call(ask, Deadline(PATIENCE_S if yes else 0))
            return not yes or bool(answers[0]) or not self._exchange.connected

        Deadline(2 * PATIENCE_S).wait_for(is_answered)
        return answers[0] == _YES
