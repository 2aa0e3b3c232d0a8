"""What the fork server imports once, so that no router or `sim` worker has to. Nothing else may import this."""

import gc
import os
import sys

sys.modules["torch"] = None  # As a `sim` worker does.
os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

import segue_worker.engines.sim  # noqa: E402
import segue_worker.model.pretrained  # noqa: E402
import segue_worker.service  # noqa: E402, F401

gc.freeze()
