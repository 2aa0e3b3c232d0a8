"""OpenAI's files and batches, and what runs those."""
