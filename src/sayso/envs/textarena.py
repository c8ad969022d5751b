"""TextArena's games for one player, as conversations."""

import copy
import functools
import inspect
import json
import logging
import math
import pkgutil
import random
import re
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest import mock

from sayso.envs.answers import without_thinking
from sayso.envs.contract import TextEnv, Transition, show
from sayso.envs.generated import Split, check_settings
from sayso.envs.isolation import Isolation, SortedSet, import_library
from sayso.errors import SaysoError, UsageError, one_of, suggest
from sayso.importing import module_files

logger = logging.getLogger("sayso")

_UNFIT = {  # by class
    "BabyAiTextEnv": "needs packages that cannot be installed. Use sayso's own BabyAI levels.",
    "KlondikeEnv": "pays for quitting, and in TextArena 0.7.4 its code does not load.",
    "SetEnv": "gives full credit for naming one card three times, so training would learn only that.",
}
# What tells problems apart, by class, where a game's opening does not.
_IDENTITIES: dict[str, Callable[[Any], str]] = {
    "HangmanEnv": lambda game: game.state.game_state["target_word"],  # the opening shows only its length
    "LogicPuzzleEnv": lambda game: str(game.clues),  # 20 puzzles, with their tables shuffled
}
_NLTK_DATA = "python -m nltk.downloader words averaged_perceptron_tagger_eng"
_SURVEY = 100  # games, to see how many secrets there are
_MANY_SECRETS = 64  # distinct ones among those
_TRIALS = 10  # games, and positions in each, in which the given moves are tried
_MOST_TRIED = 100  # moves. In a longer list, some are valid too seldom to be told from misspelt ones.


class _Message(NamedTuple):
    kind: str  # the name of one of TextArena's observation types
    text: str


class _Match(NamedTuple):
    """A game under way."""

    game: Any
    isolation: Isolation
    messages: list[_Message]  # all so far

    def listen(self) -> str:
        """What the game has said since this was last asked, without its echo of the player's move."""
        new = [  # Countdown's echo has the move in place of a kind
            _Message(kind.name, str(text))
            for sender, text, kind in self.game.get_observation()[1]
            if sender != 0 and isinstance(kind, Enum) and kind.name != "PLAYER_ACTION"
        ]
        self.messages.extend(new)
        return "\n".join(each.text for each in new).strip()

    def recap(self) -> str:
        """The game so far, with only the latest of its boards."""
        boards = [at for at, each in enumerate(self.messages) if each.kind == "GAME_BOARD"]
        stale = set(boards[:-1])
        return "\n".join(each.text for at, each in enumerate(self.messages) if at not in stale).strip()

    @property
    def refused(self) -> bool:
        """Whether the last move was invalid."""
        state = self.game.state
        return bool(state.error_count or state.game_info[0].get("invalid_move"))


