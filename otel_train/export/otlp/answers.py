"""Limits the size of a server's HTTP answer, and the time that it may take.

The timeout of `requests` holds for each read from the socket, so an answer that comes byte by byte
never reaches it. The classes here give the whole answer, with its headers, one deadline.
"""

import gzip
import http.client
import io
import socket
import time
import zlib
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection, HTTPSConnection

MAX_BYTES = 4 << 20
"""The limit that the OTLP specification recommends. It holds before and after unpacking."""


def read_body(response: requests.Response) -> bytes | None:
    """Return the unpacked body, or None if it is too large. Raises urllib3's errors."""
    # Before version 2.6, urllib3 unpacks without a limit.
    body: bytes = response.raw.read(MAX_BYTES + 1, decode_content=False)
    if len(body) <= MAX_BYTES and response.headers.get("Content-Encoding", "").lower() == "gzip":
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            return b""
    return body if len(body) <= MAX_BYTES else None


class _TimedReader(io.RawIOBase):
    """Reads from a socket, whose timeout then holds for all reads together."""

    def __init__(self, connection: socket.socket, stream: io.RawIOBase) -> None:
        self._connection, self._stream = connection, stream
        self._end = time.monotonic() + (connection.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (left_s := self._end - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(left_s)
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_TimedReader(sock, self.fp.detach()))


class _Connection(HTTPConnection):
    response_class = _TimedResponse


class _TlsConnection(HTTPSConnection):
    response_class = _TimedResponse


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


class TimedAdapter(HTTPAdapter):
    """An adapter whose `timeout` holds for a whole answer. It follows no redirect."""

    def __init__(self) -> None:
        super().__init__()
        self.poolmanager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        # A SOCKS proxy needs its own pools. There the timeout holds for each read instead.
        if isinstance(manager, urllib3.ProxyManager):
            manager.pool_classes_by_scheme = self.poolmanager.pool_classes_by_scheme
        return manager
