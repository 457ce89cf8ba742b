"""Heads: sources that make large logits a chunk at a time, and take each chunk's gradient back."""
