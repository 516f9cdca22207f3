"""Conversations for SFT and LoRA: read, put through a chat template, and packed.

Jobs for Megatron-Bridge carry this package without the rest. So but for `checks`, its modules
import only one another, the standard library, NumPy, transformers and PyArrow.
"""
