"""Megatron described once: its settings, its releases, and what each can express."""
