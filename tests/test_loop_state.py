"""The state machine of the loop, on orders of events that nobody would think of. No torch runs."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_train
from otel_train.base import schema
from otel_train.record.graphs import GraphContent
from otel_train.record.machine import LoopMachine
from otel_train.record.recorder import OPAQUE, Recorder, RecordQueue
from otel_train.record.records import (
    Failure,
    Iteration,
    LoaderPass,
    Loop,
    Note,
    Record,
    TraceWindow,
    Validation,
)

PHASES = {
    "loop": schema.TRAINING_LOOP,
    "validation": schema.VALIDATION_LOOP,
    "iteration": schema.ITERATION,
    "fetch": schema.DATALOADING,
    "forward": schema.FORWARD,
    "backward": schema.BACKWARD,
    "step": schema.OPTIMIZER_STEP,
    "save": schema.CHECKPOINT_SAVE,
    "rollout": schema.ROLLOUT,
    "span": "span",
}
SOURCES = {"train": 1, "val": 2}


class Script:
    """Plays events, given as words, to a machine, and reads its queue as the worker would.

    `fetch train` is a whole call of a hook. `(fetch train` only begins it, and `)` or `raise` ends
    the innermost call. `enter`, `start` and `exit` place phases by hand, and may be unbalanced.
    """

    def __init__(self, *, hooked=True):
        self.queue = RecordQueue()
        session = SimpleNamespace(
            settings=SimpleNamespace(steps_per_trace=2, skip_first_steps=1),
            between_iterations=None,
            new_loop=lambda: Loop(0, counted=True),
            prepare_iterations=lambda recorder: None,
            loop_ended=lambda failed: None,
        )
        self.machine = LoopMachine(session, Recorder(self.queue, nvtx=False), 0)
        self.published, self.logs_read = [], []
        self.logs_written = 0
        self._calls, self._passes, self._begun = [], [], set()
        if hooked:
            self.machine.hooks_on()

    def play(self, events):
        for event in events.split(", "):
            verb, *arguments = event.removeprefix("(").split()
            end = getattr(self, "do_return" if verb == ")" else f"do_{verb}")(*arguments)
            if end is not None and event.startswith("("):
                self._calls.append(end)
            elif end is not None:
                end(None)
            opaque = (r for r in self.machine.recorder.stack if r.name in OPAQUE)
            assert self.machine.inside() == next((r.name for r in opaque if not r.suppressed), None)
        return self

    def finish(self, ending="return"):
        """End as a script does: with its blocks closed, by an exception, or by a signal."""
        machine = self.machine
        if ending == "signal":
            machine.ending.interrupt(Failure(message="SIGTERM", interrupted=True))
            machine.ending.forked()
        else:
            error = ValueError() if ending == "raise" else None
            while self._calls:
                self._calls.pop()(error)
            while self._passes:
                self.do_break()
            machine.ending.end_program(error)
            for record in machine.recorder.stack[::-1]:
                if not record.auto:
                    machine.manual.exit(record.name)
            machine.hooks_off()
            machine.ending.end_program()
        machine.checkpoints.end_pending()
        self.do_read()
        return self

    def spans(self, kind=Record):
        return [each for each in self.published if isinstance(each, kind) and not each.suppressed]

    def tree(self, parent=None):
        """As `otel_train.testing` gives it, but with the windows of the loop left out."""
        children = [
            span
            for span in sorted(self.spans(), key=lambda span: (span.start_ns, -span.end_ns))
            if type(span) is not TraceWindow and visible_parent(span) is parent
        ]
        return [
            (span.name, below) if (below := self.tree(span)) else span.name for span in children
        ]

    # Hooks

    def _ending(self, record):
        return lambda error: record and self.machine.end(record, error)

    def do_fetch(self, loader):
        first = loader not in self._begun
        self._begun.add(loader)
        source = SOURCES[loader]
        return self._ending(self.machine.fetches.begin(source, first=first, grad=loader == "train"))

    def do_exhaust(self, loader):
        self.do_fetch(loader)(StopIteration())
        self._begun.remove(loader)

    def do_call(self, module):
        record = self.machine.forwards.begin(
            hash(module.replace("eval", "model").replace("actor", "model")),
            learns=module == "model",
            evaluates=module in ("eval", "teacher"),
            trained=module in ("model", "eval", "actor"),
            weightless=module == "loss",
            without_grad=module in ("eval", "actor"),
        )
        return self._ending(record)

    def do_generate(self):
        return self._ending(self.machine.forwards.begin_generation(hash("model")))

    def do_make(self):
        self.machine.fetches.loader_made()

    def do_guess(self):
        record = self.machine.fetches.begin_guessed()
        return lambda error: record and self.machine.end_guessed_fetch(record, error)

    def do_env(self):
        return self._ending(self.machine.forwards.begin_environment_step())

    def do_move(self):
        """The weights change, as after an update by hand."""
        self.machine.backwards.watch_weights(lambda: True)

    def do_file(self, name):
        path = {schema.CHECKPOINT_PATH: name}
        return self._ending(self.machine.checkpoints.begin(schema.CHECKPOINT_SAVE, path))

    def do_compiled(self):
        record = self.machine.forwards.begin(3)
        return lambda error: self.machine.optimizers.end_compiled_step(3, record)

    def do_backward(self):
        return self._ending(self.machine.backwards.begin())

    def do_step(self):
        self.machine.optimizers.begin_step(1)
        return lambda error: error or self.machine.optimizers.end_step()

    def do_scaler(self):
        return self._ending(self.machine.optimizers.begin_scaled_step(1))

    def do_wait(self):
        return self._ending(self.machine.waits.begin("barrier"))

    def do_save(self):
        return self._ending(self.machine.checkpoints.begin(schema.CHECKPOINT_SAVE, {}))

    def do_compile(self):
        return self._ending(self.machine.begin(schema.COMPILE))

    def do_capture(self):
        record = self.machine.cuda_graphs.begin_capture(GraphContent())
        return lambda error: self.machine.cuda_graphs.end_capture(record)

    def do_replay(self, holds):
        trains, steps = holds in ("update", "backward"), holds in ("update", "step")
        content = GraphContent(trains=trains, steps=steps, has_collectives=True)
        return self._ending(self.machine.cuda_graphs.begin_replay(hash(holds), content))

    def do_return(self, error=None):
        if self._calls:
            self._calls.pop()(error)

    def do_raise(self):
        self.do_return(ValueError())

    # The user's code

    def do_enter(self, phase):
        self.machine.manual.enter(PHASES[phase])

    def do_start(self, phase):
        self.machine.manual.end_forgotten(PHASES[phase])
        self.do_enter(phase)

    def do_exit(self, phase):
        self.machine.manual.exit(PHASES[phase])

    def do_fail(self, phase):
        self.machine.manual.exit(PHASES[phase], ValueError())

    def do_with(self, phase):
        self.do_enter(phase)
        return lambda error: self.machine.manual.exit(PHASES[phase], error)

    def do_for(self, accumulate):
        self._passes.append(LoaderPass(int(accumulate)))

    def do_next(self):
        if not self._passes:
            self.do_for(1)
        loader = self._passes[-1]
        self.machine.manual.begin_batch(loader)
        return lambda error: self.machine.manual.end_batch(loader, error)

    def do_done(self):
        self.do_next()(StopIteration())
        self._passes.pop()

    def do_break(self):
        if self._passes:
            self.machine.manual.leave_batches(self._passes.pop())

    def do_log(self):
        self.machine.log({"number": self.logs_written})
        self.logs_written += 1

    def do_trace(self):
        """The user's own tracer starts a span."""
        for innermost in self.machine.recorder.stack[-1:]:
            for record in (innermost, *ancestors(innermost)):
                record.shared = True

    # A trainer, the session and the worker

    def do_tell(self, event):
        getattr(self.machine.trainer, event)()

    def do_hold(self):
        """Cosmos's fetch, which gets a span only if its batch is used."""
        self.do_enter("fetch")
        assert self.machine.trainer.hold_fetch()

    def do_read(self):
        while self.queue.records:
            self.published.append(record := self.queue.records.popleft())
            if isinstance(record, Iteration | Note):
                record.taken = True
                while record.logs:
                    self.logs_read.append(record.logs.pop()["number"])


