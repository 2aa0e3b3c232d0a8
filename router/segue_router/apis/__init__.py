"""Each API is a translation in and an encoder out."""
