import pytest
import torch

from sayso.algorithms.drrn import DrrnNetwork
from sayso.policies.small import word_ids
from sayso.policies.symbolic import MEMORY, SymbolicNetwork

BABYAI = (
    "you see a the carry wall door key ball box red green blue purple yellow grey open closed locked step "
    "steps left right forward and turn go pick up drop toggle to put next then after 0 1 2 3 4 5 6 , : "
    "possible action of agent goal observation"
)


def test_babyai_words_share_no_id():
    assert len(set(word_ids(BABYAI))) == len(BABYAI.split())
    assert word_ids("Red,ball") == word_ids("red , ball")


@torch.no_grad()
def test_drrn_gives_each_pair_the_value_that_it_has_alone():
    torch.manual_seed(0)
    network = DrrnNetwork()
    states = ["a red ball, 2 steps left", "", "a wall", "a wall"]
    candidates = [["go forward", "drop"], ["drop"], ["turn left now", "drop", "go"], ["go"]]

    def last_output(gru, text):
        return gru(network.embedding.weight[word_ids(text)])[1][0]

    for state, actions, found in zip(states, candidates, network(states, candidates), strict=True):
        told = last_output(network.state_reader, state)
        pairs = [torch.cat([told, last_output(network.action_reader, action)]) for action in actions]
        assert found.tolist() == pytest.approx([network.judge(pair).item() for pair in pairs], abs=1e-6)


@torch.no_grad()
def test_the_symbolic_network_reads_view_mission_and_memory_but_not_its_batch():
    torch.manual_seed(0)
    network = SymbolicNetwork()
    images, memories = torch.randint(8, (2, 7, 7, 3)), torch.randn(2, MEMORY)
    missions = ["go to the red ball", "open a door"]

    def logits(views, goals, pasts):
        percepts = network.perceive(images[views], [missions[goal] for goal in goals])
        return network.judge(network.remember(percepts, memories[pasts]))[0][0]

    alone = logits([0], [0], [0])
    assert torch.allclose(logits([0, 1], [0, 1], [0, 1]), alone, atol=1e-5)
    for other in (logits([1], [0], [0]), logits([0], [1], [0]), logits([0], [0], [1])):
        assert not torch.allclose(other, alone, atol=1e-3)
