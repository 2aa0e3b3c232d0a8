"""A request on a worker: pulled from the queue, acquired, owned and passed on."""
