"""One launch's journals, and its table of steps as they grow."""

import copy
import time

from otel_train.base import schema
from otel_train.diagnose.table.table import StepTable
from otel_train.store.reader import launch
from otel_train.store.reader.collect import RankInput
from otel_train.store.reader.follow import steps
from otel_train.store.reader.follow.rank import NO_KEY, FollowedRank, Key
from otel_train.store.reader.follow.steps import NO_ROWS, Rows
from otel_train.store.reader.launch import Launch

MOST_WAITING_ROWS = 1 << 19
"""With more, the table goes on without the ranks that lag."""
LATEST_ROWS, FEWEST_LATEST_STEPS, MOST_LATEST_STEPS = 1 << 13, 8, 50
"""Each refresh goes through the latest rows, so a large job has fewer steps in them."""


class FollowedLaunch:
    """The table takes the steps in the report's blocks, once all ranks have written them. The
    steps after those wait, and go into a copy of the table whenever a verdict is wanted."""

    def __init__(self) -> None:
        self.ranks: dict[int, FollowedRank] = {}
        self.latest = NO_ROWS
        """The rows of the last few steps."""
        self.grew_s = time.monotonic()
        self.incomplete = False
        """Rows have come for steps that the table had already taken."""
        self._waiting: list[Rows] = []
        self._table: StepTable | None = None
        self._columns = 0
        self._taken, self._block_from = NO_KEY, NO_KEY
        self._snapshot: Launch | None = None

    @property
    def inputs(self) -> list[RankInput]:
        return [self.ranks[rank].input for rank in sorted(self.ranks)]

    def add(self, rank: FollowedRank) -> None:
        self.ranks[rank.input.rank] = rank
        self.incomplete |= self._table is not None
        self.grew_s = time.monotonic()
        self.changed()

    def changed(self) -> None:
        self._snapshot = None

    def read(self, cells: int) -> None:
        """Read all that is new. `cells` is this launch's share of the run's tables."""
        if self._table is None:
            self._columns = launch.table_columns(cells, len(self.ranks))
        due = behind = list(self.ranks.values())
        while due:
            if sum(rank.read() for rank in due):
                self.grew_s = time.monotonic()
                self.changed()
            behind = [rank for rank in behind if rank.tail.behind]
            # Those that are far ahead wait, or a long run's rows would all be in memory.
            rewinds, step = min((rank.rows.reached for rank in behind), default=NO_KEY)
            due = [rank for rank in behind if rank.rows.reached <= (rewinds, step + self._block)]
            if not due or self._is_due((rewinds, step)):
                self._take_rows(behind)

    def snapshot(self, id_: str, inputs: list[RankInput], offsets_s: dict[str, float]) -> Launch:
        """Return the launch as the report would assemble it now; the same one if nothing is new."""
        if self._snapshot is None or len(inputs) > len(self.ranks):
            inputs = sorted(inputs, key=lambda each: each.rank)
            if self._table is None:
                table = launch.empty_table(inputs, self._columns)
            else:
                table = copy.deepcopy(self._table)
                numbers = set(table.ranks.numbers.tolist())
                inputs = [each for each in inputs if each.rank in numbers]
            self._waiting = [steps.joined(self._waiting)]
            for block in self._waiting[0].blocks(self._block):
                block.add_to(table)
            self._snapshot = launch.completed(id_, inputs, table, offsets_s)
        return self._snapshot

    @property
    def _block(self) -> int:
        return self._columns // launch.BLOCKS

    def _is_due(self, reached: Key) -> bool:
        """Whether a block may be full, which is quicker to tell than whether it is."""
        return reached >= (self._block_from[0], self._block_from[1] + self._block)

    def _take_rows(self, behind: list[FollowedRank]) -> None:
        ranks = self.ranks.values()
        new = steps.unpacked((r.input.rank, *part) for r in ranks for part in r.rows.new)
        for rank in ranks:
            rank.rows.new.clear()
        if not new.size:
            return
        most = min(max(LATEST_ROWS // len(ranks), FEWEST_LATEST_STEPS), MOST_LATEST_STEPS)
        self.latest = steps.joined([self.latest, new]).last(most)
        late = new.until(self._taken)
        self.incomplete |= bool(late.any())
        self._waiting.append(new.select(~late))

        world_size = next(iter(ranks)).input.setting(schema.WORLD_SIZE, 1)
        reached = [rank.rows.reached for rank in ranks]
        if sum(each.size for each in self._waiting) > MOST_WAITING_ROWS:
            # Half the steps stay, for the ranks that are only a moment behind the first.
            keys = steps.joined(self._waiting).distinct()
            self._fill_table(min([keys[len(keys) // 2], *(r.rows.reached for r in behind)]))
        elif len(ranks) >= world_size and self._is_due(min(reached)):
            self._fill_table(min(reached))

    def _fill_table(self, reached: Key) -> None:
        waiting = steps.joined(self._waiting)
        keys = [key for key in waiting.distinct() if key <= reached]
        if full := len(keys) - len(keys) % self._block:
            self._table = self._table or launch.empty_table(self.inputs, self._columns)
            self._taken = keys[full - 1]
            taken = waiting.until(self._taken)
            for block in waiting.select(taken).blocks(self._block):
                block.add_to(self._table)
            waiting = waiting.select(~taken)
        self._waiting = [waiting]
        if keys:
            self._block_from = keys[-1][0], keys[-1][1] - (len(keys) - full)
