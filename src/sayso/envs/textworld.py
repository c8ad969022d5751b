"""TextWorld's generated games, played with their admissible commands."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from sayso.envs.contract import EVALUATION_SEEDS, VALIDATION_SEEDS, TextEnv, Transition
from sayso.errors import UsageError, one_of, whole_number
from sayso.importing import import_extra

_INFOS = ("admissible_commands", "description", "inventory", "objective", "policy_commands", "won")
_LOOKING = ("examine", "look", "inventory")
_ATTEMPTS = 20
_SEED_BLOCK = VALIDATION_SEEDS - EVALUATION_SEEDS


class TextWorld(TextEnv):
    """A seed picks a game, which is generated on first use and kept on disk. Winning pays 1."""

    success_means = "the agent wins the game"
    output_kwargs = ("cache",)

    def __init__(
        self,
        rooms: int = 2,
        objects: int = 4,
        quest_length: int = 2,
        games: int = 100,
        eval_games: int = 50,
        max_steps: int = 10,
        looking: bool = True,
        cache: str | None = None,
    ) -> None:
        self._rooms = whole_number("rooms", rooms, least=1, most=50)
        self._objects = whole_number("objects", objects, least=1, most=100)
        self._quest_length = whole_number("quest_length", quest_length, least=1, most=20)
        self._games = whole_number("games", games, least=1)
        self._eval_games = whole_number("eval_games", eval_games, least=1)
        self._max_steps = whole_number("max_steps", max_steps, least=1)
        self._looking = one_of("looking", looking, (False, True))
        self._textworld = import_extra("textworld", "textworld")
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sayso", "textworld")
        kind = f"v1-{self._textworld.__version__}-rooms{rooms}-objects{objects}-quest{quest_length}"
        self._folder = Path(cache or home, kind).expanduser()
        self._game: Any = None
        self._state: Any = None
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        number = self._game_number(self._seed_episode(seed))
        self.close()
        infos = self._textworld.EnvInfos(**dict.fromkeys(_INFOS, True))
        self._game = self._textworld.start(str(self._game_file(number)), infos)
        self._game.seed(1)  # The interpreter's own randomness is otherwise seeded from the clock.
        self._state, self._steps = self._game.reset(), 0
        info = {"goal": _one_line(self._state["objective"]), "game": number, **self._offer()}
        return self._observe(feedback=""), info | {
            "problem_id": number,
            "held_out": number >= EVALUATION_SEEDS,
        }

    def step(self, action: str) -> Transition:
        self._state, _, over = self._game.step(one_of("the action", action, self._commands()))
        self._steps += 1
        won = bool(self._state["won"])
        if over:
            return "You have won." if won else "You have lost.", float(won), True, False, {"success": won}
        # The interpreter ends each answer with its prompt and status line.
        feedback = self._state.feedback.rsplit("\n>", 1)[0]
        info = {"success": False, **self._offer()}
        return self._observe(feedback), 0.0, False, self._steps >= self._max_steps, info

    def expert_action(self) -> str:
        """The next command of TextWorld's own solution."""
        return (self._state["policy_commands"] or self._commands())[0]

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
            self._game = None

    def _commands(self) -> list[str]:
        commands = self._state["admissible_commands"]
        useful = [command for command in commands if self._looking or not command.startswith(_LOOKING)]
        return useful or list(commands)

    def _offer(self) -> dict[str, Any]:
        """The commands, and the state's name: all that the agent is shown but the game's last answer."""
        commands = self._commands()
        return {"actions": commands, "state_id": "\n".join([self._observe(feedback=""), *commands])}

    def _observe(self, feedback: str) -> str:
        parts = map(_one_line, [feedback, self._state["description"], self._state["inventory"]])
        return " ".join(filter(None, dict.fromkeys(parts)))  # After a move, the feedback is the description.

    def _game_number(self, seed: int) -> int:
        """Training, evaluation and evaluation during training each have games of their own."""
        if seed < EVALUATION_SEEDS:
            return seed % self._games
        offset = seed % _SEED_BLOCK
        return seed - offset + offset % self._eval_games

    def _game_file(self, number: int) -> Path:
        folder = self._folder / str(number)
        if not folder.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            # Workers share the cache, and a game appears in it whole or not at all.
            with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                if not folder.exists():
                    self._generate(number, Path(scratch, "game", "game.z8"))
                    Path(scratch, "game").rename(folder)
        return folder / "game.z8"

    def _generate(self, number: int, path: Path) -> None:
        generator = self._textworld.generator
        for attempt in range(_ATTEMPTS):
            options = self._textworld.GameOptions()
            options.nb_rooms, options.nb_objects = self._rooms, self._objects
            options.quest_length, options.path = self._quest_length, str(path)
            options.seeds = _seeds(number, attempt)
            try:
                generator.compile_game(generator.make_game(options), options)
                return
            except generator.QuestGenerationError:
                continue
        raise UsageError(f"TextWorld finds no quest of {self._quest_length} steps. Give it more rooms.")


def _seeds(number: int, attempt: int) -> dict[str, int]:
    numbers = np.random.SeedSequence([number, attempt]).generate_state(4).tolist()
    return dict(zip(("map", "objects", "quest", "grammar"), numbers, strict=True))


def _one_line(text: str) -> str:
    return " ".join(text.split())
