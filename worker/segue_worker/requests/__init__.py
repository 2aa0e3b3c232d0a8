"""A request on a worker, from its queue message to its last write. `life` tells that story in one function."""
