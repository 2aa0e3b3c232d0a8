"""The parts of an answer: how models mark thoughts and calls, how those are read, and how they are enforced."""
