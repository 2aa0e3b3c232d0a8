"""Measures Segue, beside NVIDIA Dynamo where the two can be compared."""
