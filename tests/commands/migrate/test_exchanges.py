"""Megatron's flags for context groups of different sizes and for overlapped experts."""

import pytest

import drivetrain
from tests.commands.migrate.reports import loaded, named, saved

BASE = """torchrun --nproc-per-node 8 pretrain_gpt.py --num-layers 4 --hidden-size 64 --num-attention-heads 4 --swiglu
--normalization RMSNorm --position-embedding-type rope --disable-bias-linear --num-experts 4 --mock-data --lr 1e-3
--tokenizer-type NullTokenizer --vocab-size 999 --seq-length 512 --global-batch-size 16 --train-iters 9"""
OVERLAP = "--overlap-moe-expert-parallel-comm"


@pytest.mark.parametrize(
    ("flags", "carried", "overlaps", "micro_tokens"),
    [
        (f"--micro-batch-size 1 --expert-model-parallel-size 2 {OVERLAP}", {OVERLAP}, True, 1024),
        (f"--micro-batch-size 4 --expert-model-parallel-size 2 {OVERLAP}", {OVERLAP}, True, 2048),
        (f"--micro-batch-size 1 {OVERLAP}", set(), False, 512),
        (
            "--micro-batch-size 1 --context-parallel-size 4 --hybrid-context-parallel --max-seqlen-per-dp-cp-rank 200",
            {"--hybrid-context-parallel", "--max-seqlen-per-dp-cp-rank"},
            False,
            800,
        ),
        ("--micro-batch-size 1 --dynamic-context-parallel", {"--dynamic-context-parallel"}, False, 512),
    ],
)
def test_they_set_the_keys_and_the_microbatch(tmp_path, flags, carried, overlaps, micro_tokens):
    result = drivetrain.migrate(saved(str(tmp_path / "run.sh"), " ".join([*BASE.split(), flags])))
    config = loaded(result)
    assert carried <= named(result, "carried")
    assert (config.parallel.overlap_experts, config.train.micro_tokens) == (overlaps, micro_tokens)
    assert config.parallel.context_groups == "auto"
