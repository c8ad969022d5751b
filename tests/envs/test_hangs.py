import re
import threading

import pytest
from processes import wait_until

from sayso.envs import EnvBatch, Reply


def test_a_reward_that_waits_is_named_by_its_line_and_may_still_finish(caplog):
    def judge(replies):
        wait_until(lambda: caplog.messages)
        return [1.0]

    def patient(replies):
        answer = threading.Thread(target=judge, args=[replies])
        answer.start()
        answer.join()
        return [1.0]

    with EnvBatch("sayso/Prompts-v0", {"prompts": ["a", "b"], "reward": patient}, [0], timeout=0.4) as batch:
        batch.reset({0: 0})
        assert batch.step({0: Reply("hi")})[0].reward == 1
    line = patient.__code__.co_firstlineno + 3
    place = re.escape(f"{__file__}, line {line}, in patient")
    assert re.search(f"step has not returned .* at {place}, which waits at .*threading", caplog.messages[0])


@pytest.mark.slow
def test_a_step_that_waits_in_a_subprocess_is_named(tmp_path, capfd):
    said = []

    def release():
        try:
            wait_until(lambda: said.append(capfd.readouterr().err) or "It waits" in "".join(said))
        finally:
            (tmp_path / "go").touch()

    with EnvBatch("scripted_envs:Waiting", {"folder": tmp_path}, [0], parallel=1, timeout=0.4) as batch:
        batch.reset({0: 5})
        threading.Thread(target=release).start()
        assert batch.step({0: "up"})[0].view.observation == "6"
    assert re.search(r"step \(seed 5\) has not returned .*scripted_envs.py, line \d+, in step", "".join(said))
