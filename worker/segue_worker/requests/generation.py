"""The last step of a request's life: its job for the engine, and the stream that its tokens take."""

from msgspec import Struct

from segue_fleet.isolation import FailingAlone
from segue_fleet.ownership import rules
from segue_schemas.errors import RequestError
from segue_schemas.records import Claim, Ending
from segue_worker.caches.transfers import RemoteKv
from segue_worker.engines.base import Job
from segue_worker.model.detokenizer import Transcript
from segue_worker.requests.listeners import Listeners
from segue_worker.requests.parts import Parts
from segue_worker.steps import Prepared
from segue_worker.tokens.detailed import stream_for
from segue_worker.tokens.stream import Stream


class Generation(Struct, frozen=True):
    prepared: Prepared
    claim: Claim
    """As it was written when this worker took the request."""
    stream: Stream
    listeners: Listeners
    movable: bool
    """Another worker could go on from any of its tokens."""
    source: RemoteKv | None
    """The cache of its prefill worker."""


def set_up(prepared: Prepared, claim: Claim, parts: Parts) -> Generation:
    work, sampling, vocabulary = prepared.arrival.work, prepared.prompt.sampling, parts.prompts.vocabulary
    job = Job(prepared.inputs, sampling, rules.prefix_of(work, claim), work.priority, pooling=prepared.prompt.pooling)
    resumable, prefills = parts.batch.engine.resumes_exactly(sampling), parts.info.role == "prefill"
    # A grammar that another engine would take up only slowly, or not at all, is finished where it begins.
    passes_on = prefills and (sampling.constraint is None or resumable)
    job.prefill_only = passes_on and len(job.prefix) + 1 < sampling.max_tokens
    source = None
    if claim.transfer and not prefills:
        source = job.kv = parts.transfers.source(claim.id, claim.transfer, job.context_tokens - 1)
    try:
        with FailingAlone("setting up an answer"):
            stream = stream_for(claim, job, prepared.request, prepared.prompt.layout, vocabulary)
    except RequestError as error:
        stream = Stream(claim, job, Transcript(vocabulary, sampling, []), Ending.of(error))
    listeners = Listeners(stream, parts.operations.replayer, claim)
    return Generation(prepared, claim, stream, listeners, resumable and not job.prefill_only, source)
