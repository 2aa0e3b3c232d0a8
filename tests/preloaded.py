"""What the fork server does once, so that no router or `sim` worker has to. Nothing else may import this."""

import gc
import os
import sys
from dataclasses import replace
from functools import cache

sys.modules["torch"] = None  # As a `sim` worker does.
os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

import segue_worker.engines.sim  # noqa: E402, F401
from benchmarks.model import MODEL  # noqa: E402
from segue.local.process import die_with_parent  # noqa: E402
from segue_worker import service  # noqa: E402
from segue_worker.model import ModelOptions, download  # noqa: E402

# A worker with another folder or other options reads its own.
service.load_model, service.Prompts = cache(service.load_model), cache(service.Prompts)
model = service.load_model(str(download(MODEL, weights=False)), weights=False, options=ModelOptions())
service.Prompts(replace(model, eos_token_ids=frozenset()), fastokens=False)

die_with_parent()  # Its children would otherwise keep it, and so themselves, alive.
gc.freeze()
