"""The soak's pools, and the flags of their workers."""

import json

from tokenizers import Tokenizer

from benchmarks.model import MODEL
from benchmarks.workload import copy_model
from segue_worker.model import download
from tests.adapters import write_adapter
from tests.pictures import save_model
from tests.pooling.models import EMBEDDER

PLAIN, SCRIPTED, SEEING, EMBEDDING = "plain", "scripted", "seeing", "embedding"
MIXED = "mixed"
"""It also has a worker of the release."""
ADAPTER, ADAPTER_SHIFT = "tuned", 5
ROUTED = "routed"
"""A name that `PLAIN` and `SEEING` share."""
CALLS = [("save", {"text": "Line one.\nLine two: ½ of it."}), ("save", {"text": "more"})]
_SCRIPT = "<think>Both, then.</think>Saving.\n" + "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
)


class Models:
    def __init__(self, folder):
        self.default = folder / "model"
        copy_model(download(MODEL, weights=False), self.default, 1 << 18)  # A context for the large prompts.
        self.tokenizer = Tokenizer.from_file(str(self.default / "tokenizer.json"))
        vocabulary = Tokenizer.from_str(self.tokenizer.to_str())
        self.flags = {
            PLAIN: ("--lora-modules", f"{ADAPTER}={write_adapter(folder / 'adapter', ADAPTER_SHIFT)}"),
            SCRIPTED: ("--sim-say", _SCRIPT, "--reasoning-parser", "qwen3"),
            SEEING: ("--model", save_model(folder / "seeing", weights=False, vocabulary=vocabulary)),
            EMBEDDING: ("--model", download(EMBEDDER, weights=False)),
            MIXED: (),
        }
