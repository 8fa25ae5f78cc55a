"""A network link that can be slow, cut, silent or down: a TCP proxy on loopback.

with Link(cluster.sshd.port, delay=0.03) as link:
    connection = {**cluster.connection(), "port": link.port}
    link.hang()
    ...
    link.restore()
"""

import asyncio
import contextlib
import threading

from airflow_hpc_provider.testing._daemon import LOOPBACK, reserve_port


class Link:
    """Forwards `self.port` to `target_port`, from a thread of its own.

    `delay` is the round trip in seconds. It may be set at any time and does not limit throughput.
    `connections` counts those accepted, `cuts` the times that they were cut, and `sent` the bytes that
    went "up" (to the server) and "down".
    """

    def __init__(self, target_port, delay=0.0):
        self.delay = delay
        self.connections = 0
        self.cuts = 0
        self.sent = {"up": 0, "down": 0}
        self._target_port = target_port
        self._server = None
        self._open = set()
        self._budget = None
        self._budget_direction = None
        self._flowing = asyncio.Event()

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self.port = reserve_port(self._stack)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.restore()
        return self

    def __exit__(self, *exc_info):
        self.refuse()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._stack.close()

    def cut(self):
        """Close every open connection now. New ones work."""
        self._do(self._cut())

    def cut_after(self, count, direction=None):
        """Let `count` more bytes go "up", "down" or (None) both ways together, then cut, once."""
        if direction not in ("up", "down", None):
            raise ValueError(f"direction must be 'up', 'down' or None, not {direction!r}")
        self._budget_direction = direction
        self._budget = count

    def hang(self):
        """Pass nothing on and close nothing, on old and new connections, until `restore()`."""
        self._do(self._hang())

    def refuse(self):
        """Close the open connections, and refuse new ones until `restore()`."""
        self._do(self._refuse())

    def restore(self):
        """Undo `hang`, `refuse` and `cut_after`. What was held up is delivered; the delay stays."""
        self._do(self._restore())

    def _do(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _hang(self):
        self._flowing.clear()

    async def _restore(self):
        self._budget = None
        self._flowing.set()
        if self._server is None:
            self._server = await asyncio.start_server(self._accept, LOOPBACK, self.port, backlog=1024)

    async def _refuse(self):
        if self._server is not None:
            self._server.close()
            self._server = None
        await self._cut()

    async def _cut(self):
        await asyncio.gather(*self._cancel_all(), return_exceptions=True)

    def _cancel_all(self):
        self.cuts += 1
        return [task for task in self._open if task.cancel()]

    def _accept(self, reader, writer):
        self.connections += 1
        task = asyncio.create_task(self._join(reader, writer))
        self._open.add(task)
        task.add_done_callback(self._open.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _join(self, from_client, to_client):
        with contextlib.suppress(OSError, ExceptionGroup):
            from_server, to_server = await asyncio.open_connection(LOOPBACK, self._target_port)
            with contextlib.closing(to_server):
                async with asyncio.TaskGroup() as group:
                    ways = [("up", from_client, to_server), ("down", from_server, to_client)]
                    for direction, reader, writer in ways:
                        in_flight = asyncio.Queue(1024)
                        group.create_task(self._receive(reader, in_flight))
                        group.create_task(self._deliver(in_flight, writer, direction))

    async def _receive(self, reader, in_flight):
        while True:
            try:
                data = await reader.read(1 << 18)
            except OSError:
                data = b""
            await in_flight.put((self._loop.time() + self.delay / 2, data))
            if not data:
                return

    async def _deliver(self, in_flight, writer, direction):
        while True:
            due, data = await in_flight.get()
            await asyncio.sleep(due - self._loop.time())
            await self._flowing.wait()
            if not data:
                writer.write_eof()
                return
            counted = self._budget is not None and self._budget_direction in (direction, None)
            if counted:
                data = data[: self._budget]
                self._budget -= len(data)
            self.sent[direction] += len(data)
            writer.write(data)
            if counted and self._budget == 0:
                self._budget = None
                self._cancel_all()
                return
            await writer.drain()
