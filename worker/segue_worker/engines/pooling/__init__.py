"""The engine for models that embed or score, and its backend on each library."""
