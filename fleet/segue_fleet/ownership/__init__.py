"""Who may run a request, decided by three state machines that do no I/O.

`acquire` takes a worker from a queue message to owning its request, `own` lasts for as long as it does, and `steer`
changes a request for someone who does not own it. `machine` says how their tables are read, and `rules` holds what
they go by. Tokens pass through none of them.
"""
