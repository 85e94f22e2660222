"""A server in a process of its own, and clients that keep it busy."""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

Body = dict[str, Any]

_SHARE_THAT_LEAVES = 0.2
_SECONDS_UNTIL_LOST = 120


@dataclass(frozen=True)
class Server:
    url: str
    pid: int


@contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "megatron_ptune", "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                if address := re.search(r" at (http://\S+)/v1", line):
                    yield Server(address[1], process.pid)
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


async def replies_in_turn(
    server: Server, bodies: Sequence[Body], clients: int, route: str
) -> list[Body]:
    """Each client sends the next body as soon as it has its reply."""
    waiting, replies = enumerate(bodies), [Body()] * len(bodies)

    async def client(session: aiohttp.ClientSession) -> None:
        for number, body in waiting:
            async with session.post(f"/v1/{route}", json=body, raise_for_status=True) as reply:
                replies[number] = await reply.json()

    async with aiohttp.ClientSession(server.url) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return replies


async def ask_in_turn(
    server: Server, bodies: Sequence[Body], clients: int, route: str = "completions"
) -> list[str]:
    """Returns the text of each reply, which is empty for an embedding."""
    replies = await replies_in_turn(server, bodies, clients, route)
    return [x["choices"][0]["text"] if "choices" in x else "" for x in replies]


async def ask_at_rate(
    server: Server, questions: Sequence[tuple[Body, str]], per_second: float, seconds: float
) -> Counter[str]:
    """Clients arrive whatever the server does. Counts what became of them."""
    chance, outcomes = random.Random(0), Counter[str]()

    async def client(session: aiohttp.ClientSession, body: Body, expected: str) -> None:
        leaves = chance.random() < _SHARE_THAT_LEAVES
        patience = chance.uniform(0, 10) if leaves else _SECONDS_UNTIL_LOST
        try:
            async with asyncio.timeout(patience):
                text = await _answer(session, body | {"stream": chance.random() < 0.5})
        except TimeoutError:
            outcomes["left" if leaves else "lost"] += 1
        except aiohttp.ClientError:
            outcomes["lost"] += 1
        else:
            outcomes["refused" if text is None else "right" if text == expected else "wrong"] += 1

    async with (
        aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.TaskGroup() as clients,
    ):
        started = time.monotonic()
        for number in range(round(seconds * per_second)):
            await asyncio.sleep(started + number / per_second - time.monotonic())
            clients.create_task(client(session, *chance.choice(questions)))
    return outcomes


async def _answer(session: aiohttp.ClientSession, body: Body) -> str | None:
    """None if the queue is full."""
    async with session.post("/v1/completions", json=body) as reply:
        if reply.status == 503 and (await reply.json())["error"]["code"] == "queue_full":
            return None
        reply.raise_for_status()
        parts = [await reply.text()]
        if body["stream"]:
            *parts, last = re.findall("^data: (.*)", parts[0], re.MULTILINE)
            if last != "[DONE]":
                raise aiohttp.ClientPayloadError(last)
        return "".join(json.loads(part)["choices"][0]["text"] for part in parts)
