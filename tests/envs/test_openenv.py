"""The OpenEnv adapter, against a real server on loopback."""

import logging
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import runs

import sayso
from sayso import SaysoError, UsageError
from sayso.config.sharing import shareable
from sayso.envs import EVALUATION_SEEDS, EnvBatch, check, make

pytestmark = pytest.mark.slow

ID = "sayso/OpenEnv-v0"
LOGIN, TOKEN = "me:hunter%2F2@", "sesame99"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a key, and a certificate for 127.0.0.1 that the key signed."""
    file = tmp_path_factory.mktemp("tls") / "server.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", file, "-out", file], check=True, capture_output=True)
    return file


@pytest.fixture(scope="module")
def hosts(certificate):
    """The server's two addresses, by their scheme."""
    script = Path(runs.__file__).with_name("openenv_server.py")
    with socket.create_server(("127.0.0.1", 0)) as plain, socket.create_server(("127.0.0.1", 0)) as secure:
        hosts = {
            "http": f"127.0.0.1:{plain.getsockname()[1]}",
            "https": f"127.0.0.1:{secure.getsockname()[1]}",
        }
        numbers = [plain.fileno(), secure.fileno()]
        command = [sys.executable, script, *map(str, numbers), certificate]
        server = subprocess.Popen(command, pass_fds=numbers, stdin=subprocess.PIPE)
    with server:
        try:
            make(ID, {"url": f"http://{hosts['http']}/echo", "timeout": 500})  # waits for its imports
            yield hosts
        finally:
            server.kill()


@pytest.fixture(scope="module")
def host(hosts):
    return hosts["http"]


@pytest.fixture
def world(host):
    """Makes an environment that sends each seed as it is."""
    with ExitStack() as stack:
        yield lambda name, **settings: stack.enter_context(
            closing(make(ID, {"url": f"http://{host}/{name}", "hold_out": False, **settings}))
        )


