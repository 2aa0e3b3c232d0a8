"""Requests on their way into the queue, and while they wait there."""
