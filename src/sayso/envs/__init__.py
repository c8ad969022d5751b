"""Text environments: the contract, prompt templates and the built-in ones, which this import registers."""

import gymnasium as gym

from sayso.envs import babyai
from sayso.envs.answers import final_answer
from sayso.envs.arithmetic import calculator
from sayso.envs.batch import EnvBatch
from sayso.envs.checking import check
from sayso.envs.contract import EVALUATION_SEEDS, Outcome, Reply, View
from sayso.envs.factory import make
from sayso.envs.prompts import Prompt, get_prompt

__all__ = [
    "EVALUATION_SEEDS",
    "EnvBatch",
    "Outcome",
    "Prompt",
    "Reply",
    "View",
    "babyai",
    "calculator",
    "check",
    "final_answer",
    "get_prompt",
    "make",
]

gym.register("sayso/NamedDoor-v0", "sayso.envs.games:NamedDoor")
gym.register("sayso/GuessNumber-v0", "sayso.envs.games:GuessNumber")
gym.register("sayso/Prompts-v0", "sayso.envs.rlhf:Prompts")
gym.register("sayso/TextWorld-v0", "sayso.envs.textworld:TextWorld")
gym.register("sayso/ReasoningGym-v0", "sayso.envs.reasoning_gym:ReasoningGym")
gym.register("sayso/TextArena-v0", "sayso.envs.textarena:TextArena")
gym.register("sayso/OpenEnv-v0", "sayso.envs.openenv:OpenEnv")
