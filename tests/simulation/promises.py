"""What all of a request's listeners heard, held against the first two promises."""

import json

from segue_worker.engines.sim import follows_formula
from tests.harness import Heard


class Violation(AssertionError):
    pass


class Story:
    def __init__(self, request_id, prompt, max_tokens, world):
        self.id, self.prompt, self.max_tokens, self.world = request_id, prompt, max_tokens, world
        self.tokens = {}
        """By offset, every token that anyone was sent."""
        self.endings, self.may_end, self.ears = set(), set(), {}

    def listen(self, offset):
        subject = f"replies.{self.id}-{len(self.ears)}"
        ear = self.ears[subject] = Heard()
        ear.start, ear.required = offset, True
        self.world.network.taps[subject] = lambda data: self._hear(ear, subject, json.loads(data))
        return subject

    def _hear(self, ear, subject, frame):
        world = self.world
        world.say(f"{subject} {frame}")
        ear.add(frame)
        for offset, token in enumerate(frame.get("token_ids", ()), frame["offset"]):
            if self.tokens.setdefault(offset, token) != token:
                world.problems.append(f"token {offset} of {self.id} was rewritten")
        if "finish_reason" not in frame:
            return
        reason = frame.get("error", {}).get("code", frame["finish_reason"])
        if not (reason == "not_resumable" and "blackout" in world.history):
            self.endings.add((reason, frame["usage"]["completion_tokens"]))
        claim = world.claim(self.id)
        if claim is None or claim.state != "finished":
            world.problems.append(f"{self.id} ended before its claim was finished")

    def check(self, excused, *, complete):
        """`complete`: no connection was cut, so every listener must have it all without attaching again."""
        tokens = [self.tokens[offset] for offset in range(len(self.tokens)) if offset in self.tokens]
        whole = len(tokens) == len(self.tokens)
        self._require(len(self.endings) <= 1, f"it ended in several ways: {self.endings}")
        self._require(not whole or follows_formula(self.prompt, tokens), "its tokens do not follow from each other")
        for reason, count in self.endings:
            self._require(reason in {"length", *self.may_end, *excused}, f"it ended with {reason}")
            self._require(reason != "length" or count == self.max_tokens, f"it ended after {count} tokens")
            self._require(reason == "not_resumable" or count >= len(tokens), "tokens were sent that its answer lacks")
        claim = self.world.claim(self.id)
        self._require(claim or "blackout" in self.world.history, "it has no claim")
        self._require(claim is None or claim.state == "finished", "it never finished")
        for subject, ear in self.ears.items() if complete else ():
            if ear.required and not ear.last and ("not_resumable" not in excused or not ear.gaps):
                raise Violation(f"{subject} heard no ending ({ear.gaps} gaps)")
            self._require(ear.text == "".join(f"{token} " for token in ear.tokens), "its text is wrong")

    def _require(self, condition, otherwise):
        if not condition:
            raise Violation(f"{self.id}: {otherwise}")
