"""PEFT's LoRA folders, read and written as changes to canonical tensors."""
