"""What the launcher tells the processes that it starts."""

import os

from pydantic import BaseModel, Field

from sayso.compat.lamorel.gpus import VISIBLE
from sayso.compat.lamorel.settings import TIMEOUT

_VARIABLE = "SAYSO_LAMOREL"


class Handover(BaseModel, frozen=True):
    start: str = Field(default_factory=os.getcwd)  # the folder in which the launcher was started
    visible_gpus: str | None = Field(default_factory=lambda: os.environ.get(VISIBLE))
    meeting_timeout: float = TIMEOUT
    advice: str = ""  # for when other launchers do not come; empty where there are none
    experiment: str = ""

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: self.model_dump_json()}


def handover() -> Handover:
    return Handover.model_validate_json(os.environ.get(_VARIABLE, "{}"))
