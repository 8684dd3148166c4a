"""Online DPO and GRPO, on the policy's own replies."""
