"""Makes priority count when the KV cache is full. No I/O.

TensorRT-LLM orders only the requests that exceed its batch size. Those that wait for KV blocks start as they
came. They have made nothing yet, so one that is in the way is withdrawn and sent again.
"""

from segue_worker.engines.tensorrt.runner import Stream


class Backlog:
    def __init__(self) -> None:
        self._waiting: set[Stream] = set()

    def to_resubmit(self, unanswered: list[Stream], *, prefilling: bool) -> list[Stream]:
        """Of streams in the order that they were sent, those to send again, in the order to send them in.

        Call it with each sample of the engine. There is a backlog if a stream has waited since the last one.
        """
        backed_up = not self._waiting.isdisjoint(unanswered)
        self._waiting = set(unanswered)
        if not backed_up:
            return []
        # The first may be far into a long prefill.
        queue = unanswered[1:] if prefilling else unanswered
        wanted = sorted(queue, key=lambda stream: -stream.request.priority)
        # The longest start of that order which the engine has already can stay.
        staying = 0
        for stream in queue:
            staying += stream is wanted[staying]
        return wanted[staying:]
