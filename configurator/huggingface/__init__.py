"""Hugging Face's config.json, read and written, and its weight files."""
