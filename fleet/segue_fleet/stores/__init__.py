"""The streams that hold all of a fleet's state."""
