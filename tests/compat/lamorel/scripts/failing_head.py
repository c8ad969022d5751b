"""A v0.3 script whose head has a fault."""

import os
from pathlib import Path

import hydra

from lamorel import BaseModuleFunction, Caller

Path(f"{os.getpid()}.pid").write_text(str(int(os.environ["RANK"])))


class Faulty(BaseModuleFunction):
    def forward(self, forward_outputs, **kwargs):
        return {}["the head's own fault"]


@hydra.main(config_path="config", config_name="config", version_base=None)
def main(config):
    caller = Caller(config.lamorel_args, custom_module_functions={"main": {"faulty": Faulty()}})
    print("probability", caller.score(["go"], [[""]])[0].tolist())
    caller.custom_module_fns(["faulty"], ["go"])


if __name__ == "__main__":
    main()
