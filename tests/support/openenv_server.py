"""Real OpenEnv servers of a few small games.

As a script, it serves them on the two sockets that it inherits: the second by TLS, with a file's certificate.
"""

import asyncio
import itertools
import socket
import sys
import threading
from enum import StrEnum

import uvicorn
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

PASSWORD, TOKEN = "hunter/2", "sesame99"
MEETING = threading.Barrier(3)
ROWS = itertools.cycle(range(23))


class Say(Action):
    message: str


class Guess(Action):
    number: int
    note: str = ""


class Side(StrEnum):
    left = "left"
    right = "right"


class Turn(Action):
    side: Side


class Order(Action):
    dish: str
    table: int


class Seen(Observation):
    text: str


class Detailed(Seen):
    turns: tuple[int, ...] = (0,)
    hint: str | None = None


class Echo(Environment):
    """Shows one of 50 numbers, and answers with the action. The number itself wins, and "half" earns half."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    shown = Seen

    def reset(self, seed=None, episode_id=None):
        self.number = seed % 50
        return self.shown(text=f"Say {self.number}")

    async def step_async(self, action):
        fields = action.model_dump(mode="json", exclude={"metadata"})
        said = next(iter(fields.values()))
        if said == "crash":
            raise RuntimeError(f"no such key as {TOKEN}\x1b[2J")
        if said == "stall":
            await asyncio.sleep(30)
        if said == "meet":
            await asyncio.to_thread(MEETING.wait, 10)
        reward = {str(self.number): 1.0, "half": 0.5}.get(str(said))
        return self.shown(text=repr(fields), reward=reward, done=reward is not None)

    def step(self, action):
        raise NotImplementedError

    @property
    def state(self):
        return State()


class Verbose(Echo):
    shown = Detailed


class Unseeded(Echo):
    def reset(self, seed=None, episode_id=None):
        return Seen(text=f"Say {next(ROWS)}")


class Secretive(Echo):
    def reset(self, seed=None, episode_id=None):
        super().reset(seed)
        return Seen(text="Say my number")


def guarded(app):
    """Lets in only those who give the password, or the token."""

    async def check(scope, receive, send):
        key = dict(scope["headers"]).get(b"authorization")
        is_known = key == b"Basic bWU6aHVudGVyLzI=" or scope["query_string"] == f"token={TOKEN}".encode()
        await (app if is_known else FastAPI())(scope, receive, send)

    return check


def application():
    def served(env=Echo, action=Say, sessions=16):
        return create_fastapi_app(env, action, env.shown, max_concurrent_envs=sessions)

    app = FastAPI()
    app.get("/moved/schema")(lambda: RedirectResponse("/echo/schema"))
    app.get("/other/schema")(lambda: ["not", "OpenEnv"])
    app.mount("/private", guarded(echo := served()))
    app.mount("/echo", echo)
    app.mount("/single", served(sessions=1))
    app.mount("/guess", served(Verbose, Guess))
    app.mount("/turn", served(action=Turn))
    app.mount("/order", served(action=Order))
    app.mount("/unseeded", served(Unseeded))
    app.mount("/secretive", served(Secretive))
    return app


if __name__ == "__main__":
    plain, secure, certificate = sys.argv[1:]
    for number, file in [(plain, None), (secure, certificate)]:
        server = uvicorn.Server(uvicorn.Config(application(), log_level="critical", ssl_certfile=file))
        threading.Thread(target=server.run, args=([socket.socket(fileno=int(number))],), daemon=True).start()
    sys.stdin.read()  # it ends with the process that started it
