"""Which settings would let a run fit in memory."""

from drivetrain.config.recipe import LaunchedConfig, RecipeConfig


def out_of_memory(config: LaunchedConfig, what: str) -> str:
    advice = memory_advice(config) if isinstance(config, RecipeConfig) else "lower --batch-size or --cache-gib"
    return f"out of memory, so {what}; {advice}"


def memory_advice(config: RecipeConfig, micro_tokens: int | None = None, recompute: bool = False) -> str:
    """It leaves out those that the run has used already. The arguments are its automatic choices, once made."""
    layout, budget = config.parallel, config.train.micro_tokens or micro_tokens
    activations = [f"lower train.micro_tokens{f' from {budget}' if budget else ''}"]
    activations += ["set train.recompute"] * (not (config.train.recompute or recompute))
    if not budget or config.data.max_length > budget:  # a longer example runs alone, and whole
        activations.append(f"lower data.max_length from {config.data.max_length}, or raise parallel.cp")
    if config.samples_replies:
        activations.append("lower sampling.batch_size or sampling.cache_gib")
    if config.frozen_sources and not config.reference_settings:
        activations.append("store the teacher's predictions in distill.cache")

    state = ["raise parallel.workers" if layout.shards is None else "raise or remove parallel.shards"]
    state += ["set lora.rank"] * (not config.lora.rank and config.model.init == "pretrained")
    if config.device != "cpu":
        state += ["on a GPU, set parallel.offload"] * (not layout.offload)
        if config.reference_settings and not (config.reference_settings.offload or config.lora.rank):
            state.append("on a GPU, set reference.offload")
    return f"these would help:\n  for a step: {'; '.join(activations)}\n  for the weights: {'; '.join(state)}"
