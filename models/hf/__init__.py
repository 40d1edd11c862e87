"""Hugging Face models: loading, the forward pass, LoRA and export."""
