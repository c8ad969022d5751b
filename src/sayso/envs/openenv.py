"""An environment that an OpenEnv server runs."""

import copy
import json
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, Self

from sayso.envs.answers import without_thinking
from sayso.envs.contract import TextEnv, Transition, read_number
from sayso.envs.generated import DRAWS, Split, check_settings, digest_of
from sayso.envs.openenv_client import Json, Refused, Server, Session
from sayso.errors import SaysoError, UsageError, one_of, suggest

logger = logging.getLogger("sayso")

_SETTINGS = ("url", "action_field", "observation_fields", "full_credit", "hold_out", "timeout")
_REFUSALS = 3  # in a row, which cut an episode short
_COMMON_FIELDS = ("metadata", "reward", "done")
_REMEMBERED = 4096  # seeds, whose first observations are compared


class OpenEnv(TextEnv):
    """Each episode has a session of its own, so it finds no trace of another and leaves its place free."""

    success_means = "the episode ends with full credit"
    default_template = "raw"
    address_kwargs = ("url",)

    def __init__(
        self,
        url: str | None = None,
        action_field: str | None = None,
        observation_fields: str | Sequence[str] | None = None,
        full_credit: float | None = 1.0,
        hold_out: bool = True,
        timeout: float = 60.0,
        **fixed: Any,
    ) -> None:
        if read_number(timeout, "timeout") <= 0:
            raise UsageError(f"timeout must be above 0, not {timeout!r}.")
        self._full_credit = None if full_credit is None else read_number(full_credit, "full_credit")
        one_of("hold_out", hold_out, (False, True))
        self._server = Server(url, timeout)
        schema = self._server.schema()
        check_settings(self._server.name, fixed, [*_SETTINGS, *_fields(schema["action"])])
        self._action = _Action(schema["action"], action_field, fixed)
        self._shown = [observation_fields] if isinstance(observation_fields, str) else observation_fields
        for name in self._shown or ():
            _check_field("observation_fields", name, schema["observation"])
        self._split = Split(self._opening, keeps_seeds=True) if hold_out else None
        self._openings = _Openings(self._server.name)
        self._session: Session | None = None
        self._return, self._refusals = 0.0, 0

    def make_sibling(self) -> Self:
        sibling = copy.copy(self)
        sibling._session = None
        return sibling

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.close()
        seed = self._seed_episode(seed)
        if not self._split:
            return self._start(seed), {**self._action.offer}
        drawn = self._split.draw(seed)
        for _ in range(DRAWS):  # a server that ignores seeds gives another problem than it did to the split
            if drawn.fits(text := self._start(drawn.number)):
                ids = {"problem_id": digest_of(text)} if drawn.use else {}
                return text, {"held_out": drawn.held_out, **ids, **self._action.offer}
        raise SaysoError(
            f"{self._server.name} ignores seeds, and gave no problem for {drawn.use} in {DRAWS} resets. "
            "Make its reset draw from the seed, or set env.kwargs.hold_out=false."
        )

    def step(self, action: str) -> Transition:
        return self.step_many([self], [action])[0]

    @staticmethod
    def step_many(envs: Sequence["OpenEnv"], actions: Sequence[str]) -> list[Transition]:
        """All the actions are sent before any answer is awaited, so the server works on them together."""
        for env, action in zip(envs, actions, strict=True):
            env._live.send("step", env._action.message(action))
        return [env._outcome() for env in envs]

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    @property
    def _live(self) -> Session:
        if self._session is None:
            raise SaysoError("no episode is under way. Call reset first.")
        return self._session

    def _start(self, seed: int) -> str:
        self.close()
        self._session, self._return, self._refusals = self._server.connect(), 0.0, 0
        return self._begin(self._session, seed)

    def _begin(self, session: Session, seed: int) -> str:
        session.send("reset", {"seed": seed})
        self._openings.note(seed, text := self._text(session.receive()[0]))
        return text

    def _opening(self, seed: int) -> str:
        with closing(self._server.connect()) as session:
            return self._begin(session, seed)

    def _outcome(self) -> Transition:
        try:
            observation, given, done = self._live.receive()
            text, reward, self._refusals = self._text(observation), read_number(given or 0, "the reward"), 0
        except Refused as error:
            if error.reasons.keys() - {self._action.field, ""}:  # no mistake of the agent's
                raise SaysoError(str(error)) from None
            text, reward, done = (
                f"That is not a valid action: {'; '.join(error.reasons.values())}",
                0.0,
                False,
            )
            self._refusals += 1
        self._return += reward
        is_cut, info = self._refusals == _REFUSALS, {**self._action.offer}
        if self._full_credit is not None:
            info["success"] = done and self._return >= self._full_credit - 1e-9
        if done or is_cut:
            self.close()
        return text, reward, done, is_cut, info

    def _text(self, observation: Json) -> str:
        """A single field by itself, or else a line for each field that has a value."""
        names = self._shown or [name for name in observation if name not in _COMMON_FIELDS]
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name in names
            if (value := observation.get(name)) not in (None, "", [], {})
        }
        return "\n".join(text if len(names) == 1 else f"{name}: {text}" for name, text in texts.items())


