"""Pictures on their way into the queue: checked, and fetched where a request only names them."""
