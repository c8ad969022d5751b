"""A user's project in the working directory: modules that a test writes, edits and imports afresh."""

import importlib
import sys
import textwrap
from pathlib import Path

import sayso

ENVIRONMENT = """
class Env:
    def __init__(self, **options):
        self.options = options

    def reset(self, seed=None):
        return "go", {"actions": ["left", "right"]}

    def step(self, action):
        return "out", pay(self, action), True, False, {}
"""


class Project:
    def __init__(self):
        self.names = set()

    def write(self, name, *sources):
        """Write a module. The next import reads every module of the project again."""
        Path(f"{name}.py").write_text("\n".join(map(textwrap.dedent, sources)))
        self.names.add(name)
        self.forget()

    def forget(self):
        for name in self.names:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()


def train(*settings, updates=1, output="run", callback=None):
    """A run without a model, which takes a few milliseconds."""
    small = {"policy.kind": "random", "env.id": "mine:Env", "env.count": 2, "algorithm.steps": 1}
    return sayso.train("quickstart", small, *settings, updates=updates, output=output, callback=callback)
