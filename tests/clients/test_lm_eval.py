"""lm-eval's multiple choice, on the real model."""

import asyncio
import json
import sys

from tests.clients.conftest import PYTHON

QUIZ = [
    {"text": "The capital of France is", "choices": ["Rome", "Paris", "a kind of fish"], "answer": 1},
    {"text": "One, two, three, four,", "choices": ["five", "window", "ninety"], "answer": 0},
    {"text": "The opposite of hot is", "choices": ["Tuesday", "seven", "cold"], "answer": 2},
]


async def test_multiple_choice(fleet, model_folder, tmp_path):
    worker = fleet.launch("worker", "--engine", "transformers", program=(PYTHON, "-m", "segue"))
    router, _ = await asyncio.gather(fleet.router(), worker.ready())
    (tmp_path / "quiz.json").write_text(json.dumps(QUIZ))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.json")}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    model = f"model=smol,base_url=http://127.0.0.1:{router.port}/v1/completions,tokenizer={model_folder}"
    arguments = ("--model", "local-completions", "--model_args", model, "--tasks", "quiz", "--include_path", tmp_path)
    run = await asyncio.create_subprocess_exec(sys.executable, "-m", "lm_eval", *arguments, "--output_path", tmp_path)
    assert await run.wait() == 0
    [report] = tmp_path.glob("*/results_*.json")
    assert json.loads(report.read_text())["results"]["quiz"]["acc,none"] == 1
