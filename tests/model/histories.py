"""Random histories that the APIs allow, with a distinct marker in every text, call and result."""

import json
import random
import re
from itertools import count

KINDS = {"user": 5, "assistant": 3, "calls": 5, "system": 1.5, "developer": 0.5, "stray": 0.4}
ORDINARY = {"user": ["assistant", "calls"], "assistant": ["user"], "calls": ["assistant", "calls"]}
NAMES = ("weather", "now")


def said(role, text="Hi", **fields):
    return {"role": role, "content": text, **fields}


def call(*names, arguments="{}", content=None, **fields):
    """Each call's id is its function's name."""
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": arguments}} for name in names]
    return said("assistant", content, tool_calls=calls, **fields)


def result(name):
    return said("tool", f"result of {name}", tool_call_id=name)


class Conversation:
    """`expected` has the markers in the order of the conversation, with each turn's results in their calls' order."""

    def __init__(self, seed, *, ordinary=False):
        self.random, self.numbers, self.ordinary = random.Random(seed), count(), ordinary
        self.messages, self.expected, self.rounds, self.ids = [], [], [], {}
        kind = "assistant"
        for _ in range(self.random.choice([0, 1] if ordinary else [0, 1, 1, 2])):
            self.say("system")
        for _ in range(self.random.randint(1, 8)):
            choices = ORDINARY[kind] if ordinary else self.random.choices(list(KINDS), list(KINDS.values()))
            kind = self.random.choice(choices)
            self.call() if kind == "calls" else self.say(kind)
        if ordinary and kind == "assistant":
            self.say("user")

    def odd(self, chance):
        return not self.ordinary and self.random.random() < chance

    def marker(self, kind):
        return f"{kind}{next(self.numbers)}x"

    def text(self, kind):
        if self.odd(0.1):
            return ""
        self.expected.append(self.marker(kind))
        return self.expected[-1]

    def thought(self):
        return {"reasoning_content": self.marker("thought")} if self.odd(0.4) else {}

    def say(self, role):
        if role == "stray":
            self.messages.append({"role": "tool", "content": self.text(role), "tool_call_id": "lostcall1"})
            return
        content = self.text(role)
        if self.odd(0.2):
            content = [{"type": "text", "text": each} for each in (content, self.text(role))]
        self.messages.append({"role": role, "content": content, **(self.thought() if role == "assistant" else {})})

    def call(self):
        turn = {"role": "assistant", "content": self.text("beside") if self.odd(0.4) else None, **self.thought()}
        pairs = [(self.marker("argument"), self.marker("result")) for _ in range(self.random.choice([1, 1, 2, 3]))]
        self.ids |= {argument: f"id{next(self.numbers):07}" for argument, _ in pairs}
        turn["tool_calls"] = [
            {
                "id": self.ids[argument],
                "type": "function",
                "function": {"name": self.random.choice(NAMES), "arguments": json.dumps({"city": argument})},
            }
            for argument, _ in pairs
        ]
        answered = [pair for pair in pairs if not self.odd(0.1)]
        self.rounds.append(([argument for argument, _ in pairs], answered))
        self.expected.append(pairs[0][0])
        if self.odd(0.5):
            answered = self.random.sample(answered, len(answered))
        self.messages.append(turn)
        self.messages += [{"role": "tool", "content": text, "tool_call_id": self.ids[key]} for key, text in answered]

    def is_complete(self):
        """Whether the user begins, every call has a result, every result a call, and every other message a text."""
        roles = [each["role"] for each in self.messages if each["role"] not in ("system", "developer")]
        texts = all(each["content"] or "tool_calls" in each for each in self.messages)
        results = roles.count("tool")
        answered = all(len(calls) == len(pairs) for calls, pairs in self.rounds)
        return texts and answered and results == len(self.ids) and roles[:1] == ["user"]

    def faults(self, prompt):
        """What the prompt lacks, has out of order or pairs wrongly."""
        markers = {*self.expected, *(each for calls, pairs in self.rounds for each in (*calls, *dict(pairs).values()))}
        if missing := sorted(marker for marker in markers if marker not in prompt):
            return [f"{marker} is missing" for marker in missing]
        places = [prompt.index(marker) for marker in self.expected]
        faults = [] if places == sorted(places) else [f"the order is not {self.expected}"]
        for calls, pairs in self.rounds:
            after = self.expected[self.expected.index(calls[0]) + 1 :]
            start, end = prompt.index(calls[0]), prompt.index(after[0]) if after else len(prompt)
            shown = re.findall(r"argument\d+x|result\d+x|No result came", prompt[start:end])
            if [each for each in shown if each in calls] != calls:
                faults.append(f"the calls are not {calls}")
            results = [each for each in shown if each not in calls]
            for argument, answer in pairs:
                by_id = prompt.count(self.ids[argument]) > 1
                in_turn = answer in shown and shown[shown.index(answer) - 1] == argument and len(calls) > 1
                in_turn = in_turn and shown.index(argument) >= 2 * calls.index(argument)
                by_place = results[calls.index(argument) :][:1] == [answer] and shown.index(argument) < shown.index(
                    answer
                )
                if not (answer in shown and (by_id or in_turn or by_place)):
                    faults.append(f"{answer} is not paired with {argument}")
        return faults


def as_transformers_takes(messages):
    """With arguments as objects, and text in one string."""

    def parsed(each):
        return each | {"function": each["function"] | {"arguments": json.loads(each["function"]["arguments"])}}

    def turn(message):
        content = message["content"] or ""
        fields = {"content": content if isinstance(content, str) else "\n".join(part["text"] for part in content)}
        if thought := message.get("reasoning_content"):
            fields |= {"reasoning": thought, "thinking": thought}
        if "tool_calls" in message:
            fields["tool_calls"] = [parsed(each) for each in message["tool_calls"]]
        return message | fields | ({"role": "system"} if message["role"] == "developer" else {})

    return [turn(message) for message in messages]
