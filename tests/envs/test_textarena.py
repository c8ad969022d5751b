import re

import pytest

from sayso import UsageError
from sayso.envs import EVALUATION_SEEDS, check, make

ID = "sayso/TextArena-v0"


def outcome(env, moves, seed=0):
    """The reward and the info of a game that these moves end."""
    env.reset(seed=seed)
    for move in moves:
        _, reward, ended, _, info = env.step(move)
        if ended:
            return reward, info
        assert reward == 0
    raise AssertionError("the game goes on")


def test_an_observation_holds_only_what_is_new_and_a_win_pays_one():
    env = make(ID, {"game": "GuessTheNumber-v0", "max_number": 1000})
    opening = env.reset(seed=0)[0]
    assert "between 1 and 1000" in opening
    low, high, ended = 1, 1000, False
    while not ended:
        text, reward, ended, _, info = env.step(f"<think>[0]</think>I say [{(guess := (low + high) // 2)}]")
        assert ended or text in ("The target number is higher.", "The target number is lower.")
        low, high = (guess + 1, high) if "higher" in text else (low, guess - 1)
    assert (reward, info["success"]) == (1, True)
    assert env.reset(seed=0)[0] == opening
    assert check(env) == []


@pytest.mark.parametrize(
    "game",
    [
        *("2048", "Bandit", "Blackjack", "Countdown", "Crosswords", "Cryptarithm", "FifteenPuzzle"),
        *("LogicPuzzle", "Mastermind", "Minesweeper", "PegJump", "Slitherlink", "Sudoku", "TowerOfHanoi"),
    ],
)
def test_nonsense_forfeits_a_game(game):
    reward, info = outcome(make(ID, {"game": f"{game}-v0", "partial_credit": True}), ["nonsense"] * 4)
    assert (reward, info["success"], info["metrics"]["forfeited"]) == (0, False, 1)


@pytest.mark.parametrize("partial_credit", [False, True])
def test_giving_up_after_a_good_start_earns_nothing(partial_credit):
    env = make(ID, {"game": "GuessTheNumber-v0", "max_number": 1000, "partial_credit": partial_credit})
    reward, info = outcome(env, ["[500]", "no", "no"])
    assert info["metrics"]["score"] > 0.4
    assert (reward, info["success"], info["metrics"]["forfeited"]) == (0, False, 1)


@pytest.mark.parametrize("partial_credit", [False, True])
def test_progress_is_no_success_and_is_paid_only_on_request(partial_credit):
    settings = {"game": "GuessTheNumber-v0", "max_number": 1000, "max_turns": 1}
    reward, info = outcome(make(ID, settings | {"partial_credit": partial_credit}), ["[500]", "[501]"])
    assert 0.4 < info["metrics"]["score"] < 1
    assert (reward, info["success"]) == (info["metrics"]["score"] * partial_credit, False)


def test_giving_up_is_never_better_than_playing_on():
    env = make(ID, {"game": "LightsOut-v0", "max_turns": 1, "partial_credit": True})
    played = [outcome(env, ["[2 2]"], seed) for seed in range(20)]
    assert min(info["metrics"]["score"] for _, info in played) < 0
    assert min(reward for reward, _ in played) == outcome(env, ["no", "no"])[0] == 0


def test_only_the_best_button_of_a_bandit_is_paid():
    env = make(ID, {"game": "Bandit-v0", "buttons": ["a", "b", "c"], "num_turns": 1, "partial_credit": True})
    assert sorted(outcome(env, [button] * 2)[0] for button in "abc") == [0, 0, 1]


def test_with_actions_each_observation_holds_the_game_so_far_and_one_board():
    env = make(ID, {"game": "FrozenLake-v0", "num_holes": 0, "actions": ["down", "right"]})
    assert env.reset(seed=0)[1]["actions"] == ["down", "right"]
    env.step("down")
    text, *_, info = env.step("right")
    assert info["actions"] == ["down", "right"]
    assert text.startswith("Welcome to Frozen Lake")
    assert text.index("Your move: down") < text.index("Your move: right") < text.index("Current Board")
    assert text.count("Current Board") == 1


@pytest.mark.parametrize("game", ["FrozenLake", "Blackjack", "Secretary", "TowerOfHanoi"])
def test_actions_of_which_the_game_takes_none_are_refused_with_its_rules(game):
    opening = make(ID, {"game": f"{game}-v0"}).reset(seed=0)[0].splitlines()[0]
    with pytest.raises(UsageError, match=r"takes none of env\.kwargs\.actions, such as 'north'") as error:
        make(ID, {"game": f"{game}-v0", "actions": ["north", "south"]})
    assert opening in str(error.value)


