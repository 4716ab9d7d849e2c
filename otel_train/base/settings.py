"""Settings: arguments over the environment over defaults, checked once at start-up."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict
from urllib.parse import quote, urlsplit

from otel_train.base import origin, profiles
from otel_train.base.guard import warn_once
from otel_train.base.text import keep_secret

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

PREFIX = "OTEL_TRAIN_"
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
# Kubernetes makes such variables for a Service whose name starts with "otel-train".
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|PORT)(_|$)")


class SettingError(ValueError):
    """A setting is unknown, or its value is wrong."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """Checked settings, with their defaults. `SettingKeywords` says what each one means."""

    run_name: str
    run_id: str | None = None
    first_step: int = 0
    endpoint: str | None = None
    dir: Path = Path("otel_runs")
    max_journal_mb: float = 512
    summary_dir: str | None = None
    data_stats_every: int = 1
    log_every: int = 50
    skip_first_steps: int = 1
    steps_per_trace: int | None = None
    trace_every: int = 1
    detail: Literal["phases", "iterations", "loop"] = "phases"
    wandb: bool | Literal["auto"] = "auto"
    exporters: tuple["SpanExporter", ...] = ()
    hang_timeout: float | None = None
    exit_on_hang: bool = False
    clock: Literal["auto", "host"] = "auto"
    nvtx: bool = False
    sample_stacks: bool = True
    inspect_steps: bool = True
    profile_at: range | None = None
    profile_ranks: tuple[int, ...] | None = None
    max_profile_mb: float = 512
    flops_per_token: float | None = None
    peak_tflops: float | None = None
    trace_url: str | None = None
    notify_url: str | None = field(default=None, repr=False)


def load(arguments: Mapping[str, Any]) -> Settings:
    """Combine `arguments` with the environment, or raise SettingError."""
    values = {"run_name": origin.script_name(), "dir": _folder("otel_runs")}
    for variable, text in os.environ.items():
        if variable.upper().startswith(PREFIX) and not _SERVICE_LINK.search(variable):
            name = variable[len(PREFIX) :].lower()
            if text.strip() and arguments.get(name) is None:
                values[name] = _checked(name, text, lambda name: PREFIX + name.upper())
    return Settings(**values | check(arguments))  # type: ignore[arg-type]


def check(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are set, in their clean form, or raise SettingError."""
    checked = {name: _checked(name, value, str) for name, value in arguments.items()}
    return {name: value for name, value in checked.items() if value is not None}


def switched_off() -> bool:
    """Whether OTEL_SDK_DISABLED asks for no telemetry at all."""
    text = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower()
    if text not in ("", "true", "false"):
        warn_once("disabled", f"OTEL_SDK_DISABLED must be true or false, so {text!r} is ignored")
    return text == "true"


def run_folder(directory: Path, run_id: str) -> Path:
    """The folder of a run, which is inside `directory` whatever the id holds."""
    return directory / re.sub(r"^\.", "%2E", quote(run_id, safe="", errors="replace"))


def later_run_id(run_id: str, model: int | str) -> str:
    """The id of the run of a later model, in a process whose first run has the user's `run_id`."""
    return f"{run_id}-model{model}"


