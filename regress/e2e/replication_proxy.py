"""Faults of decoding that a sound server and plugin cannot be made to have."""

import asyncio
import contextlib
import struct
from typing import Any

from harness import Pipeline, Proxy

INTERNAL_ERROR = b"SERROR\0CXX000\0Munexpected state of the reorder buffer\0\0"
UNDECODABLE = "undecodable"


class ReplicationProxy(Proxy):
    """Ends a stream with an internal error at each event whose aggregate is UNDECODABLE.

    With `blames_prefilter` it does so only while the prefilter is on. With `unknown_option` the plugin is given an
    option that it does not know in place of `cork`. `prefiltered` has an entry for each stream that was started.
    """

    def __init__(self, pipeline: Pipeline, *, blames_prefilter: bool = False, unknown_option: bool = False) -> None:
        super().__init__(pipeline.database.port)
        self.blames_prefilter = blames_prefilter
        self.unknown_option = unknown_option
        self.prefiltered: list[bool] = []
        self._fails: dict[object, bool] = {}
        pipeline.shipper.options["dsn"] = pipeline.database.dsn(port=self.port, sslmode="disable", gssencmode="disable")

    async def _pump(self, link: Any, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            await (self._answers(link, source, sink) if sink is link.ends[0] else self._requests(link, source, sink))
        sink.close()

    async def _requests(self, link: object, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        while data := await source.read(1 << 20):
            if b"START_REPLICATION" in data:
                self.prefiltered.append(b"\"prefilter\" 'off'" not in data)
                self._fails[link] = self.prefiltered[-1] or not self.blames_prefilter
                if self.unknown_option:
                    data = data.replace(b'"cork"', b'"plug"')
            sink.write(data)

    async def _answers(self, link: object, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        while True:
            head = await source.readexactly(5)
            body = await source.readexactly(struct.unpack("!I", head[1:])[0] - 4)
            if self._fails.get(link) and UNDECODABLE.encode() in body:
                sink.write(b"E" + struct.pack("!I", len(INTERNAL_ERROR) + 4) + INTERNAL_ERROR + b"Z\0\0\0\5I")
                await source.read()
                return
            sink.write(head + body)
