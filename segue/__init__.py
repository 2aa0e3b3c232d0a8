"""Segue: a fleet of LLM workers behind NATS that never loses a stream."""

from segue.client import Answer, Client, Options
from segue.pooling import Embeddings, Scores
from segue_fleet.nats.bus import NatsOptions
from segue_schemas.delta import Logprob, Part, Usage
from segue_schemas.errors import RequestError, SetupError
from segue_schemas.frames import Frame
from segue_schemas.parts import ToolCall

__all__ = [
    "Answer",
    "Client",
    "Embeddings",
    "Frame",
    "Logprob",
    "NatsOptions",
    "Options",
    "Part",
    "RequestError",
    "Scores",
    "SetupError",
    "ToolCall",
    "Usage",
]
