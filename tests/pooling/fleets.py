"""Workers that embed and score on the sim engine, and what they must answer."""

from functools import cache

import numpy
from tokenizers import Tokenizer

from segue_worker.engines.pooling.sim import vector_for
from segue_worker.model import download
from tests.pooling.models import EMBEDDER, RERANKER

DIMENSIONS = 384
STUCK = ("--sim-step-ms", 0, "--sim-prefill-ms-per-1k", 60_000)
"""A worker passes its short canary, and then takes ten seconds for each part."""


@cache
def folder(name):
    return download(name, weights=False)


@cache
def _tokenizer():
    """Both models have the same."""
    tokenizer = Tokenizer.from_file(str(folder(EMBEDDER) / "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def embedder(fleet, *flags):
    return fleet.worker("--model", folder(EMBEDDER), "--served-model-name", "mini", *flags)


def reranker(fleet, *flags):
    return fleet.worker("--model", folder(RERANKER), "--served-model-name", "ranker", *flags)


def texts(count):
    return [f"Text number {at}" for at in range(count)]


def ids(*sides):
    return _tokenizer().encode(*sides).ids


def tokens_in(inputs):
    return sum(len(ids(each)) for each in inputs)


def embeds(found, inputs):
    return numpy.array_equal(numpy.array(found, numpy.float32), [vector_for(ids(each), DIMENSIONS) for each in inputs])


def scores(query, documents):
    return [float(vector_for(ids(query, each), 1)[0]) for each in documents]
