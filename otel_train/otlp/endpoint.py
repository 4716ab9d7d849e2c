"""Where and how to send, from our `endpoint` setting and the standard OTEL_EXPORTER_OTLP_*."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

from otel_train.runtime.guard import warn_once
from otel_train.settings import check_endpoint

Signal = Literal["traces", "metrics"]

_PREFIX = "OTEL_EXPORTER_OTLP_"
_GRPC_PORT, _HTTP_PORT = 4317, 4318
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+=[\t -~]*", re.ASCII)


@dataclass(frozen=True, kw_only=True, slots=True)
class Endpoint:
    signal: Signal
    url: str = field(repr=False)
    protocol: str
    """One of grpc, http/protobuf and http/json."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    gzip: bool = False
    timeout_s: float = 10.0
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether the address means "this machine", which to a proxy would be its own."""
        host = (urlsplit(self.url).hostname or "").rstrip(".")
        if host.rpartition(".")[2] == "localhost":
            return True
        try:
            # inet_aton also reads the short forms, such as 127.1.
            address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
        except (OSError, ValueError):
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified

    def __str__(self) -> str:
        """The address without what could be secret: user, password and query."""
        url = urlsplit(self.url)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def resolve(setting: str | None, signal: Signal) -> Endpoint | None:
    """Return where `signal` goes, or None if nowhere. A wrong variable warns, and is ignored."""
    if setting is None and _environ(f"OTEL_{signal.upper()}_EXPORTER").lower() == "none":
        return None
    variables = _Variables(signal)
    address, whole = (setting, False) if setting else variables.address()
    if address == "none":
        return None
    url = urlsplit(address if "://" in address else f"//{address}")
    looks_like_grpc = url.scheme == "grpc" or url.port == _GRPC_PORT
    protocol = variables.choice("PROTOCOL", "http/protobuf", "http/json", "grpc") or (
        "grpc" if looks_like_grpc else "http/protobuf"
    )
    headers, certificate = variables.headers(), variables.file("CERTIFICATE")
    if url.scheme not in ("http", "https"):
        insecure = variables.choice("INSECURE", "true", "false")
        # A key for a host without a port is a hosted service's, and must not travel in the clear.
        hosted = bool(headers) and url.port is None and url.hostname != "localhost"
        secure = insecure == "false" if insecure else hosted or certificate or url.port == 443
        url = url._replace(scheme="https" if secure else "http")
        if url.port is None and not secure:
            port = _GRPC_PORT if protocol == "grpc" else _HTTP_PORT
            url = url._replace(netloc=f"{url.netloc}:{port}")
    if protocol == "grpc":
        url = url._replace(path="", query="")
    elif not whole:
        base = re.sub(r"/v1/(traces|metrics)$", "", url.path.rstrip("/"), flags=re.IGNORECASE)
        url = url._replace(path=f"{base}/v1/{signal}")
    else:
        url = url._replace(path=re.sub(rf"(?<=/v1/{signal})/+$", "", url.path))
    return Endpoint(
        signal=signal,
        url=url.geturl(),
        protocol=protocol,
        headers=headers,
        gzip=variables.choice("COMPRESSION", "gzip", "none") == "gzip",
        timeout_s=variables.timeout_s(),
        certificate=certificate,
        client_certificate=variables.file("CLIENT_CERTIFICATE"),
        client_key=variables.file("CLIENT_KEY"),
    )


def milliseconds(variable: str, default_s: float) -> float:
    """The seconds that a variable gives in milliseconds."""
    text = _environ(variable)
    if not text:
        return default_s
    if not re.fullmatch(r"\d{1,12}(\.\d*)?", text) or not float(text):
        _ignore(variable, "a number of milliseconds above 0")
        return default_s
    return float(text) / 1000


class _Variables:
    """The variables of one signal: its own, else the general ones."""

    def __init__(self, signal: Signal) -> None:
        self._own_prefix = f"{_PREFIX}{signal.upper()}_"

    def address(self) -> tuple[str, bool]:
        """The address, and whether it is to be used as it is."""
        variable, text = self._find("ENDPOINT")
        try:
            if text:
                return check_endpoint(text), variable.startswith(self._own_prefix)
        except ValueError:
            _ignore(variable, "an address such as http://localhost:4318")
        return "localhost", False

    def choice(self, name: str, *words: str) -> str | None:
        variable, text = self._find(name)
        if text and text.lower() not in words:
            _ignore(variable, f"one of {', '.join(words)}")
            return None
        return text.lower() or None

    def file(self, name: str) -> str | None:
        variable, text = self._find(name)
        if text and not os.path.isfile(text):
            _ignore(variable, "the path of a file")
            return None
        return os.path.abspath(text) if text else None

    def timeout_s(self) -> float:
        variable, _ = self._find("TIMEOUT")
        timeout_s = milliseconds(variable, 10.0)
        if timeout_s < 0.1:
            warn_once(variable, f"{variable} is in milliseconds, so requests get {timeout_s:g} s")
        return timeout_s

    def headers(self) -> dict[str, str]:
        # The SDK's parser writes a malformed entry, secret and all, to the log.
        variable, text = self._find("HEADERS")
        headers = {}
        for entry in filter(str.strip, text.split(",")):
            name, sign, value = (unquote(part).strip() for part in entry.partition("="))
            if _HEADER.fullmatch(f"{name}{sign}{value}"):
                headers[name.lower()] = value
            else:
                warn_once(variable, f"an entry of {variable} is not name=value, and is ignored")
        return headers

    def _find(self, name: str) -> tuple[str, str]:
        variable = self._own_prefix + name if _environ(self._own_prefix + name) else _PREFIX + name
        return variable, _environ(variable)


def _environ(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _ignore(variable: str, wanted: str) -> None:
    warn_once(variable, f"{variable} must be {wanted}, and is ignored")