class Relay:
    """A way to the server that counts its connections, and can be cut."""

    def __init__(self, host):
        self.listener, self.links = socket.create_server(("127.0.0.1", 0)), []
        self.host = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.serve, args=(int(host.partition(":")[2]),), daemon=True).start()

    def serve(self, port):
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.links += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    @staticmethod
    def carry(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        for link in (self.listener, *self.links):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()


@pytest.fixture
def relay(host):
    with closing(Relay(host)) as relay:
        yield relay


def test_an_episode_follows_the_server_and_only_full_credit_is_a_success(world):
    env = world("echo")
    assert env.reset(seed=7) == ("Say 7", {})
    assert env.step("<think>7</think> hello ") == (
        "{'message': 'hello'}",
        0,
        False,
        False,
        {"success": False},
    )
    assert env.step("7")[1:] == (1, True, False, {"success": True})
    for settings, info in [({}, {"success": False}), ({"full_credit": 0.5}, {"success": True})]:
        env = world("echo", **settings)
        env.reset(seed=7)
        assert env.step("half")[1:] == (0.5, True, False, info)
    assert check(env) == []


def test_a_batch_has_a_session_for_each_episode_and_steps_them_together(host):
    with EnvBatch(ID, {"url": f"ws://{host}/echo/ws", "hold_out": False}, range(3)) as envs:
        envs.reset({0: 1, 1: 2, 2: 3})
        envs.step(dict.fromkeys(range(3), "meet"))  # it fails unless all three are there at once
        outcomes = envs.step(dict.fromkeys(range(3), "2"))
    assert [each.reward for each in outcomes.values()] == [0, 1, 0]


@pytest.mark.parametrize("scheme", ["https", "wss"])
def test_tls_needs_a_trusted_certificate(scheme, hosts, certificate, monkeypatch):
    settings = {"url": f"{scheme}://{hosts['https']}/echo", "hold_out": False}
    with pytest.raises(SaysoError, match=r"not trusted: 'self.signed certificate'.*SSL_CERT_FILE"):
        make(ID, settings)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with closing(make(ID, settings)) as env:
        monkeypatch.delenv("SSL_CERT_FILE")  # episodes do not read the certificates again
        assert env.reset(seed=7) == ("Say 7", {})
        assert env.step("7")[1:] == (1, True, False, {"success": True})


def test_the_schema_gives_the_field_its_type_and_its_choices(world):
    guess, turn = world("guess"), world("turn")
    assert guess.reset(seed=7)[0] == "text: Say 7\nturns: [0]"
    assert guess.step("8")[0].startswith("text: {'number': 8, 'note': ''}")
    assert world("guess", observation_fields="text").reset(seed=7)[0] == "Say 7"
    assert turn.reset(seed=0)[1] == {"actions": ["left", "right"]}
    assert turn.step("left")[0] == "{'side': 'left'}"
    order = world("order", table=4)
    order.reset(seed=0)
    assert order.step("soup")[0] == "{'dish': 'soup', 'table': 4}"


def test_an_invalid_action_is_explained_and_three_in_a_row_cut_the_episode(world):
    env = world("guess")
    env.reset(seed=7)
    steps = [env.step(action) for action in ("seven", "NaN", "8", "a", "[", "c")]
    assert "valid integer" in steps[0][0]
    assert [step[1:4] for step in steps] == [(0, False, False)] * 5 + [(0, False, True)]


def test_an_invalid_setting_is_not_blamed_on_the_agent(world):
    env = world("order", table="any")
    env.reset(seed=0)
    with pytest.raises(SaysoError, match=r"refused a message.*table.*valid integer"):
        env.step("soup")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("order", {}, r"\['dish', 'table'\].*env.kwargs.action_field"),
        ("order", {"action_field": "dish"}, "also needs 'table'.*env.kwargs"),
        ("echo", {"action_field": "mesage"}, "Did you mean 'message'"),
        ("echo", {"observation_fields": ["txt"]}, "Did you mean 'text'"),
        ("echo", {"timeot": 1}, "Did you mean 'timeout'"),
        ("echo", {"timeout": 0}, "above 0"),
        ("absent", {}, "status 404"),
        ("moved", {}, "status 307"),
        ("other", {}, "not OpenEnv's"),
    ],
)
def test_a_mistake_is_one_message(world, name, settings, message):
    with pytest.raises(SaysoError, match=message):
        world(name, **settings)


@pytest.mark.parametrize(
    "url",
    [None, 80, "127.0.0.1:80", "file:///x", "http://", "http://me:hunter/2@127.0.0.1", "http://[hunter"],
)
def test_a_bad_url_is_refused_unseen(url):
    with pytest.raises(UsageError, match="needs url") as caught:
        make(ID, {"url": url})
    assert "hunter" not in str(caught.value)


