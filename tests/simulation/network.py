"""Connections to the in-memory server. Each keeps its order, but calls and their answers get lost or come late."""

import asyncio
import itertools
import json

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.connection import Message
from segue_schemas.errors import NoResponders, Unavailable
from tests.simulation.stores import JetStream, fault


class Network:
    def __init__(self, loop, rng):
        self.loop, self.rng = loop, rng
        self.jetstream = JetStream(loop, self.deliver)
        self.links = []
        self.taps = {}
        """Subjects outside the fleet, each with the function that hears it."""
        self.trouble = 0.0
        """The chance of each kind of mishap, for each call."""
        self.before_send = lambda link, subject: None
        self.answer_delay = lambda subject: 0
        self.serial = itertools.count()

    def deliver(self, subject, message):
        if subject in self.taps:
            self.taps[subject](message.data)
            return True
        listening = [link for link in self.links if link.connected and subject in link.subscriptions]
        for link in listening:
            link.receive(link.subscriptions[subject], message)
        return bool(listening)

    def mishap(self):
        return self.rng.random() < self.trouble

    def arrive(self, subject, data, reply, headers, answer):
        """`answer` takes the reply to a request."""
        if subject.startswith("$JS.") or self.jetstream.stream_for(subject):
            self._store_call(subject, data, reply, headers, answer)
        elif not self.deliver(subject, Message(subject, reply, data)) and reply:
            self.deliver(reply, Message(reply, "", b"", b"NATS/1.0 503\r\n\r\n"))

    def _store_call(self, subject, data, reply, headers, answer):
        def apply():
            result = self.jetstream.handle(subject, data, reply, headers)
            if result is not None and not self.mishap():
                delay = self.rng.uniform(0, 3) if self.mishap() else self.answer_delay(subject)
                self.loop.call_later(delay, answer, json.dumps(result).encode())

        if self.mishap():
            return
        if self.mishap():
            self.loop.call_later(self.rng.uniform(0, 3), apply)
        elif headers and "Nats-Expected-Last-Subject-Sequence" in headers and self.mishap():
            answer(json.dumps(fault(10164)).encode())
        else:
            apply()


class Link:
    """Stands in for `Bus`."""

    max_payload = 1 << 20
    clustered = False
    reconnects = 0
    js_api, denial = "$JS.API", ""
    publish_all = Bus.publish_all

    def __init__(self, network, process):
        self.network, self.process, self.loop = network, process, network.loop
        self.connected = True
        self.subscriptions, self.on_reconnect = {}, []
        self._life = 0
        self._up = self._down = 0.0
        self._server = self.loop.server_context
        network.links.append(self)

    def new_inbox(self):
        return f"_INBOX.{next(self.network.serial)}"

    async def subscribe(self, subject, callback, queue=""):
        self.subscriptions[subject] = callback

    async def unsubscribe(self, subject):
        del self.subscriptions[subject]

    async def for_bulk(self):
        return self

    async def flush(self):
        pass

    def publish_bulk(self, subject, data):
        self.publish(subject, data)

    async def request_bulk(self, subject, data, timeout_s, size, headers=None):
        return await self.request(subject, data, timeout_s, headers)

    def cut(self):
        """What is still on its way is lost."""
        self.connected = False
        self._life += 1

    def mend(self):
        if not self.process.dead:
            self.connected = True
            self.reconnects += 1
            for callback in self.on_reconnect:
                self.process.call(callback)

    def publish(self, subject, data, reply="", headers=None, answer=lambda _: None):
        self.network.before_send(self, subject)
        if not self.connected:
            return
        if self.process.frozen:  # It froze in mid-step, with this still unwritten.
            self.process.call(self.publish, subject, data, reply, headers, answer)
            return
        self._up = max(self._up, self.loop.time() + self._latency()) + 1e-6
        message = subject, data, reply, headers, answer
        self.loop.call_at(self._up, self._unless_cut, self._life, self.network.arrive, *message, context=self._server)

    def receive(self, callback, message):
        self._down = max(self._down, self.loop.time() + self._latency()) + 1e-6
        call = self.process.call
        self.loop.call_at(self._down, self._unless_cut, self._life, call, callback, message, context=self._server)

    async def request(self, subject, data, timeout_s, headers=None):
        if not self.connected:
            raise Unavailable("not connected")
        future, inbox = self.loop.create_future(), self.new_inbox()

        def settle(message):
            if future.done():
                return
            if message.status == b"503":
                future.set_exception(NoResponders())
            else:
                future.set_result(message)

        self.subscriptions[inbox] = settle
        self.publish(subject, data, inbox, headers, lambda data: self.receive(settle, Message(inbox, "", data)))
        try:
            async with asyncio.timeout(timeout_s):
                return await future
        except TimeoutError:
            raise Unavailable("no answer") from None
        finally:
            del self.subscriptions[inbox]
            if future.done() and not future.cancelled():
                future.exception()

    def _latency(self):
        rng = self.network.rng
        return rng.uniform(0, 0.3) if self.network.mishap() else rng.uniform(0.001, 0.02)

    def _unless_cut(self, life, function, *args):
        if life == self._life and self.connected:
            function(*args)
