"""Every public name of the originals works, or says what to use."""

import importlib
import sys

import pytest
import tiny

import lamorel
from sayso.compat import trl, trlx
from sayso.compat.names import NotIncluded, original_names

PACKAGES = {"lamorel": lamorel, "trl": trl, "trlx": trlx}
# These libraries' functions do what the originals' of the same name do.
BORROWED = ("transformers", "accelerate", "logging", "builtins", "functools")


@pytest.mark.parametrize("library", PACKAGES)
def test_a_name_is_written_for_that_library_or_points_to_something(library):
    for path, names in original_names()[library]["modules"].items():
        module = importlib.import_module(PACKAGES[library].__name__ + path.removeprefix(library))
        assert not hasattr(module, "colour")
        for name in names.split():
            if name not in vars(module):
                with pytest.raises(NotIncluded, match=rf"^sayso does not include {path}\.{name}\. .{{20}}"):
                    getattr(module, name)
                continue
            found = getattr(module, name)
            home = (found if hasattr(found, "__name__") else type(found)).__module__
            assert home.startswith(BORROWED) or name in getattr(sys.modules[home], "__all__", [name]), name
            assert home.startswith((*BORROWED, f"sayso.compat.{library}.", "sayso.compat.removed")), name


def test_the_message_survives_an_import_and_a_torch_module():
    with pytest.raises(ImportError, match=r"trl\.TextEnvironment\. .*env\.kwargs\.tools"):
        from sayso.compat.trl import TextEnvironment  # noqa: F401
    with pytest.raises(ImportError, match='the key "__score"'):
        from lamorel.server.llms.module_functions import LogScoringModuleFn  # noqa: F401
    model = trlx.models.modeling_ppo.AutoModelForCausalLMWithHydraValueHead(tiny.gpt2(tiny.tokenizer()))
    with pytest.raises(AttributeError, match=r"forward_hydra\. .*reference\(\)"):
        model.forward_hydra()
