"""Brings answers to a router's calls. It knows no API's bytes."""
