"""The front doors over HTTP and NATS, and admission to the queue."""
