"""This package holds safetensors, and what the formats for sets of tensors share."""
