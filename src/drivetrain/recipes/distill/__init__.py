"""Distillation from a teacher, live or stored, which `sft` and `pretrain` can add to their loss."""