class _Action:
    """How a reply becomes the server's action: it fills one field, and the settings fill any others."""

    def __init__(self, schema: Json, field: str | None, fixed: Json) -> None:
        free = {
            name: _forms(schema["properties"][name], schema) for name in _fields(schema) if name not in fixed
        }
        needed = [name for name in schema.get("required", ()) if name in free]
        if field is None:
            texts = [name for name, forms in free.items() if any(map(_is_free_text, forms))]
            if len(fitting := needed or texts or list(free)) != 1:
                raise UsageError(
                    f"the server's action has the fields {_fields(schema)!r:.300}. "
                    "Name the one that the agent fills, as env.kwargs.action_field."
                )
            field = fitting[0]
        _check_field("action_field", field, schema)
        if missing := [name for name in needed if name != field]:
            raise UsageError(
                f"the server's action also needs {missing[0]!r:.80}. Give it a value in env.kwargs."
            )
        self.field, self._fixed = field, fixed
        forms = _forms(schema["properties"][field], schema)
        self._is_text = any(form.get("type", "string") == "string" for form in forms)
        choices = [each for form in forms for each in form.get("enum", ())]
        names = [each if isinstance(each, str) else json.dumps(each) for each in choices]
        is_choice = names and all("enum" in form for form in forms)
        self.offer: Json = {"actions": names} if is_choice else {}

    def message(self, reply: str) -> Json:
        value = without_thinking(reply).strip()
        if not self._is_text:
            with suppress(ValueError, RecursionError):  # the server then says what is wrong with it
                value = json.loads(value, parse_constant=str)
        return self._fixed | {self.field: value}


class _Openings:
    """Warns, once, of a server whose episodes do not follow from their seeds."""

    def __init__(self, name: str) -> None:
        self._name, self._has_warned = name, False
        self._seen: dict[int, int] = {}

    def note(self, seed: int, text: str) -> None:
        if len(self._seen) == _REMEMBERED:
            self._seen = {}
        if self._seen.setdefault(seed, hash(text)) != hash(text) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "One seed gave two different first observations on %s. A group's episodes then have "
                "different problems, and runs do not repeat. Its reset must draw from the seed.",
                self._name,
            )


def _fields(schema: Json) -> list[str]:
    return [name for name in schema.get("properties", ()) if name not in _COMMON_FIELDS]


def _check_field(key: str, name: Any, schema: Json) -> None:
    if not isinstance(name, str) or name not in schema.get("properties", ()):
        hint = suggest(name, _fields(schema)) or f" It has {_fields(schema)!r:.300}."
        raise UsageError(f"{key}: the server has no such field as {name!r}.{hint}")


def _forms(field: Json, schema: Json) -> list[Json]:
    """The schemas of what a field may hold, apart from null."""
    forms = [
        schema.get("$defs", {}).get(form.get("$ref", "").rpartition("/")[2], form)
        for form in field.get("anyOf", [field])
    ]
    return [form for form in forms if form.get("type") != "null"]


def _is_free_text(form: Json) -> bool:
    return form.get("type") == "string" and not {"enum", "const"} & form.keys()
