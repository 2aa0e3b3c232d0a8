"""Ownership of requests, as one state machine without I/O.

`step(state, event, now)` gives the next state and the effects that its caller must perform. Every write of a claim,
and every acknowledgement, NAK or removal of a queue message, is such an effect. `machine` lists all transitions, and
`rules` holds what they go by. Tokens do not pass through here.
"""
