"""A rank's share of a step: which examples it takes, and in which microbatches."""

from drivetrain.data.example import Example
from drivetrain.data.microbatches import plan_padded, plan_step
from drivetrain.errors import InputError
from drivetrain.parallel.weights import ParallelModel


def own_microbatches(
    model: ParallelModel, examples: list[Example], micro_tokens: int
) -> tuple[list[list[int]], list[list[Example]]]:
    """This rank's microbatches of a step, as the examples' indices and as the examples that the model can take."""
    dims, spec = model.mesh.dims, model.spec
    if spec.learned_positions:
        longest = max((max(example.lengths) for example in examples), default=0)
        if longest > spec.context_length:
            raise InputError(f"an example has {longest:,} tokens, but the model has {spec.context_length:,} positions")
    if spec.shares_up_to is not None:
        examples = [example.unshared(spec.shares_up_to) for example in examples]
    costs = [spec.forward_macs(example.size, example.target_count) + spec.tower_macs(example) for example in examples]
    if spec.packs:
        wanted = 2 * dims.pp if dims.pp > 1 else 1  # a pipeline idles while it fills and drains
        plans = plan_step([example.size for example in examples], costs, dims.dp, micro_tokens, wanted)
    else:
        plans = plan_padded([example.lengths for example in examples], costs, dims.dp, micro_tokens)
    plan = plans[model.mesh.dp_rank]
    return plan, [[examples[index] for index in members] for members in plan]