def ancestors(record):
    found = []
    while (record := record.parent) is not None:
        assert record not in found, "the parents form a cycle"
        found.append(record)
    return found


def visible_parent(span):
    return next(
        (a for a in ancestors(span) if not a.suppressed and type(a) is not TraceWindow), None
    )


def check(script):
    """What must hold after any events."""
    machine, spans = script.machine, script.spans()
    place = {record: index for index, record in enumerate(script.published)}
    assert len(place) == len(script.published), "a record was published twice"
    assert len({span.id for span in spans}) == len(spans)
    assert machine.recorder.stack == []
    assert sorted(script.logs_read) == list(range(script.logs_written))
    starts = {span.start_ns for span in spans}
    for span in spans:
        assert 0 < span.start_ns <= span.end_ns
        above = [each for each in ancestors(span) if not each.suppressed]
        assert all(each in place for each in above), f"{span.name} has lost its parent"
        if iteration := next((each for each in above if type(each) is Iteration), None):
            assert place[span] < place[iteration], f"{span.name} came after its iteration"
            assert iteration.start_ns <= span.start_ns
            # An iteration that is cut short ends where the outermost open block began.
            if iteration.end_ns not in starts:
                assert span.end_ns <= iteration.end_ns, f"{span.name} outlasts its iteration"
    allowed = {0}
    for iteration in script.spans(Iteration):
        if iteration.validation is None and iteration.decided:
            assert iteration.step in allowed
            # An iteration that failed before its update may be tried again.
            again = iteration.failure is not None and iteration.stepped is None
            allowed = {iteration.step + 1, iteration.step + (not again)}
        elif iteration.validation is not None:
            assert place[iteration] < place[iteration.validation]


