"""JSON over HTTP, with retries.

http.client, because it knows neither proxies nor redirects: text goes to the URL and nowhere else.
No reply is ever quoted, since a server's error may repeat the prompt or the key.
"""

import http.client
import json
import os
import random
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from memguard._common.errors import InputError
from memguard.auditing.endpoint.address import KEY_VARIABLE, Endpoint
from memguard.errors import UnfinishedError

Parsed = TypeVar("Parsed")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_MAX_REPLY_BYTES = 1 << 24
_PASSING_STATUSES = (408, 409, 425, 429)


class BadReplyError(Exception):
    """Worth another try."""


class RefusedError(InputError):
    """The server will not take this request."""


class UnspellableError(Exception):
    """llama.cpp answers with an error where the model's output is not valid UTF-8."""


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._url = urlsplit(endpoint.url.strip())
        self._root = self._url.path.rstrip("/").removesuffix("/completions") or "/v1"
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
            self._headers["Authorization"] = f"Bearer {key}"
        self._connections: dict[int, http.client.HTTPConnection] = {}
        # Set by the first request that gives up, so that the others do too.
        self.stopped = threading.Event()
        self._cause = "the audit was interrupted"

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def ask(self, path: str, body: Any, parse: Callable[[Any], Parsed]) -> Parsed:
        """A GET if `body` is None."""
        for attempt in range(self._endpoint.retries + 1):
            if self.stopped.is_set():
                break
            pause = _FIRST_PAUSE * 2 ** min(attempt, 10) * random.SystemRandom().uniform(1, 1.25)
            try:
                response, content = self._exchange(path, body)
                if (asked := response.getheader("Retry-After", "")).isdecimal():
                    pause = max(pause, int(asked))
                _check_status(response.status, content)
                return parse(json.loads(content))
            except InputError:
                raise
            except BadReplyError as error:
                cause = str(error)
            except (OSError, http.client.HTTPException) as error:
                cause = f"the connection failed: {type(error).__name__}"
                self._connection().close()
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                cause = "its reply was empty or malformed"
            if attempt == self._endpoint.retries:
                self._cause = cause
                self.stopped.set()
            self.stopped.wait(min(pause, _LONGEST_PAUSE))
        raise UnfinishedError(
            f"{self._endpoint.url} stopped answering ({self._cause}), so there is no verdict. "
            "Once it is well, run the same command again to resume."
        )

    def _exchange(self, path: str, body: Any) -> tuple[http.client.HTTPResponse, bytes]:
        connection = self._connection()
        method, request = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, self._root + path, request, self._headers)
        response = connection.getresponse()
        content = response.read(_MAX_REPLY_BYTES)
        if response.length:  # read() with a size does not complain of a short body
            raise http.client.IncompleteRead(b"")
        return response, content

    def _connection(self) -> http.client.HTTPConnection:
        """One for each thread. A closed one opens again on its next request."""
        parts, thread = self._url, threading.get_ident()
        if thread not in self._connections:
            secure = parts.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            self._connections[thread] = kind(parts.netloc, timeout=self._endpoint.timeout)
        return self._connections[thread]


def _check_status(status: int, content: bytes) -> None:
    if status == 500 and b"Failed to parse input at pos" in content:
        raise UnspellableError
    if status == 500 and b"Context size has been exceeded" in content:
        raise BadReplyError("its requests share too small a context: lower --concurrency")
    if status >= 500 or status in _PASSING_STATUSES:
        raise BadReplyError(f"HTTP {status}")
    if 300 <= status < 400:
        raise InputError(
            f"The server redirects (HTTP {status}), and memguard follows no redirect. "
            "Give its final URL as --endpoint."
        )
    if status in (401, 403):
        raise InputError(
            f"The server denies access (HTTP {status}). Set {KEY_VARIABLE} to its key."
        )
    if status >= 400:
        raise RefusedError(
            f"The server refused a request (HTTP {status}); its log says why. It must offer "
            "/completions, take token ids as a prompt, and have a context as long as the records."
        )
