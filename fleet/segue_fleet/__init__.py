"""The I/O that workers, routers and the client share."""