def check_endpoint(value: Any) -> str:
    """Return a collector's address without spaces, or raise ValueError."""
    text = _text(value)
    if text.lower() == "none":
        return "none"
    problem = "must be an address such as http://localhost:4318 or host:4317, or 'none'"
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        sound = url.scheme in ("", "http", "https", "grpc") and url.hostname and url.port != 0
    except ValueError:
        raise ValueError(problem) from None
    if not sound or " " in text:
        raise ValueError(problem)
    return text


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the `known` ones."""
    return f"unknown {kind} {word}; did you mean {_nearest(word, known)}?"


def _checked(name: str, value: Any, spell: Callable[[str], str]) -> Any:
    if name not in _CHECKS:
        raise SettingError(unknown("setting", spell(name), map(spell, _CHECKS)))
    try:
        return None if value is None else _CHECKS[name](value)
    except ValueError as error:
        # An address can hold a password.
        shown = "" if name in ("endpoint", "summary_dir", "notify_url") else f"={value!r}"
        raise SettingError(f"{spell(name)}{shown} {error}") from None


def _nearest(word: str, words: Iterable[str]) -> str:
    spelled = {each.lower(): each for each in words}
    return spelled[difflib.get_close_matches(word.lower(), spelled, n=1, cutoff=0)[0]]


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("must be text")
    if not (text := str(value).strip()):
        raise ValueError("must not be empty")
    return text


def _folder(value: Any) -> Path:
    # Absolute, because scripts change their working directory.
    path = Path(_text(value)).expanduser()
    path = path if path.is_absolute() else origin.working_folder() / path
    if os.path.isfile(path):
        raise ValueError("must be a folder, and is a file")
    return path


def _summary_dir(value: Any) -> str:
    text = _text(value)
    if "://" not in text:
        return str(_folder(text))
    import fsspec

    protocol, rest = text.split("://", 1)
    try:
        fsspec.get_filesystem_class(protocol.lower())
    except (ImportError, ValueError) as error:
        raise ValueError(f"cannot be opened: {error}") from None
    return f"{protocol.lower()}://{rest}"


def _webhook(value: Any) -> str:
    if not re.fullmatch(r"https?://[^\s/?#\[\]]\S*|https?://\[[\w:]+\]\S*", text := _text(value)):
        raise ValueError("must be a URL that begins with https:// or http://")
    keep_secret(text)
    return text


def _run_id(value: Any) -> str:
    text = _text(value)
    if len(run_folder(Path(), text).name) > 200:
        raise ValueError("is too long for a folder's name: use at most 200 letters and digits")
    return text


def _number(value: Any) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except ValueError:
            pass
    return math.nan


def _whole(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        number = _number(value)
        if not (number.is_integer() and number >= least):
            raise ValueError(f"must be a whole number, {least} or more")
        return int(number)

    return parse


def _positive(value: Any) -> float:
    if not 0 < (number := _number(value)) < math.inf:
        raise ValueError("must be a number above 0")
    return number


def _choice(*words: str, switch: bool = False) -> Callable[[Any], str | bool]:
    allowed = (*words, "true", "false") if switch else words

    def parse(value: Any) -> str | bool:
        word = str(value).strip().lower()
        if switch and word in _TRUE + _FALSE:
            return word in _TRUE
        if word not in words:
            nearest = _nearest(word, allowed)
            raise ValueError(f"must be one of {', '.join(allowed)}; did you mean {nearest}?")
        return word

    return parse


def _exporters(value: Any) -> tuple["SpanExporter", ...]:
    exporters = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(hasattr(each, "export") and not isinstance(each, type) for each in exporters):
        raise ValueError("must be a list of SpanExporter objects, passed in code")
    return exporters


class SettingKeywords(TypedDict, total=False):
    """The settings as keywords, each with the function that checks it. None leaves one unset."""

    run_name: Annotated[str | None, _text]
    """The `service.name`. By default, the script's name."""
    run_id: Annotated[str | int | None, _run_id]
    """Give a resumed job the same id to join its launches into one run."""
    first_step: Annotated[int | None, _whole(0)]
    """The step of the first iteration: after a resume, the updates done so far."""
    endpoint: Annotated[str | None, check_endpoint]
    """The collector's address, by default localhost:4318. "none" only writes the journal."""
    dir: Annotated[str | os.PathLike[str] | None, _folder]
    """Journals and summaries go to `<dir>/<run id>/`. By default, `otel_runs`."""
    max_journal_mb: Annotated[float | None, _positive]
    """The size of one rank's journal of one launch (512). Past it, the oldest spans go."""
    summary_dir: Annotated[str | os.PathLike[str] | None, _summary_dir]
    """A folder or an fsspec URL for the summary files. By default, the run's folder."""
    data_stats_every: Annotated[int | None, _whole(1)]
    """Metrics windows between two reports of the data mix (1)."""
    log_every: Annotated[int | None, _whole(1)]
    """Iterations in a metrics window (50)."""
    skip_first_steps: Annotated[int | None, _whole(0)]
    """Warm-up steps of each launch, which are left out of times and rates (1)."""
    steps_per_trace: Annotated[int | None, _whole(0)]
    """Iterations in a trace (20, or fewer in a large job). 0 makes the whole loop one trace."""
    trace_every: Annotated[int | None, _whole(1)]
    """Keep only every n-th trace (1). Metrics and the diagnosis still see every step."""
    detail: Annotated[
        Literal["phases", "iterations", "loop"] | None, _choice("phases", "iterations", "loop")
    ]
    """The finest level that gets spans ("phases")."""
    wandb: Annotated[bool | Literal["auto"] | None, _choice("auto", switch=True)]
    """By default, "auto" adds to your wandb run. Use True if you log nothing yourself."""
    exporters: Annotated["SpanExporter | Sequence[SpanExporter] | None", _exporters]
    """OpenTelemetry SDK exporters that also get the spans."""
    hang_timeout: Annotated[float | None, _positive]
    """Seconds without progress before a hang is reported. By default it adapts to the job."""
    exit_on_hang: Annotated[bool | None, _choice(switch=True)]
    """Once the verdict on a hang is stored, exit with an error, so that a launcher can restart."""
    clock: Annotated[Literal["auto", "host"] | None, _choice("auto", "host")]
    """By default, "auto" times spans with CUDA events on a GPU. "host" never does."""
    nvtx: Annotated[bool | None, _choice(switch=True)]
    """Also emit an NVTX range for each span."""
    sample_stacks: Annotated[bool | None, _choice(switch=True)]
    """Sample where in the code the time goes (True). Samples hold file, line and function."""
    inspect_steps: Annotated[bool | None, _choice(switch=True)]
    """Look into a few steps, for the time of each module and for the set-up (True)."""
    profile_at: Annotated[int | str | range | None, profiles.check_range]
    """Run torch.profiler for three steps from this one, or for steps such as "100:105"."""
    profile_ranks: Annotated[int | str | Sequence[int] | None, profiles.check_ranks]
    """The ranks for `profile_at`, such as "0,4-7". By default, the first eight."""
    max_profile_mb: Annotated[float | None, _positive]
    """The size of a run's stored profiles (512). Past it, the oldest go."""
    flops_per_token: Annotated[float | None, _positive]
    """For TFLOP/s and MFU. It is about 6 times the model's parameters."""
    peak_tflops: Annotated[float | None, _positive]
    """One device's peak, for MFU. By default that of a known GPU, for dense 16-bit numbers."""
    trace_url: Annotated[str | None, _text]
    """The link to the traces in wandb's config. `{run_id}` is filled in."""
    notify_url: Annotated[str | None, _webhook]
    """A webhook that is told of each hang, failure, straggler and wasted training."""


_CHECKS = {name: hint.__metadata__[0] for name, hint in SettingKeywords.__annotations__.items()}
