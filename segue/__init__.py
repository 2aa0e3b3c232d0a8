"""Segue: a fleet of LLM workers behind NATS that never loses a stream."""

from segue.client import Answer, Client, Options
from segue_fleet.nats.bus import NatsOptions
from segue_schemas.delta import Usage
from segue_schemas.errors import RequestError, SetupError
from segue_schemas.frames import Frame

__all__ = ["Answer", "Client", "Frame", "NatsOptions", "Options", "RequestError", "SetupError", "Usage"]
