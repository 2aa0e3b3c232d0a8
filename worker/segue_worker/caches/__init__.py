"""KV caches that move between workers. One operation does it all: give me your cache for these tokens.

The holder runs a one-token job over the tokens, which hits its own prefix cache and leaves a ticket (`lender.py`). The
asker runs a one-token job that redeems the ticket, which leaves the tokens in its prefix cache (`fetcher.py`). No
request's own job takes part, so a transfer that fails costs a prefill and nothing else.

A worker asks for a request that it is about to run, or because the holder has told it to keep a context: one that a
leaving worker has finished (`bequest.py`), or a long one that is still running (`standby.py`).
"""