def check_ended(script):
    machine = script.machine
    assert (machine.window, machine.validation, machine.iteration) == (None, None, None)
    assert machine.recorder.held == []
    assert machine._paused.kept() == []
    for validation in script.spans(Validation):
        batches = [each.batch for each in script.spans(Iteration) if each.validation is validation]
        assert batches == list(range(validation.iterations))


def run(events, ending="return", *, hooked=True):
    script = Script(hooked=hooked).play(events).finish(ending)
    check(script)
    if ending != "signal":
        check_ended(script)
    return script


CALLS = [
    *(f"fetch {loader}" for loader in SOURCES),
    *(f"call {module}" for module in ("model", "eval", "teacher", "loss", "actor")),
    *("generate", "env", "guess", "file a", "file b"),
    *("compiled", "backward", "step", "scaler", "wait", "save", "compile", "capture"),
    *(f"replay {holds}" for holds in ("update", "backward", "step", "forward")),
]
HOOKS = [*CALLS, *CALLS, *(f"({call}" for call in CALLS), "exhaust train", "exhaust val"]
HOOKS += ["make", "backward, move", ", ".join(["call actor"] * 16)]
BY_HAND = [
    *(f"{verb} {phase}" for verb in ("enter", "start", "exit", "fail") for phase in PHASES),
    *(f"{verb} {phase}" for verb in ("with", "(with") for phase in PHASES),
    *("for 1", "for 2", "next", "next", "next", "(next", "done", "break"),
]
TRAINER = [
    *("tell begin_update", "tell end_update", "tell cut_iteration"),
    *("tell end_validation", "tell adopt_loop", "hold", "hold, tell use_fetch"),
]
ANYWHERE = [")", ")", "raise", "log", "log", "read", "trace"]
UPDATE = "fetch train, call model, backward, step"
WHOLE = [UPDATE, "fetch val, call eval"]
"""These get a loop past its first window, and into validation."""


@pytest.mark.parametrize(
    "groups",
    [(HOOKS, WHOLE, TRAINER), (BY_HAND, ["next"]), (HOOKS, WHOLE, BY_HAND, TRAINER)],
    ids=["hooks", "by hand", "mixed"],
)
@settings(max_examples=300)
@given(data=st.data(), ending=st.sampled_from(["return", "raise", "signal"]))
def test_any_order_of_events_gives_sound_records(groups, data, ending):
    event = st.one_of(*map(st.sampled_from, (*groups, ANYWHERE)))
    run(", ".join(data.draw(st.lists(event, min_size=8))), ending, hooked=HOOKS in groups)


@st.composite
def loops(draw):
    """The events of a sound loop, with any of its phases placed by hand, and the spans expected."""
    by_hand = draw(st.sets(st.sampled_from(["forward", "backward", "step", "validation", "save"])))
    accumulate, teacher = draw(st.integers(1, 3)), draw(st.booleans())

    def phase(name, hooks):
        return f"enter {name}, {hooks}, exit {name}" if name in by_hand else hooks

    forward = phase("forward", "call teacher, " * teacher + "call model, call loss")
    micro = f"fetch train, {forward}, {phase('backward', 'backward')}, log"
    update = ", ".join([micro] * accumulate + [phase("step", "step")])
    names = ["dataloading", "forward", "backward"] * accumulate + ["optimizer_step"]
    events, tree, epochs = [], [], []
    for epoch in range(draw(st.integers(1, 3))):
        for batches, saves in draw(
            st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=3)
        ):
            events.append(update)
            tree.append(("iteration", names))
            epochs.append(epoch)
            if batches:
                events.append(
                    phase("validation", "fetch val, call eval, " * batches + "exhaust val")
                )
                batch = ("iteration", ["dataloading", "forward"])
                tree.append(("validation_loop", [batch] * batches))
            if saves:
                events.append(phase("save", "save"))
                tree.append("checkpoint_save")
        events.append("exhaust train")
    return ", ".join(events), tree, epochs, accumulate


