"""BabyAI's planner."""

from typing import Any

from sayso.envs.babyai.guards import BoundedBot


class Bot(BoundedBot):
    """Build one after each reset. `replan()` gives the next action."""

    def __init__(self, mission: Any) -> None:
        super().__init__(mission.unwrapped)
