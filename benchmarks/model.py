"""The model of the benchmarks and the tests."""

import os

from segue.local.fleet import DEFAULT_MODEL

MODEL = os.environ.get("SEGUE_TEST_MODEL") or DEFAULT_MODEL
"""A Hugging Face name or a folder. It must have the default's tokenizer and chat template."""
