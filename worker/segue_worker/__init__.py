"""The worker: takes requests from the queue, runs them on an engine and keeps their output safe."""
