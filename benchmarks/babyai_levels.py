"""Random play and the bot on BabyAI's levels: python benchmarks/babyai_levels.py [EPISODES]"""

import random
import sys
from statistics import fmean

from sayso.envs import babyai, make

MIXED = "BabyAI-MixedTrainLocal-v0"
# Success and mean return of random play on GLAM's own code, over 3,000 episodes.
ORIGINAL = {
    "BabyAI-GoToRedBall-v0": (0.310, 0.184),
    "BabyAI-GoToLocal-v0": (0.298, 0.177),
    MIXED: (0.105, 0.062),
}


def play(env, seed, choose):
    """The return of one episode, which BabyAI pays on its last step."""
    _, info = env.reset(seed=seed)
    while True:
        _, reward, terminated, truncated, info = env.step(choose(info["actions"]))
        if terminated or truncated:
            return reward


def random_play(episodes):
    for level, (success, mean_return) in ORIGINAL.items():
        env, choose = make(level), random.Random(0).choice
        returns = [play(env, seed, choose) for seed in range(episodes)]
        ours = fmean(each > 0 for each in returns)
        error = (success * (1 - success) * (1 / episodes + 1 / 3000)) ** 0.5
        print(
            f"random  {level}  success {ours:.3f} (original {success:.3f}, "
            f"{(ours - success) / error:+.1f} standard errors)  "
            f"return {fmean(returns):.3f} (original {mean_return:.3f})"
        )


def bot_play(episodes):
    for task in babyai.TASKS:
        env = make(MIXED, {"tasks": task})
        returns = [play(env, seed, lambda _, env=env: env.expert_action()) for seed in range(episodes)]
        print(f"bot  {task}  success {fmean(each > 0 for each in returns):.3f}  return {fmean(returns):.3f}")


def held_out_missions(count):
    env, names = make(MIXED), [" ".join(pair) for pair in babyai.HELD_OUT]
    goals = [env.reset(seed=seed)[1]["goal"] for seed in range(count)]
    named = sum(any(name in goal for name in names) for goal in goals)
    print(f"{named} of {count} missions name a held-out pair")


if __name__ == "__main__":
    episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    random_play(episodes)
    bot_play(episodes // 5)
    held_out_missions(5 * episodes)
