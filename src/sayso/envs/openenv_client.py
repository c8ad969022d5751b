"""The routes of an OpenEnv server. Every failure is one message, which holds no secret of the URL."""

import base64
import json
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from sayso.errors import SaysoError, UsageError
from sayso.importing import import_extra

Json = dict[str, Any]

LONGEST_REPLY = 2**26  # bytes
_CLOSING = 0.05  # seconds for which hanging up waits for a server that has stalled
_SILENT = logging.Logger("websockets", logging.CRITICAL + 1)  # its lines would show the URL and the password


class Server:
    """One URL, reached through no proxy and after no redirect. Messages show only its host and port."""

    def __init__(self, url: Any, timeout: float) -> None:
        self.timeout = timeout
        self.has_stalled = False
        try:
            parts = urlsplit(url if isinstance(url, str) else "")
            is_secure = {"http": False, "ws": False, "https": True, "wss": True}[parts.scheme]
            self._address = parts.hostname or "", parts.port or (443 if is_secure else 80)
            # A password with a / or a ? in it would pass for the host, and be shown.
            if not (parts.hostname and url.isascii()) or " " in url or url.count("@") > ("@" in parts.netloc):
                raise ValueError
        except (KeyError, ValueError):
            raise UsageError(
                "env.kwargs needs url, the address of an OpenEnv server such as http://127.0.0.1:8000. "
                "Write any special character of a password with a percent sign."
            ) from None
        # One context for all sessions, since reading the trusted certificates takes longer than an episode.
        self._tls = ssl.create_default_context() if is_secure else None
        self._client = import_extra("websockets.sync.client", "openenv")
        self._lost = (OSError, HTTPException, import_extra("websockets", "openenv").WebSocketException)
        login, _, self._host = parts.netloc.rpartition("@")
        self._path = parts.path.rstrip("/").removesuffix("/ws")
        self._query = f"?{parts.query}" if parts.query else ""
        key = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode()
        self._headers = {"Authorization": f"Basic {key}"} if login else {}
        private = [*login.split(":"), key * bool(login), parts.query, self._path.strip("/")]
        private += [value for _, value in parse_qsl(parts.query)]
        self._private = sorted({*private, *map(unquote, private)} - {""}, key=len, reverse=True)
        self.name = f"the OpenEnv server at {self._host}"

    def schema(self) -> Json:
        """The JSON schemas of an action and an observation."""
        kind = partial(HTTPSConnection, context=self._tls) if self._tls else HTTPConnection
        with self.talking("cannot be reached"), closing(kind(*self._address, timeout=self.timeout)) as link:
            link.request("GET", f"{self._path}/schema{self._query}", headers=self._headers)
            if (reply := link.getresponse()).status != 200:
                raise SaysoError(
                    f"{self.name} answered /schema with the status {reply.status}. Check the url."
                )
            schema = json.loads(reply.read(LONGEST_REPLY))
            return {part: dict(schema[part]) for part in ("action", "observation")}

    def connect(self) -> "Session":
        url = f"{'wss' if self._tls else 'ws'}://{self._host}{self._path}/ws{self._query}"
        with self.talking("cannot be reached"):
            link = socket.create_connection(self._address, self.timeout)  # it then follows no redirect
            link.settimeout(None)
            connection = self._client.connect(
                url,
                sock=link,
                ssl=self._tls,
                additional_headers=self._headers,
                open_timeout=self.timeout,
                close_timeout=_CLOSING,
                ping_interval=None,  # a server that is busy with a step may not answer one
                max_size=LONGEST_REPLY,
                logger=_SILENT,
            )
            return Session(self, connection.__enter__())

    def quote(self, text: Any) -> str:
        """Words of the server's, or of a library's, made fit for a message."""
        text = str(text)
        for each in self._private:
            text = text.replace(each, "…")
        return repr(text[:300])

    @contextmanager
    def talking(self, failure: str) -> Iterator[None]:
        try:
            yield
        except SaysoError:
            raise
        except TimeoutError:
            self.has_stalled = True
            raise SaysoError(
                f"{self.name} did not answer within {self.timeout:g} s. "
                "If it is that slow, raise env.kwargs.timeout."
            ) from None
        except ssl.SSLCertVerificationError as error:
            raise SaysoError(
                f"{self.name} has a certificate that is not trusted: {self.quote(error.verify_message)}. "
                "If you signed it yourself, name its authority's file in the variable SSL_CERT_FILE."
            ) from None
        except self._lost as error:
            raise SaysoError(f"{self.name} {failure}: {self.quote(error)}. Is it running?") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SaysoError(f"{self.name} gave a reply that is not OpenEnv's: {self.quote(error)}") from None


class Refused(SaysoError):
    """The server found a message invalid, and the session goes on."""

    def __init__(self, message: str, reasons: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or {}  # by field


class Session:
    """One connection, which has an environment of its own on the server."""

    def __init__(self, server: Server, connection: Any) -> None:
        self._server, self._connection = server, connection
        self._is_waiting = False

    def send(self, kind: str, data: Json) -> None:
        self._is_waiting = True
        # A full server says so and hangs up at once. `receive` then gives its words, or reports the loss.
        with suppress(SaysoError), self._server.talking("has lost the connection"):
            self._connection.send(json.dumps({"type": kind, "data": data}))

    def receive(self) -> tuple[Json, Any, bool]:
        """The observation, the reward and whether the episode is over."""
        with self._server.talking("has lost the connection"):
            reply = json.loads(self._connection.recv(self._server.timeout))
            self._is_waiting = self._server.has_stalled = False
            data = dict(reply["data"])
            if reply["type"] == "error":
                raise self._failure(data)
            return dict(data["observation"]), data.get("reward"), bool(data.get("done"))

    def close(self) -> None:
        """Hang up after the server has, since only then is its place free for the next episode."""
        with suppress(SaysoError), self._server.talking("has closed"):
            if not (self._is_waiting or self._server.has_stalled):
                self._connection.send('{"type": "close"}')
                self._connection.recv(self._server.timeout)
        self._connection.close()

    def _failure(self, error: Json) -> SaysoError:
        name, quote = self._server.name, self._server.quote
        if error.get("code") == "CAPACITY_REACHED":
            return UsageError(
                f"{name} is full: it takes {int(error.get('max_sessions', 0))} at a time, and each episode "
                "under way needs a session. Raise its max_concurrent_envs, or lower env.count."
            )
        if error.get("code") == "VALIDATION_ERROR":
            reasons = {str((each["loc"] or [""])[0]): str(each["msg"]) for each in error.get("errors", ())}
            return Refused(f"{name} refused a message: {quote(reasons)}", reasons)
        return SaysoError(f"{name} failed: {quote(error.get('message'))}")
