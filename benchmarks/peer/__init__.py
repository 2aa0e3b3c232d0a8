"""NVIDIA Dynamo, the system that Segue is compared with."""
