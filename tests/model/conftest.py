import pytest
import tiny
import torch

from sayso.model import load


@pytest.fixture(scope="session")
def tok():
    return tiny.tokenizer()


@pytest.fixture(scope="session", params=["tree", "shared_encoder", "causal rows", "encoder rows"])
def build(request, tok):
    """Makes a new tiny policy, in each layout in turn."""
    make = tiny.t5 if "encoder" in request.param else tiny.gpt2
    sharp = {} if "encoder" in request.param else {"initializer_range": 0.2}

    def built(**options):
        layout = request.param.split()[-1]
        return load(make(tok, **sharp), tok, **{"precision": "float32", "layout": layout, **options})

    return built


@pytest.fixture(scope="session")
def lm(build):
    """Shared, so a test must leave its weights alone."""
    torch.manual_seed(1)
    return build(heads={"pair": torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(32, 2))})


@pytest.fixture
def fed():
    """`fed(lm)` gives a list that gets the number of tokens in each call of the first block."""
    handles = []

    def watch(lm, encoder=False):
        model, counts = lm.model, []
        if lm.is_encoder_decoder:
            block = (model.encoder if encoder else model.decoder).block[0]
        else:
            block = model.transformer.h[0]
        count = lambda _, args: counts.append(args[0].shape[:2].numel())  # noqa: E731
        handles.append(block.register_forward_pre_hook(count))
        return counts

    yield watch
    for handle in handles:
        handle.remove()


@pytest.fixture
def gpt2(tok):
    return load(tiny.gpt2(tok, initializer_range=0.2), tok, precision="float32")


@pytest.fixture
def t5(tok):
    return load(tiny.t5(tok), tok, precision="float32")
