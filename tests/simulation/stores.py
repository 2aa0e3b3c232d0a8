"""JetStream in memory: as much of it as Segue uses, with the behaviour that real servers show."""

import base64
import json
import time
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from segue_fleet.nats import connection


@dataclass
class Message:
    seq: int
    subject: str
    data: bytes
    headers: dict
    at_ns: int
    deliveries: int = 0
    due: float = 0.0

    @property
    def block(self):
        return "".join(f"\r\n{name}: {value}" for name, value in self.headers.items()).encode()


@dataclass
class Stream:
    config: dict
    messages: dict = field(default_factory=dict)
    ids: dict = field(default_factory=dict)
    last_seq: int = 0

    created: float = 0.0

    def on(self, subject):
        if subject.endswith(">"):
            return list(self.messages.values())
        return [message for message in self.messages.values() if message.subject == subject]


def fault(code):
    return {"error": {"err_code": code, "description": str(code)}}


class JetStream:
    def __init__(self, loop, send):
        """`send(subject, message)` delivers to subscribers and says whether there were any."""
        self.loop, self.send = loop, send
        self.streams, self.consumers = {}, {}
        self.on_removed = lambda: None

    def stream_for(self, subject):
        for prefix, name in (("segue.v1.queue.", "queue"), ("segue.internal.claim.", "claims")):
            if subject.startswith(prefix):
                return self.streams[f"segue_{name}"]
        kind = subject.split(".")[2] if subject.startswith("segue.internal.") else None
        return self.streams.get(f"segue_{kind}")

    def handle(self, subject, data, reply, headers):
        """The answer, for calls that have one."""
        if subject.startswith("$JS.ACK."):
            return self._acknowledge(int(subject.split(".")[5]), data)
        if not subject.startswith("$JS.API."):
            return self._append(self.stream_for(subject), subject, data, headers or {})
        *verb, name = subject.split(".")[2:]
        body = json.loads(data) if data else {}
        if not verb:  # The account has no limits.
            return {}
        if verb[0] == "CONSUMER":
            return self._consumer_call(verb[1], name, body, reply)
        if verb[1] == "CREATE":
            self.streams.setdefault(name, Stream(body, created=self.loop.time()))
        if name not in self.streams:
            return fault(10059)
        return self._stream_call(self.streams[name], verb[-1], body)

    def wipe(self):
        """The store is lost and set up again, so sequences start anew."""
        self.streams = {name: Stream(each.config, created=self.loop.time()) for name, each in self.streams.items()}
        for consumer in self.consumers.values():
            consumer.pulls, consumer.delivered = [], 0

    def _append(self, stream, subject, data, headers):
        if headers.get("Nats-Msg-Id") in stream.ids:
            return {"seq": stream.ids[headers["Nats-Msg-Id"]]}
        earlier = stream.on(subject)
        expected = headers.get("Nats-Expected-Last-Subject-Sequence")
        if expected is not None and int(expected) != (earlier[-1].seq if earlier else 0):
            return fault(10071)
        if stream.config.get("max_msgs_per_subject") and earlier:
            del stream.messages[earlier[-1].seq]
        seq = stream.last_seq = stream.last_seq + 1
        stream.messages[seq] = Message(seq, subject, data, headers, int(self.loop.time() * 1e9))
        if "Nats-Msg-Id" in headers:
            stream.ids[headers["Nats-Msg-Id"]] = seq
        if stream.config.get("retention") == "workqueue":
            self.dispatch()
        return {"seq": seq}

    def _stream_call(self, stream, verb, body):
        if verb in ("INFO", "CREATE", "UPDATE"):
            prefix = body.get("subjects_filter", "").rstrip("*>.") or "?"
            subjects = Counter(each.subject for each in stream.messages.values() if each.subject.startswith(prefix))
            state = {"subjects": subjects, "messages": len(stream.messages), "last_seq": stream.last_seq}
            state["first_seq"] = min(stream.messages, default=stream.last_seq + 1)
            return {"config": stream.config, "created": str(stream.created), "state": state}
        if verb == "GET":
            return self._get(stream, body)
        if verb == "DELETE":
            self._remove(stream, body["seq"])
        if verb == "PURGE":
            for message in stream.on(body["filter"]):
                if body["seq"] < 2 or message.seq < body["seq"]:
                    del stream.messages[message.seq]
        return {}

    def _get(self, stream, query):
        if "last_by_subj" in query:
            found = stream.on(query["last_by_subj"])[-1:]
        elif "next_by_subj" in query:
            found = [each for each in stream.on(query["next_by_subj"]) if each.seq >= query["seq"]]
        else:
            found = [stream.messages[query["seq"]]] if query["seq"] in stream.messages else []
        if not found:
            return fault(10037)
        message = found[0]
        seconds, nanos = divmod(message.at_ns, 10**9)
        stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{nanos:09}Z", time.gmtime(seconds))
        data, hdrs = (base64.b64encode(each).decode() for each in (message.data, message.block))
        return {"message": {"subject": message.subject, "seq": message.seq, "time": stamp, "data": data, "hdrs": hdrs}}

    def _remove(self, stream, seq):
        if stream.messages.pop(seq, None):
            self.on_removed()

    def _consumer_call(self, verb, name, body, reply):
        if verb == "DURABLE":
            self.consumers.setdefault(name, SimpleNamespace(config=body["config"], pulls=[], delivered=0))
        if name not in self.consumers:
            return fault(10014)
        consumer = self.consumers[name]
        if verb != "MSG":
            counts = [each.deliveries for each in self.streams["segue_queue"].on(consumer.config["filter_subject"])]
            depth = {"num_pending": counts.count(0), "num_ack_pending": len(counts) - counts.count(0)}
            return {"config": consumer.config, "delivered": {"stream_seq": consumer.delivered}, **depth}
        pull = SimpleNamespace(reply=reply, credit=body["batch"])
        consumer.pulls.append(pull)
        self.dispatch()
        if "expires" in body:
            self.loop.call_later(body["expires"] / 1e9, self._end_pull, consumer, pull)
        else:
            self._end_pull(consumer, pull)
        return None

    def _end_pull(self, consumer, pull):
        self.dispatch()
        if any(each is pull for each in consumer.pulls):
            consumer.pulls = [each for each in consumer.pulls if each is not pull]
            self.send(pull.reply, connection.Message(pull.reply, "", b"", b"NATS/1.0 408"))

    def _acknowledge(self, seq, data):
        """An earlier delivery's subject acts on the current one, as on a real server."""
        stream = self.streams["segue_queue"]
        if data == b"+ACK":
            self._remove(stream, seq)
        elif message := stream.messages.get(seq):
            delay = json.loads(data[5:])["delay"] / 1e9 if data[5:] else 0
            message.due = self.loop.time() + (self._ack_wait() if data == b"+WPI" else delay)
            self.dispatch()

    def _ack_wait(self):
        return next(iter(self.consumers.values())).config["ack_wait"] / 1e9

    def dispatch(self):
        messages, now = self.streams["segue_queue"].messages, self.loop.time()
        for name, consumer in self.consumers.items():
            ready = [m for m in messages.values() if m.due <= now and m.subject == consumer.config["filter_subject"]]
            while ready and consumer.pulls:
                pull, message = consumer.pulls.pop(0), ready[0]
                numbers = f"{message.deliveries + 1}.{message.seq}.0.{message.at_ns}.{len(ready) - 1}"
                delivery = connection.Message("", f"$JS.ACK.segue_queue.{name}.{numbers}", message.data, message.block)
                if self.send(pull.reply, delivery):
                    message.deliveries, message.due = message.deliveries + 1, now + self._ack_wait()
                    consumer.delivered = max(consumer.delivered, message.seq)
                    ready.pop(0)
                    pull.credit -= 1
                    consumer.pulls += [pull] * bool(pull.credit)
