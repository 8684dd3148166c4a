"""The defaults of TRL's trainers, and its settings that set no key here."""

from typing import Any

from drivetrain.commands.migrate import trainer
from drivetrain.commands.migrate.setting_map import Tables

NO_LIMIT = 2**20
"""A `data.max_length` that leaves the limit to the model's context."""

_SHARED: dict[str, Any] = {"bf16": True, "activation_checkpointing": True, "logging_steps": 10, "learning_rate": 1e-6}
_OFFLINE: dict[str, Any] = _SHARED | {"max_length": 1024, "disable_dropout": True}
_ROLLOUTS: dict[str, Any] = _SHARED | {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_GROUPS: dict[str, Any] = _ROLLOUTS | {
    "max_completion_length": 512, "epsilon": 0.2, "num_iterations": 1, "mask_truncated_completions": False,
}  # fmt: skip
DEFAULTS: dict[str, dict[str, Any]] = {
    "Trainer": {},
    "SFTTrainer": _SHARED | {"learning_rate": 2e-5, "max_length": 1024, "assistant_only_loss": False},
    "DPOTrainer": _OFFLINE | {"beta": 0.1, "loss_type": ["sigmoid"]},
    "ORPOTrainer": _OFFLINE | {"beta": 0.1},
    "CPOTrainer": _OFFLINE | {"beta": 0.1, "loss_type": "sigmoid", "cpo_alpha": 1.0, "simpo_gamma": 0.5},
    "KTOTrainer": _OFFLINE | {"beta": 0.1, "loss_type": "kto", "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "RewardTrainer": _OFFLINE | {"learning_rate": 1e-4},
    "GRPOTrainer": _GROUPS | {
        "beta": 0.0, "num_generations": 8, "loss_type": "dapo", "scale_rewards": "group",
        "importance_sampling_level": "token",
    },
    "RLOOTrainer": _GROUPS | {"beta": 0.05, "num_generations": 2, "normalize_advantages": False},
    "OnlineDPOTrainer": _ROLLOUTS | {
        "learning_rate": 5e-7, "beta": [0.1], "loss_type": "sigmoid", "max_new_tokens": 64, "max_length": 512,
        "temperature": 0.9, "disable_dropout": True,
    },
    "DistillationTrainer": _ROLLOUTS | {"beta": 1.0, "max_completion_length": 512},
    "GKDTrainer": _OFFLINE | {
        "learning_rate": 2e-5, "beta": 0.5, "lmbda": 0.5, "temperature": 0.9, "max_new_tokens": 128,
    },
}  # fmt: skip
SCRIPT_DEFAULTS: dict[str, Any] = {
    "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "lora_target_modules": ["q_proj", "v_proj"],
    "dataset_train_split": "train", "dataset_test_split": "test",
}  # fmt: skip
UNNEEDED: Tables = [{
    "the policy generates for itself, with no second engine": """
        use_vllm vllm_* ds3_gather_for_generation cache_implementation use_transformers_* transformers_continuous_*""",
    "the reference scores each batch just before its step": "precompute_ref_*",
    "samples.jsonl has some of each round's replies": "num_completions_to_print wandb_log_unique_prompts",
    "it belongs to a variant that is reported under its own switch": """
        ref_model_mixup_alpha ref_model_sync_steps discopop_tau f_alpha_divergence_coef sapo_* vespo_* entropy_coef_*
        entropy_target packing_strategy""",
    "the softmax is always in fp32": "cast_lm_head_to_fp32",
    "batches have no padding": "padding_value label_pad_token_id",
}, *trainer.UNNEEDED]  # fmt: skip
UNSUPPORTED: Tables = [{
    "batch_size counts rows and not packed sequences, so raise it to keep a step's tokens": "packing",
    "a long example loses its end, within data.max_length": """
        truncation_mode=keep_start max_prompt_length max_completion_length max_target_length""",
    "this variant of the loss has no counterpart": """
        loss_type=nll|chunked_nll label_smoothing ld_alpha f_divergence_type=reverse_kl use_weighting sync_ref_model
        reference_free delta multi_objective_aggregation=sum_then_normalize top_entropy_quantile=1 entropy_coef
        use_adaptive_entropy off_policy_mask_threshold use_bias_correction_kl=true alpha""",
    "rewards are taken as they are; clip them in your function": "reward_clip_range",
    "sampling has only a temperature, top_k and top_p": "min_p repetition_penalty=1 generation_kwargs",
    "a reply ends with the token that the chat template ends it with": "eos_token=<eos_token>",
    "rewards come from functions and classifiers": "judge",
    "evaluation draws sampling.samples replies too": "num_generations_eval",
    "an evaluation samples replies only if reward.function or reward.model scores them": "generate_during_eval",
    "only decoders are trained": "is_encoder_decoder",
    "the teacher is loaded as it is; download it, and give its folder as distill.teacher": """
        teacher_model_revision=main teacher_model_init_kwargs""",
    "rows are always tokenised here": "dataset_kwargs",
    "the whole validation set is scored": "max_eval_samples",
}, *trainer.UNSUPPORTED]  # fmt: skip
