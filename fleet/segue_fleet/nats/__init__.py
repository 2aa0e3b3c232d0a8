"""One connection to NATS, and the JetStream calls on it."""
