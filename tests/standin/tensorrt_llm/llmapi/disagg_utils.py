import itertools
import time

_counter = itertools.count()


def get_global_disagg_request_id(node_id, process_id=0):
    if node_id not in range(256) or process_id not in range(64):
        raise ValueError("node_id or process_id is out of range")
    now_ms = int(time.monotonic() * 1000) % 2**38
    return 1 << 62 | now_ms << 24 | node_id << 16 | process_id << 10 | next(_counter) % 1024