@pytest.mark.parametrize(
    ("game", "actions"),
    [
        ("FrozenLake", ["up", "left", "down", "right"]),  # the first two lead into a wall at the start
        ("TowerOfHanoi", ["B C", "C A", "A B", "A C"]),
        ("Secretary", ["accept", "continue"]),
    ],
)
def test_only_an_action_that_is_never_valid_gets_a_warning(game, actions, caplog):
    make(ID, {"game": f"{game}-v0", "actions": actions})
    assert not caplog.messages
    make(ID, {"game": f"{game}-v0", "actions": [*actions, "dwon"]})
    (warning,) = caplog.messages
    assert warning.endswith("['dwon']")


def test_hidden_secrets_are_held_out_where_there_are_many():
    env = make(ID, {"game": "Mastermind-v0"})

    def secrets(first, count):
        for seed in range(first, first + count):
            assert env.reset(seed=seed)[1]["held_out"] == bool(first)
            yield tuple(env._match.game.state.game_state["secret_code"])

    assert not {*secrets(0, 300)} & {*secrets(EVALUATION_SEEDS, 50)}


@pytest.mark.parametrize("game", ["GuessTheNumber-v0", "TowerOfHanoi-v0"])
def test_a_game_with_too_few_problems_says_that_none_is_held_out(game):
    assert make(ID, {"game": game}).reset(seed=EVALUATION_SEEDS)[1] == {"held_out": False}


@pytest.mark.parametrize("game", ["Countdown", "Cryptarithm", "Slitherlink", "ThreeCardMonte"])
def test_the_agent_reads_why_a_move_is_invalid(game):
    env = make(ID, {"game": f"{game}-v0"})
    env.reset(seed=0)
    assert re.search("Reason: (Bad|Invalid) action", env.step("nonsense")[0])


def test_several_moves_in_one_reply_are_made_in_the_same_order_in_every_process():
    env = make(ID, {"game": "LogicPuzzle-v0"})
    env.reset(seed=0)
    table = next(iter(env._match.game.game_board.values()))
    moves = sorted(f"[{row} {column} X]" for row in table for column in table[row])
    assert re.findall(r"(.*) is valid", env.step(" ".join(moves))[0]) == moves


def test_a_move_on_which_the_game_raises_forfeits_it(caplog):
    reward, info = outcome(make(ID, {"game": "GuessTheNumber-v0"}), [f"[{'9' * 5000}]"])
    assert (reward, info["metrics"]["forfeited"]) == (0, 1)
    assert "counts as forfeited" in caplog.text


@pytest.fixture
def give_words(tmp_path, monkeypatch):
    """nltk has no data, until this gives it words and a tagger that takes them all for nouns."""
    import nltk

    def give(words):
        (lists := tmp_path / "corpora" / "words").mkdir(parents=True)
        for name in ("en", "en-basic"):
            (lists / name).write_text("\n".join(words))
        (tagger := tmp_path / "taggers" / "averaged_perceptron_tagger_eng").mkdir(parents=True)
        for part, content in {"weights": "{}", "tagdict": "{}", "classes": '["NN"]'}.items():
            (tagger / f"{tagger.name}.{part}.json").write_text(content)

    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("it asked for a download"))
    yield give
    nltk.corpus.words._unload()  # or it remembers the folder


@pytest.mark.parametrize("game", ["Hangman", "Wordle", "WordLadder", "WordSearch"])
def test_a_word_game_downloads_nothing(game, give_words):
    with pytest.raises(UsageError, match=r"Run: python -m nltk.downloader words"):
        make(ID, {"game": f"{game}-v0"})


@pytest.mark.parametrize("game", ["Hangman", "Wordle"])
def test_naming_the_secret_word_wins(game, give_words):
    give_words(["apple"])
    assert outcome(make(ID, {"game": f"{game}-v0"}), ["[apple]"])[0] == 1


def test_a_word_ladder_is_won_at_its_target(give_words):
    give_words(["cat", "cot", "dot"])
    env = make(ID, {"game": "WordLadder-v0", "min_distance": 2, "max_distance": 2})
    target = re.search(r"Target word: \*\*(\w+)", env.reset(seed=0)[0])[1]
    assert outcome(env, ["[cot]", f"[{target}]"])[0] == 1


def test_matches_of_a_word_game_share_only_its_words(give_words):
    give_words(["apple", "bread", "chair", "dance", "eagle", "flame"])
    first = make(ID, {"game": "WordSearch-v0"})
    second = first.make_sibling()
    assert first.reset(seed=0) == second.reset(seed=0)
    wrong = first.step("[0 0 0 1]")
    assert "19" in wrong[0]  # of 20 tries
    assert second.step("[0 0 0 1]") == wrong


def test_hangman_holds_out_words_and_not_their_lengths(give_words):
    give_words([first + "a" * n for first in "bcdfghjklm" for n in range(1, 13)])
    env = make(ID, {"game": "Hangman-v0"})
    assert len({env.reset(seed=seed)[0] for seed in range(200)}) == 12
    assert len({env.reset(seed=EVALUATION_SEEDS + seed)[1]["problem_id"] for seed in range(60)}) > 12
