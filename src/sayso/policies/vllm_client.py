"""The HTTP routes of a vLLM server that sayso uses. Every failure is one message."""

import asyncio
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx2 as httpx
from anyio.from_thread import BlockingPortal, start_blocking_portal

from sayso.errors import SaysoError, UsageError
from sayso.model.samples import Drawn

Json = dict[str, Any]
MOST_REQUESTS = 256  # of one worker at a time; vLLM's default batch is as large
PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)  # seconds before each repeat of a request whose connection broke
API_KEY = "VLLM_API_KEY"  # the variable that the server itself reads


class VllmClient:
    """Sends requests to one URL, through no proxy and after no redirect."""

    def __init__(self, http: httpx.AsyncClient, portal: BlockingPortal, timeout: float) -> None:
        self.name = f"The server at {http.base_url.copy_with(userinfo=b'')}".rstrip("/")
        self._http, self._portal, self._timeout = http, portal, timeout
        self._places = asyncio.Semaphore(MOST_REQUESTS)

    def check_health(self) -> None:
        self._portal.call(self._send, "GET", "health", None)

    def load_adapter(self, name: str, folder: str) -> None:
        hint = (
            " It must run with --enable-lora, a --max-lora-rank that is high enough and "
            f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and be able to read {folder}."
        )
        self._portal.call(
            self._send, "POST", "v1/load_lora_adapter", {"lora_name": name, "lora_path": folder}, hint
        )

    def unload_adapter(self, name: str, timeout: float | None = None) -> None:
        self._portal.call(self._send, "POST", "v1/unload_lora_adapter", {"lora_name": name}, "", timeout)

    def sample(self, requests: Sequence[Json]) -> list[Drawn]:
        """For each request, the sampled tokens and their log-probabilities."""
        # A field that is left out would come from the model's generation config.
        whole = {"n": 1, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
        wanted = {"logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
        replies = self._portal.call(self._complete, [whole | wanted | each for each in requests])
        found: list[Drawn] = []
        with self._reading():
            for request, reply in zip(requests, replies, strict=True):
                (choice,) = reply.json()["choices"]
                tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
                if not 0 < len(tokens) == len(logprobs) <= request["max_tokens"]:
                    raise ValueError(f"{len(tokens)} tokens with {len(logprobs)} log-probabilities")
                if choice.get("finish_reason") not in ("stop", "length"):
                    raise ValueError(f"finish_reason is {choice.get('finish_reason')!r}")
                found.append((list(map(int, tokens)), _finite(logprobs)))
        return found

    def score(self, model: str, ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""
        request = {
            "model": model,
            "prompt": list(ids),
            "max_tokens": 1,
            "temperature": 1.0,
            "prompt_logprobs": 0,
        }
        (reply,) = self._portal.call(self._complete, [request | {"seed": 0}])
        with self._reading():
            places = reply.json()["choices"][0]["prompt_logprobs"][1:]
            return _finite([at[str(token)]["logprob"] for at, token in zip(places, ids[1:], strict=True)])

    async def _complete(self, requests: Sequence[Json]) -> list[httpx.Response]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._send("POST", "v1/completions", each)) for each in requests]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _send(
        self, method: str, route: str, body: Json | None, hint: str = "", timeout: float | None = None
    ) -> httpx.Response:
        try:
            async with self._places, asyncio.timeout(timeout or self._timeout):
                reply = await self._request(method, route, body)
        except TimeoutError:
            raise SaysoError(
                f"{self.name} did not answer /{route} within {self._timeout:g} s. "
                "If it is that slow, raise distributed.timeout."
            ) from None
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise SaysoError(f"{self.name} cannot be reached: {cause}. Is it running?") from None
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            hint = f" Put its key in the environment variable {API_KEY}."
        if not reply.is_success:
            raise SaysoError(
                f"{self.name} answered /{route} with {reply.status_code}: {reply.text!r:.400}.{hint}"
            )
        return reply

    async def _request(self, method: str, route: str, body: Json | None) -> httpx.Response:
        # A live server drops connections too, when many come at once. A seeded request is safe to repeat.
        for pause in PAUSES if body and "seed" in body else ():
            with suppress(httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
                return await self._http.request(method, route, json=body)
            await asyncio.sleep(pause)
        return await self._http.request(method, route, json=body)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise SaysoError(f"{self.name} gave a reply that is not vLLM's: {error!r:.200}") from None


@contextmanager
def connect(url: str, timeout: float) -> Iterator[VllmClient]:
    """A client for the server at this URL. `timeout` is the most seconds that one request may take."""
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or not 0 <= (base.port or 0) < 2**16:
        raise UsageError("rollout.server must be a URL such as http://127.0.0.1:8000")
    key = os.environ.get(API_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP client's own message would show the key
        raise UsageError(f"{API_KEY} must be one line of ASCII text.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # vLLM closes a connection that is idle for 5 s, and a request sent just then would fail.
    limits = httpx.Limits(max_connections=MOST_REQUESTS, keepalive_expiry=2)
    http = httpx.AsyncClient(base_url=base, headers=headers, limits=limits, timeout=None, trust_env=False)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(http):
        yield VllmClient(http, portal, timeout)


def _finite(numbers: Sequence[float]) -> list[float]:
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a log-probability is not finite")
    return list(map(float, numbers))
