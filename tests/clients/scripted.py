"""A fleet whose model has a real chat template, and answers in that family's format as a script says."""

import json
import os
import shlex
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from tests.clients.programs import KEY

CONTEXT = 32768


class Qwen:
    template = "qwen3_6.jinja"
    special = ()
    added = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

    @staticmethod
    def says(thought, text):
        return f"{thought}\n</think>\n\n{text}"

    @staticmethod
    def calls(thought, name, arguments):
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return Qwen.says(thought, f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")


class GptOss:
    template = "gptoss.jinja"
    special = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>")
    added = ()

    @staticmethod
    def says(thought, text, channel="final"):
        return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>{channel}<|message|>{text}"

    @staticmethod
    def calls(thought, name, arguments):
        return GptOss.says(thought, json.dumps(arguments), f"commentary to=functions.{name} <|constrain|>json")


class Scripted:
    def __init__(self, fleet, family, model_folder):
        self.family, self.router, self.worker = family, None, None
        self._fleet = fleet
        (folder := fleet.folder / "model").mkdir()
        tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(family.special))
        tokenizer.add_tokens([AddedToken(each, normalized=False) for each in family.added])
        tokenizer.save(str(folder / "tokenizer.json"))
        changes = {
            "config.json": {"max_position_embeddings": CONTEXT, "vocab_size": tokenizer.get_vocab_size()},
            "tokenizer_config.json": {
                "model_max_length": CONTEXT,
                "chat_template": Path(os.environ["SEGUE_TEST_TEMPLATES"], family.template).read_text(),
            },
        }
        for name, change in changes.items():
            (folder / name).write_text(json.dumps(json.loads((model_folder / name).read_text()) | change))
        fleet.env |= {"SEGUE_MODEL": str(folder), "SEGUE_SIM_CACHE_TOKENS": str(8 * CONTEXT)}

    async def start(self):
        self.router = await self._fleet.router("--api-key", KEY, "--access-log")
        return f"http://127.0.0.1:{self.router.port}"

    async def recite(self, *turns, step_ms=0):
        """Kills the worker, and starts one with this script. Each turn is its cues, and then what is said."""
        script = self._fleet.folder / f"script-{len(self._fleet.processes)}.json"
        script.write_text(json.dumps([{"after": cues, "say": text} for *cues, text in turns]))
        if self.worker:
            self.worker.kill()
        self.worker = await self._fleet.worker("--sim-script", script, "--sim-step-ms", step_ms)

    def calls(self):
        """The fields of each line in the router's access log."""
        lines = [line for line in self.router.log.read_text().splitlines() if " status=" in line]
        fields = [dict(word.split("=", 1) for word in shlex.split(line) if "=" in word) for line in lines]
        return [{name: int(value) if value.isdigit() else value for name, value in each.items()} for each in fields]
