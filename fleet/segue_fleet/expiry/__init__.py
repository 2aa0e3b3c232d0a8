"""Removes old claims and journals. NATS cannot do that by age, as it does not know which are still needed."""
