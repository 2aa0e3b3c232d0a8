"""The hot path: from the engine's tokens to journalled and published frames."""
