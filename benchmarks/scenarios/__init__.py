"""Every scenario by name, in the order of a full run."""

from collections.abc import Awaitable, Callable

from benchmarks.bench import Bench
from benchmarks.report import Section
from benchmarks.scenarios import (
    batch,
    builds,
    embeddings,
    growth,
    headline,
    moving,
    pauses,
    placement,
    profile,
    real_model,
    replicas,
    routes,
    shards,
    subscriber,
    sync,
    tenants,
    tools,
    vllm,
    waiting,
)

SCENARIOS: dict[str, Callable[[Bench], Awaitable[Section]]] = {
    "paced": headline.paced,
    "saturated": headline.saturated,
    "crowd": headline.crowd,
    "first-token": headline.first_token,
    "subscriber": subscriber.subscriber,
    "growth": growth.growth,
    "long-prompt": growth.long_prompt,
    "real-model": real_model.real_model,
    "embeddings": embeddings.embeddings,
    "replicas": replicas.replicas,
    "sync": sync.sync,
    "shards": shards.shards,
    "pauses": pauses.pauses,
    "moving": moving.moving,
    "trace": placement.trace,
    "replacing": placement.replacing,
    "chats": placement.chats,
    "placing": builds.placing,
    "directory": placement.directory,
    "tenants": tenants.tenants,
    "routes": routes.routes,
    "backlog": waiting.backlog,
    "long-answer": waiting.long_answer,
    "tools": tools.tools,
    "batch": batch.batch,
    "release": builds.release,
    "short-cuts": builds.short_cuts,
    "profile": profile.profile,
    "vllm": vllm.vllm,
}
ON_REQUEST = frozenset({"vllm"})
"""A full run leaves these out."""
WITH_TRACE = frozenset({"trace", "replacing"})
WITH_PEER = frozenset({"paced", "saturated", "crowd", "first-token", "pauses", "moving", "chats"} | WITH_TRACE)
