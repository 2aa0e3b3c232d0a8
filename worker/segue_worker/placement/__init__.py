"""What a worker knows of the others' loads and caches, and where a request is best run."""
