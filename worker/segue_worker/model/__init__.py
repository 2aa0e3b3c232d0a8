"""What every engine shares of a model: its files, its prompts and its text."""

from segue_worker.model.files import Model, ModelOptions, download, load_model

__all__ = ["Model", "ModelOptions", "download", "load_model"]