class TextArena(TextEnv):
    """An observation holds the game's new messages. The reward comes at the end, and is 1 for full credit.

    Given `actions`, the agent chooses among them. It is then shown one observation at a time, so each
    holds the game so far.
    """

    success_means = "the game ends with full credit"
    default_template = "raw"

    def __init__(
        self,
        game: str | None = None,
        actions: Sequence[str] | None = None,
        partial_credit: bool = False,
        **settings: Any,
    ) -> None:
        if not isinstance(game, str):
            raise UsageError("env.kwargs needs game, the id of a TextArena game such as GuessTheNumber-v0.")
        self._offer = {} if actions is None else {"actions": _read_actions(actions)}
        self._partial_credit = one_of("partial_credit", partial_credit, (False, True))
        self._rules = rules = _Rules(game, settings)
        self._match = rules.start(0)
        rules.play(self._match, "[1 + 1]")  # so that a game which would run a move as code is refused early
        if self._offer:
            rules.check_moves(self._offer["actions"])
        self._split = Split(rules.identity)
        self._has_ids = self._split.holds_out
        # With few secrets, an agent would only learn never to guess those that are held out.
        if not self._has_ids and len(set(map(rules.secret, range(_SURVEY)))) >= _MANY_SECRETS:
            self._split, self._has_ids = Split(rules.secret), True

    def make_sibling(self) -> Self:
        return copy.copy(self)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        drawn = self._split.draw(self._seed_episode(seed))
        self._match = self._rules.start(drawn.number)
        ids = {"problem_id": drawn.digest} if self._has_ids else {}
        return self._match.listen(), {"held_out": drawn.held_out, **ids, **self._offer}

    def step(self, action: str) -> Transition:
        match, move = self._match, without_thinking(action).strip()
        match.messages.append(_Message("PLAYER_ACTION", f"Your move: {move}"))
        is_over, news = self._rules.play(match, move), match.listen()
        if not is_over:
            return match.recap() if self._offer else news, 0.0, False, False, {**self._offer}
        scores, details = match.game.close()
        score, forfeited = float((scores or {}).get(0, 0)), bool(details[0].get("invalid_move"))
        if type(match.game).__name__ == "BanditEnv":  # its score is the regret of the last choice
            score = float(score in (0, 1))
        # Games pay for the progress so far also when invalid moves end them, and some charge for playing
        # on badly. Either would teach giving up.
        credit = 0.0 if forfeited else min(max(score, 0.0), 1.0)
        success = credit == 1
        info = {"success": success, "metrics": {"score": score, "forfeited": float(forfeited)}}
        text = f"{news}\n{details[0].get('reason') or ''}".strip()
        return text, credit if self._partial_credit else float(success), True, False, info


