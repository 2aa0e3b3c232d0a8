"""Coding agents' own programs, each set up as docs/coding-agents.md says, with an empty environment and home."""

import asyncio
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

KEY = "sk-agent"
REASON = " ".join(f"and reason {number}" for number in range(20))
"""It makes a call long enough for its worker to be killed inside it."""
_TURN_S = 120


class Program:
    """`read` and `look` are the calls that make it read a file and look at a picture."""

    model = "smol"

    def __init__(self, home, url):
        self.home, self.url, self.folder = home, url, home / "project"
        self.folder.mkdir(parents=True)
        self.packages = Path(os.environ["SEGUE_TEST_NODE"])
        self.node = shutil.which("node")
        self.env = {"HOME": str(home), "PATH": f"{Path(self.node).parent}:/usr/bin:/bin", "DO_NOT_TRACK": "1"}
        self.env["TMPDIR"] = str(home / "tmp")
        (home / "tmp").mkdir()
        self._resumes = False

    async def ask(self, prompt):
        """Takes one turn in a new process, which resumes the conversation. Gives what that prints."""
        command, self._resumes = self.command(prompt, self._resumes), True
        streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            *command, env=self.env, cwd=self.folder, start_new_session=True, **streams
        )
        try:
            async with asyncio.timeout(_TURN_S):
                return (await process.communicate())[0].decode()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def installed(self, name):
        return self.packages / "node_modules" / ".bin" / name

    def configure(self, name, text):
        (file := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


class Codex(Program):
    def command(self, prompt, resumes):
        self.env["SEGUE_API_KEY"] = KEY
        self.configure(
            ".codex/config.toml",
            f"""model = "{self.model}"
            model_provider = "segue"
            sandbox_mode = "workspace-write"
            analytics.enabled = false
            feedback.enabled = false
            check_for_update_on_startup = false
            [model_providers.segue]
            name = "Segue"
            base_url = "{self.url}/v1"
            env_key = "SEGUE_API_KEY"
            """,
        )
        return self.installed("codex"), "exec", "--skip-git-repo-check", *["resume", "--last"] * resumes, prompt

    def read(self, file):
        return "exec_command", {"cmd": f"cat {file} # {REASON}"}

    def look(self, file):
        return "view_image", {"path": str(file)}


class ClaudeCode(Program):
    def command(self, prompt, resumes):
        self.env |= {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": self.model}
        self.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        return self.installed("claude"), *["--continue"] * resumes, "--print", prompt

    def read(self, file):
        return "Bash", {"command": f"cat {file}", "description": REASON}

    def look(self, file):
        return "Read", {"file_path": str(file)}


class Opencode(Program):
    def command(self, prompt, resumes):
        self.env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"}
        # Without `modalities` it would put a note of its own in a picture's place.
        models = {self.model: {"modalities": {"input": ["text", "image"], "output": ["text"]}}}
        options = {"baseURL": f"{self.url}/v1", "apiKey": KEY}
        provider = {"segue": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}}
        settings = {"model": f"segue/{self.model}", "provider": provider, "share": "disabled"}
        self.configure(".config/opencode/opencode.json", json.dumps(settings))
        return self.installed("opencode"), "run", *["--continue"] * resumes, prompt

    def read(self, file):
        return "bash", {"command": f"cat {file} # {REASON}"}

    def look(self, file):
        return "read", {"filePath": str(file)}


class AiSdk(Program):
    def __init__(self, provider, home, url):
        super().__init__(home, url)
        self._provider = provider

    def command(self, prompt, resumes):
        self.env |= {"BASE_URL": f"{self.url}/v1", "API_KEY": KEY, "MODEL": self.model}
        return self.node, self.packages / "ai-sdk.js", self._provider, prompt

    def read(self, file):
        return "read", {"path": str(file), "reason": REASON}

    def look(self, file):
        return "look", {"path": str(file)}
