import oracle
import pytest
import torch

from sayso.model import load

pytestmark = pytest.mark.slow
PROMPTS = ["Goal: go to the red ball\nYou see a wall\nAction: ", "Goal: go to the red ball\nAction: "]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("distilbert/distilgpt2", "tree"),
        ("google-t5/t5-small", "shared_encoder"),
        ("google/flan-t5-small", "shared_encoder"),
    ],
)
def test_scores_and_gradients_are_exact(name, layout):
    lm = load(name, precision="float32", device="cpu")
    assert lm.layout == layout
    oracle.assert_exact(
        lm, *zip(lm.encode(PROMPTS[0], ["turn left", "turn"]), lm.encode(PROMPTS[1], ["drop"]), strict=True)
    )
    if layout == "tree":
        scores = lm.score([*PROMPTS, "The capital of France is"], [" Paris", " Paris!"])[-1]
        assert scores.tolist() == pytest.approx([-5.891, -12.578], abs=1e-3)


@torch.no_grad()
def test_a_chat_model_answers_and_ends_its_turn():
    lm = load("HuggingFaceTB/SmolLM2-135M-Instruct", precision="float32", device="cpu")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    context = lm.tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    reply = lm.generate([context], temperature=0)[0][0]
    assert (lm.layout, reply.reason, "Paris" in reply.text) == ("tree", "end", True)
    batch = [context], [[reply.tokens]]
    oracle.assert_same_scores(lm.score(*batch), oracle.scores(lm.model, *batch))