def test_a_missing_extra_is_one_message(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets.sync.client", None)
    with pytest.raises(UsageError, match=r"its \[openenv\] extra"):
        world("echo")


def test_a_full_server_is_one_message_and_an_ended_episode_frees_its_place(world):
    first, second = world("single"), world("single")
    for _ in range(10):
        first.reset(seed=1)
        first.step("1")
        second.reset(seed=1)
        with pytest.raises(UsageError, match=r"full: it takes 1 at a time.*max_concurrent_envs.*env.count"):
            first.reset(seed=1)
        second.close()


def test_a_stalled_step_is_one_message(world):
    env = world("echo")
    env.reset(seed=0)
    env._server.timeout = 0.2  # only now, so that a busy machine cannot fail the reset
    with pytest.raises(SaysoError, match=r"did not answer within 0.2 s.*env.kwargs.timeout"):
        env.step("stall")


@pytest.mark.parametrize("form", [f"http://{LOGIN}{{}}/private", f"http://{{}}/private?token={TOKEN}"])
def test_a_lost_connection_is_one_message_and_secrets_stay_unseen(relay, form, caplog):
    caplog.set_level(logging.DEBUG)
    with EnvBatch(ID, {"url": form.format(relay.host), "hold_out": False}, [0]) as envs:
        assert envs.reset({0: 3})[0].observation == "Say 3"
        relay.close()
        with pytest.raises(SaysoError, match=f"server at {relay.host} has lost the connection") as lost:
            envs.step({0: "3"})
        with pytest.raises(SaysoError, match="cannot be reached") as gone:
            envs.reset({0: 3})
    said = f"{lost.value} {gone.value} {caplog.text}"
    assert not any(secret in said for secret in ("hunter", "bWU6", TOKEN))


def test_a_servers_words_are_quoted_without_secrets_or_escapes(world):
    env = world(f"private?token={TOKEN}")
    env.reset(seed=0)
    with pytest.raises(SaysoError) as caught:
        env.step("crash")
    assert str(caught.value).endswith(r"failed: 'no such key as …\x1b[2J'")


def test_a_server_that_ignores_seeds_is_named_once(world, caplog):
    for name, warnings in [("echo", 0), ("unseeded", 1)]:
        env = world(name)
        for seed in (1, 2, 1, 1):
            env.reset(seed=seed)
        assert caplog.text.count("two different first observations") == warnings


@pytest.mark.parametrize("name", ["single", "unseeded"])
def test_by_default_evaluation_has_no_problem_of_training(host, name):
    with closing(make(ID, {"url": f"http://{host}/{name}"})) as env:
        training = {env.reset(seed=seed)[0] for seed in range(30)}
        test = [env.reset(seed=EVALUATION_SEEDS + seed) for seed in range(8)]
    assert all(info["held_out"] and text not in training for text, info in test)
    assert len({info["problem_id"] for _, info in test}) == len({text for text, _ in test}) > 1


def test_a_server_whose_episodes_open_alike_soon_gets_its_seeds_as_they_are(relay):
    with closing(make(ID, {"url": f"http://{relay.host}/secretive"})) as env:
        assert env.reset(seed=EVALUATION_SEEDS) == ("Say my number", {"held_out": False})
        assert env.step(str(EVALUATION_SEEDS % 50))[1] == 1
    assert len(relay.links) / 2 < 25


def test_what_is_shared_has_neither_the_address_nor_a_fixed_field():
    shared = shareable({"env": {"id": ID, "kwargs": {"url": "http://127.0.0.1:1", "key": TOKEN}}})
    assert set(shared["env"]["kwargs"].values()) == {"<withheld>"}


@pytest.fixture
def train(chat_model, tmp_path, monkeypatch, no_report):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mine"))
    small = {"model.name": chat_model, "updates": 1, "env.count": 2, "env.max_steps": 2}
    small |= {"algorithm.group_size": 2, "policy.max_new_tokens": 2}
    return lambda url: sayso.train("chat", small, f"env.id={ID}", url, output=tmp_path / "run")


def test_a_secret_in_the_url_is_never_stored(train, host, tmp_path, monkeypatch):
    url = f"http://{LOGIN}{host}/private"
    with pytest.raises(UsageError, match=r"env.kwargs.url.from_env=NAME") as caught:
        train(f"env.kwargs.url={url}")
    assert "hunter" not in str(caught.value)
    monkeypatch.setenv("WORLD", url)
    run = train("env.kwargs.url.from_env=WORLD")
    assert sayso.evaluate(run, episodes=1)["episodes"] == 1
    assert not any(b"hunter" in content for content in runs.contents(tmp_path).values())


def test_somebody_elses_run_contacts_no_server_until_it_is_given_again(train, relay, tmp_path, monkeypatch):
    setting = f"env.kwargs.url=http://{relay.host}/echo"
    run = train(setting)
    assert sayso.evaluate(run, episodes=1)["episodes"] == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user's"))
    contacts = len(relay.links)
    for command in (sayso.evaluate, sayso.train):
        with pytest.raises(UsageError, match=f"would contact the server 'http://{relay.host}/echo'"):
            command(run)
    sayso.load_agent(run)
    assert len(relay.links) == contacts
    assert sayso.evaluate(run, setting, episodes=1)["episodes"] == 1