class _Rules:
    """Starts and plays the matches of one game. Each has a new instance, since a reset may leave traces."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self._name, self._settings = name, settings
        self._library = import_library("textarena", "textarena")
        if name not in (known := self._library.envs.registration.ENV_REGISTRY):
            hint = suggest(name, known) or " An id looks like GuessTheNumber-v0."
            raise UsageError(f"TextArena has no game {name!r}.{hint}")
        self._entry_point = known[name].entry_point
        source = _source(self._entry_point)
        if reason := _objection(self._entry_point, source):
            raise UsageError(f"{name} {reason}")
        layers = [Isolation(name).call(self._first_instance)]
        while isinstance(layers[-1], self._library.Wrapper):
            layers.append(layers[-1].env)
        game_class: Any = type(layers[-1])
        self._formats = [each.action for each in layers if isinstance(each, self._library.ActionWrapper)]
        self._make = functools.partial(game_class, **known[name].kwargs | settings)
        if "nltk" in source:  # a word game takes seconds to load its words, and its matches only read them
            self._make = functools.partial(copy.copy, layers[-1])
        if "matches = set(" in source:  # three games make the moves of one reply in the order of a set
            vars(sys.modules[game_class.__module__])["set"] = SortedSet
        self._has_failed = False

    def start(self, number: int) -> _Match:
        def begin() -> Any:
            game = self._make()
            game.reset(num_players=1, seed=number)
            return game

        isolation = Isolation(self._name, number)
        try:
            game = isolation.call(begin)
        except (AssertionError, ValueError) as error:
            if isinstance(error, SaysoError) or "players" not in str(error):
                raise
            raise UsageError(f"{self._name} is no game for one player: {error}") from None
        _repair(game.state)
        return _Match(game, isolation, [])

    def play(self, match: _Match, move: str) -> bool:
        """Make a move, and say whether the game is over."""
        for format_move in self._formats:
            move = format_move(move)
        try:
            return bool(match.isolation.call(lambda: match.game.step(move), may_run=())[0])
        except SaysoError:
            raise
        except Exception as error:  # some games raise on a move that they cannot read
            if not self._has_failed:
                message = "%s raised %.200r on the move %.80r. Such a game counts as forfeited."
                logger.warning(message, self._name, error, move)
            self._has_failed = match.game.state.game_info[0]["invalid_move"] = True
            return True

    def check_moves(self, moves: Sequence[str]) -> None:
        """Refuse moves of which the game takes none, and warn of single ones, which may be valid later on."""
        if len(moves) > _MOST_TRIED or not (invalid := self._never_valid(moves)):
            return
        if len(invalid) == len(moves):
            raise UsageError(
                f"{self._name} takes none of env.kwargs.actions, such as {moves[0]!r}, as a first move. "
                f"It says:\n{self.start(0).listen()}"
            )
        message = "In random play, %s never took these of env.kwargs.actions, so check them: %.200s"
        logger.warning(message, self._name, invalid)

    def _never_valid(self, moves: Sequence[str]) -> list[str]:
        """The moves that are refused in every position of some random games."""
        invalid, choose = list(moves), random.Random(0).choice
        for number in range(_TRIALS):
            match = self.start(number)
            match.game.state.error_allowance = math.inf
            for move in (each for _ in range(_TRIALS) for each in (*invalid, choose(moves))):
                is_over = self.play(match, move)
                if move in invalid and not match.refused:
                    invalid.remove(move)
                if not invalid:
                    return []
                if is_over:
                    break
        return invalid

    def identity(self, number: int) -> str:
        """What a match shares only with those of the same problem. As a rule, that is its opening."""
        match = self.start(number)
        identify = _IDENTITIES.get(type(match.game).__name__)
        return identify(match.game) if identify else match.listen()

    def secret(self, number: int) -> str:
        """A match's opening, with the state that the player cannot see."""
        match = self.start(number)
        state = match.game.state.game_state
        return match.listen() + json.dumps(state, skipkeys=True, default=lambda part: type(part).__name__)

    def _first_instance(self) -> Any:
        # Word games ask nltk for a download whenever they load, even if the words are there.
        with mock.patch("nltk.download"):
            try:
                given = self._entry_point
                takes = inspect.getfullargspec(pkgutil.resolve_name(given) if type(given) is str else given)
                if not takes.varkw:
                    check_settings(self._name, self._settings, takes.args[1:] + takes.kwonlyargs)
                return self._library.make(self._name, **self._settings)
            except SyntaxError as error:
                raise UsageError(f"{self._name} does not load in this version of Python: {error}") from None
            except LookupError as error:
                if "nltk" not in str(error).casefold():
                    raise
                raise UsageError(
                    f"{self._name} needs nltk's word lists, which sayso does not download. Run: {_NLTK_DATA}"
                ) from None


def _repair(state: Any) -> None:
    """Make a match's state take the calls that some games get wrong."""
    refuse = state.set_invalid_move

    def set_invalid_move(reason: Any, reward: Any = -1.0) -> None:  # four games swap the two
        refuse(*((reward, reason) if isinstance(reward, str) else (reason, reward)))

    state.set_invalid_move = set_invalid_move
    state.set_winners = lambda player_ids, reason: state.set_outcome(1, reason)  # FifteenPuzzle's way to win


def _read_actions(actions: Any) -> list[str]:
    """A command line's `[1, 2]` arrives as numbers."""
    if isinstance(actions, list | tuple) and actions and all(type(each) in (str, int) for each in actions):
        return list(dict.fromkeys(map(str, actions)))
    raise UsageError(f"actions must be a list of moves, such as [up, down], not {show(actions)}.")


def _source(entry_point: Any) -> str:
    """The code of one of TextArena's own games, which is read since importing it may start a download."""
    if not str(entry_point).startswith("textarena.envs."):
        return ""
    return Path(module_files(entry_point.partition(":")[0])[-1]).read_text(encoding="utf-8")


def _objection(entry_point: Any, source: str) -> str | None:
    if not source:
        return None
    if reason := _UNFIT.get(entry_point.partition(":")[2]):
        return reason
    if "SinglePlayerState" not in source:
        return "is no game for one player, and sayso plays only those."
    if re.search(r"OpenRouter|\.agents\b", source):
        return "has a language model on a paid service as its game master, which sayso does not contact."
    return None
