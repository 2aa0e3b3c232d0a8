"""For the benchmark: a worker whose step is a sleep, so that the rest of vLLM runs at a GPU's pace."""

import random
import time

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_on_cpu.worker import CPUWorker

STEP_S = 0.02
TOKENS = range(256, 30256)
"""As the `sim` engine's."""


class PacedWorker(CPUWorker):
    """Each prompt must be prefilled in one step."""

    warm, due, running = False, 0.0, ()

    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        self.warm = True
        return result

    def execute_model(self, scheduler_output):
        if not self.warm:
            return super().execute_model(scheduler_output)
        self.running = list(scheduler_output.num_scheduled_tokens)
        return None if self.running else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output):
        if not self.warm:
            return super().sample_tokens(grammar_output)
        now = time.monotonic()
        self.due = max(self.due + STEP_S, now)
        time.sleep(self.due - now)
        tokens = random.choices(TOKENS, k=len(self.running))
        return ModelRunnerOutput(req_ids=self.running, sampled_token_ids=[[token] for token in tokens])
