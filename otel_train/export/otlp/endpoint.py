"""Works out where and how to send, from our `endpoint` setting and OTEL_EXPORTER_OTLP_*."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import SplitResult, unquote, urlsplit

from otel_train.base.guard import warn_once
from otel_train.base.settings import check_endpoint

Signal = Literal["traces", "metrics"]

_PREFIX = "OTEL_EXPORTER_OTLP_"
_GRPC_PORT, _HTTP_PORT = 4317, 4318
_GRPC_TLS_SCHEMES = ("grpcs", "tls")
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
    advice: str = ""
    """If the address left the choice of TLS to us: what to write for a collector without it."""

    @property
    def is_local(self) -> bool:
        """Whether the address means "this machine", which to a proxy would be its own."""
        return _is_local(urlsplit(self.url))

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
    named_protocol = variables.choice("PROTOCOL", "http/protobuf", "http/json", "grpc")
    looks_like_grpc = url.scheme in ("grpc", *_GRPC_TLS_SCHEMES) or url.port == _GRPC_PORT
    protocol = named_protocol or ("grpc" if looks_like_grpc else "http/protobuf")
    usual_port = _GRPC_PORT if protocol == "grpc" else _HTTP_PORT
    headers = variables.headers()
    if not address:
        url = urlsplit(f"http://localhost:{usual_port}")
        if variables.has("ENDPOINT"):
            # They are meant for the address that could not be read.
            headers = {}
    insecure, advice = variables.insecure(), ""
    if url.scheme in ("https", *_GRPC_TLS_SCHEMES):
        secure = True
    elif url.scheme == "http":
        secure = protocol == "grpc" and insecure is False
    elif insecure is not None:
        secure = not insecure
    else:
        # The SDK uses TLS for every such address. Only our own setting has plain short forms.
        has_certificate = variables.has("CERTIFICATE") or variables.has("CLIENT_CERTIFICATE")
        secure = not setting or has_certificate or _needs_tls(url, headers)
        advice = _advice(url, usual_port, protocol == "grpc" and not named_protocol)
    if setting and url.scheme != "http" and url.port is None and not secure:
        url = url._replace(netloc=f"{url.netloc}:{usual_port}")
    url = url._replace(scheme="https" if secure else "http")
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
        certificate=variables.file("CERTIFICATE"),
        client_certificate=variables.file("CLIENT_CERTIFICATE"),
        client_key=variables.file("CLIENT_KEY"),
        advice=advice if secure else "",
    )


def _needs_tls(url: SplitResult, headers: dict[str, str]) -> bool:
    """Credentials for another host must not travel in plain text. Any header may be one."""
    has_credentials = bool(headers or "@" in url.netloc or url.query)
    return url.port == 443 or (has_credentials and not _is_local(url))


def _advice(url: SplitResult, usual_port: int, inferred_grpc: bool) -> str:
    host = url.netloc.rpartition("@")[2] + ("" if url.port else f":{usual_port}")
    advice = f"if the collector has no TLS, write the endpoint as http://{host}{url.path}"
    if inferred_grpc and url.port not in (None, _GRPC_PORT):
        advice += f" and set {_PREFIX}PROTOCOL=grpc"
    return advice


def _is_local(url: SplitResult) -> bool:
    host = (url.hostname or "").rstrip(".")
    if host.rpartition(".")[2] == "localhost":
        return True
    try:
        # inet_aton also reads the short forms, such as 127.1.
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def milliseconds(variable: str, default_s: float) -> float:
    """Return in seconds the time that a variable gives in milliseconds."""
    number = _number(variable, "milliseconds")
    return default_s if number is None else number / 1000


def _number(variable: str, unit: str) -> float | None:
    text = _environ(variable)
    if re.fullmatch(r"\d{1,12}(\.\d*)?", text) and float(text):
        return float(text)
    if text:
        _ignore(variable, f"a number of {unit} above 0")
    return None


class _Variables:
    """Reads the variables of one signal: its own, or else the general ones."""

    def __init__(self, signal: Signal) -> None:
        self._own_prefix = f"{_PREFIX}{signal.upper()}_"

    def address(self) -> tuple[str, bool]:
        """Return the address, or an empty one, and whether it is to be used as it is."""
        variable, text = self._find("ENDPOINT")
        whole = variable.startswith(self._own_prefix)
        scheme, _, rest = text.partition("://")
        try:
            if scheme.lower() in _GRPC_TLS_SCHEMES:
                check_endpoint(f"grpc://{rest}")
                return text, whole
            if text:
                return check_endpoint(text), whole
        except ValueError:
            _ignore(variable, "an address such as http://localhost:4318")
        return "", False

    def has(self, name: str) -> bool:
        return bool(self._find(name)[1])

    def insecure(self) -> bool | None:
        variable, text = self._find("INSECURE")
        if text.lower() not in ("", "true", "false"):
            warn_once(variable, f"{variable} must be true or false, and counts as false")
        return text.lower() == "true" if text else None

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
        # Python's SDK reads seconds, and the specification says milliseconds. Nobody wants to wait
        # for 1,000 s, so the size tells which of the two the user has followed.
        number = _number(self._find("TIMEOUT")[0], "seconds") or 10.0
        return number if number < 1000 else number / 1000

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