@given(loops())
@settings(max_examples=60)
def test_a_sound_loop_gives_exactly_its_tree(loop):
    events, tree, epochs, accumulate = loop
    script = Script().play(f"enter loop, {events}, exit loop")
    updates = [r for r in script.queue.records if type(r) is Iteration and r.validation is None]
    assert [len(update.logs) for update in updates] == [accumulate] * len(epochs)
    check(script.finish())
    assert script.tree() == tree
    assert [(update.step, update.epoch) for update in updates] == list(enumerate(epochs))
    assert [update.parent.ordinal for update in updates] == [n // 2 for n in range(len(epochs))]
    for span in script.spans():
        if (parent := visible_parent(span)) is not None:
            assert parent.start_ns <= span.start_ns <= span.end_ns <= parent.end_ns


BUGS = {
    "a signal in a trace's first fetch": (f"{UPDATE}, {UPDATE}, (fetch train", "signal"),
    "validation in a span in the loop's body": (
        "next, fetch train, step, enter span, fetch val, call eval, fetch val",
        "return",
    ),
    "validation by hand inside a forward": ("(call eval, enter validation, log, next", "return"),
    "an iteration that ends just after a forward": (
        "(with span, enter iteration, call eval",
        "return",
    ),
    "a forward by hand after a module that compiled": (
        "(call loss, compile, ), with forward",
        "return",
    ),
    "a loop that starts inside a fetch": ("(next, (with loop, log", "return"),
    "a cut before the iteration is known to train": (
        "start forward, log, with step, tell cut_iteration",
        "return",
    ),
    "a compiled step after the backward pass of an earlier iteration": (
        "backward, (compiled, next",
        "return",
    ),
    "a wait that outlives a step that raised": ("backward, (step, (wait, fetch train", "raise"),
    "two undecided iterations at once": (
        "(next, (fetch train, exit fetch, scaler, fetch val",
        "raise",
    ),
    "a loop that starts inside a step": ("(step, with forward, enter validation, raise", "return"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_an_order_that_once_went_wrong(bug):
    run(*BUGS[bug])


def test_a_signal_keeps_the_forward_that_has_just_returned():
    assert run("fetch train, call model", "signal").tree() == [
        ("iteration", ["dataloading", "forward"])
    ]


def test_an_error_in_the_next_pass_is_not_blamed_on_the_one_left_by_break():
    iterations = run("next, break, (next", "raise").spans(Iteration)
    assert [iteration.failure is not None for iteration in iterations] == [False, True]


def test_steps_are_seen_again_after_one_that_raised_in_a_loop_without_a_loader():
    script = run("(with iteration, (step, raise, raise, (with iteration, step, )")
    assert script.tree() == [("iteration", ["optimizer_step"])] * 2


OWN = ("self", "super()", "sys")


def test_only_the_machine_writes_the_state():
    machine = Script().machine
    parts = [each for each in vars(machine).values() if ".record.events." in type(each).__module__]
    state = {*vars(LoopMachine), *vars(machine), "busy_ns"}
    state |= {name for part in parts for name in vars(type(part))}
    fields = {*vars(Record), *vars(Iteration), *vars(Validation), *LoaderPass.__slots__}
    state, fields = ({n for n in names if not n.endswith("__")} for names in (state, fields))
    private = {name for name in state if name.startswith("_")}
    moves = {"open", "close", "resume", "replace", "publish", "hold", "release", "describe"}
    root, offences = Path(otel_train.__file__).parent, []
    for package in ("api", "cli", "hooks", "integrations", "runtime"):
        # The session's threads read the recorder, and fill in records that have ended.
        front = package != "runtime"
        for path in (root / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if not isinstance(node, ast.Attribute) or ast.unparse(node.value) in OWN:
                    continue
                owner, name = ast.unparse(node.value), node.attr
                stored = not isinstance(node.ctx, ast.Load)
                if (
                    name in private
                    or (stored and (name in state or (front and name in fields)))
                    or (front and name == "recorder")
                    or (owner.endswith("recorder") and (stored or name in moves))
                    or (owner.endswith("recorder.stack"))
                ):
                    offences.append(f"{path.relative_to(root)}:{node.lineno} {owner}.{name}")
    assert offences == []
