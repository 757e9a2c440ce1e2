"""A TCP proxy that misbehaves on request."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from harness.ports import HOST, free_port
from harness.process import Resource

# Bytes on their way, each chunk with the time it is due; None ends them.
_Wire = asyncio.Queue[tuple[float, bytes] | None]


@dataclass(eq=False)
class _Link:
    """One client's connection and ours to the server."""

    ends: list[asyncio.StreamWriter] = field(default_factory=list)
    silent: bool = False

    def abort(self) -> None:
        for end in self.ends:
            end.transport.abort()


class Proxy(Resource):
    """Forwards `port` to a loopback `target_port`. Set `delay` to add that many seconds in each direction."""

    def __init__(self, target_port: int) -> None:
        super().__init__()
        self.target_port = target_port
        self.port = free_port()
        self.delay = 0.0
        self.peak_connections = 0
        self._links: set[_Link] = set()
        self._silencing_new = False
        self._server: asyncio.Server | None = None

    def open(self) -> None:
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.cleanup.callback(self._loop.close)
        self.cleanup.callback(thread.join)
        self.cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.cleanup.callback(lambda: self._call(self._shut_down()))
        self.restore()

    @property
    def connections(self) -> int:
        return len(self._links)

    def cut(self) -> None:
        """Resets the open connections. New ones work."""
        self._call(self._cut())

    def refuse(self) -> None:
        """Resets the open connections and refuses new ones until `restore`, as a stopped server would."""
        self._call(self._refuse())

    def black_hole(self, *, new_connections: bool = True) -> None:
        """Leaves the open connections half-open for good: nothing passes, not even a close.

        New connections meet the same fate until `restore`, unless `new_connections` is false.
        """
        self._call(self._black_hole(new_connections))

    def restore(self) -> None:
        """Serves new connections normally. Half-open ones stay so until `cut`."""
        self._call(self._restore())

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _cut(self) -> None:
        for link in self._links:
            link.abort()
        self._links.clear()

    async def _refuse(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        await self._cut()

    async def _black_hole(self, new_connections: bool) -> None:
        self._silencing_new = new_connections
        for link in self._links:
            link.silent = True

    async def _restore(self) -> None:
        self.delay = 0.0
        self._silencing_new = False
        self._server = self._server or await asyncio.start_server(self._serve, HOST, self.port, limit=1 << 20)

    async def _shut_down(self) -> None:
        await self._refuse()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        link = _Link([to_client], self._silencing_new)
        self._links.add(link)
        self.peak_connections = max(self.peak_connections, len(self._links))
        with contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection(HOST, self.target_port, limit=1 << 20)
            link.ends.append(to_server)
            # The link may have been cut, or the port closed, while we were connecting.
            if self._server and link in self._links:
                await asyncio.gather(self._pump(link, from_client, to_server), self._pump(link, from_server, to_client))
        link.abort()
        self._links.discard(link)

    async def _pump(self, link: _Link, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        # Reading goes on while earlier bytes wait for their time, as on a long wire.
        wire: _Wire = asyncio.Queue(maxsize=256)
        delivery = asyncio.create_task(self._deliver(link, wire, sink))
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 20):
                await wire.put((self._loop.time() + self.delay, data))
        await wire.put(None)
        await delivery

    async def _deliver(self, link: _Link, wire: _Wire, sink: asyncio.StreamWriter) -> None:
        while chunk := await wire.get():
            due, data = chunk
            if due > self._loop.time():
                await asyncio.sleep(due - self._loop.time())
            if not link.silent and not sink.is_closing():
                sink.write(data)
                with contextlib.suppress(OSError):
                    await sink.drain()
        if not link.silent:
            sink.close()
