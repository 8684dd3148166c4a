"""Megatron's defaults, and its flags that need no rule. Names have underscores for dashes."""

from typing import Any

from drivetrain.commands.migrate import deepspeed
from drivetrain.commands.migrate.setting_map import Tables

DEFAULTS: dict[str, Any] = {
    "position_embedding_type": "learned_absolute", "normalization": "LayerNorm", "swiglu": False,
    "disable_bias_linear": False, "hidden_dropout": 0.1, "attention_dropout": 0.1, "norm_epsilon": 1e-5,
    "init_method_std": 0.02, "rotary_base": 10000, "rope_scaling_factor": 8.0, "num_query_groups": 1,
    "untie_embeddings_and_output_weights": False, "make_vocab_size_divisible_by": 128, "moe_router_topk": 2,
    "moe_router_load_balancing_type": ["aux_loss"], "seed": 1234, "bf16": False, "fp16": False, "optimizer": "adam",
    "lr_decay_style": "linear", "lr_wsd_decay_style": "exponential", "min_lr": 0.0, "weight_decay": 0.01,
    "clip_grad": 1.0, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8, "muon_momentum": 0.9,
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "context_parallel_size": 1,
    "expert_model_parallel_size": 1, "eval_iters": 100, "fim_rate": 0.5, "mscale": 1.0, "kv_lora_rank": 32,
    "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128, "moe_router_score_function": "softmax",
    "moe_router_bias_update_rate": 1e-3,
}  # fmt: skip
SWITCHES = """
    bf16 fp16 swiglu finetune deepspeed mock_data fim_data *_qkv_bias qk_layernorm group_query_attention no_* use_*
    disable_* untie_* reset_* overlap_* eod_mask_loss sequence_parallel *_activations *_activation_checkpointing
    *_fusion *_to_tensorboard log_throughput log_params_norm moe_grouped_gemm moe_router_pre_softmax
    multi_latent_attention moe_router_enable_expert_bias hybrid_context_parallel dynamic_context_parallel"""

UNNEEDED: Tables = [{
    "each step's metrics go to metrics.jsonl": """
        log_* no_log_* timing_log_* tensorboard_* logging_level wandb_* *one_logger* app_tag_* moe_per_layer_logging
        config_logger_dir no_barrier_with_level_1_timing""",
    "a slow rank is always reported": "*straggler*",
    "profiling does not change the result": "profile* *_profiler* record_* memory_snapshot_path nvtx_ranges",
    "Drivetrain chooses its own kernels": """
        *_fusion *_fusion_impl use_flash_attn* attention_backend transformer_impl use_mcore_models use_legacy_models
        no_persist_layer_norm *cuda_graph* moe_grouped_gemm moe_use_legacy_grouped_gemm te_rng_tracker
        *_query_key_layer_scaling attention_softmax_in_fp32 moe_router_dtype use_cpu_initialization
        init_model_with_meta_device deterministic_mode enable_experimental disable_jit_fuser use_fused_*
        disable_bf16_reduced_precision_matmul""",
    "it tunes the workers' communication or memory, and not the result": """
        overlap_* no_overlap_* tp_comm_* ddp_* DDP_impl distributed_backend sequence_parallel *async_tensor_model_*
        no_scatter_gather_* no_align_* use_nccl_ub nccl_* use_sharp cp_comm_type moe_token_dispatcher_type
        moe_enable_deepep moe_flex_* moe_deepep_* moe_shared_expert_overlap manual_gc* empty_unused_memory_level
        local_rank distribute_*_activations partition_activations contigious_checkpointing synchronize_each_layer
        checkpoint_in_cpu no_pipeline_parallel *_gloo_process_groups use_tp_pp_dp_mapping delay_wgrad_compute
        defer_embedding_wgrad_compute wgrad_deferral_limit optimizer_offload_fraction *use_contiguous_buffers_*
        expert_tensor_parallel_size data_parallel_sharding_strategy deepspeed deepspeed_mpi""",
    "gradient sums are always fp32": "accumulate_allreduce_grads_in_fp32 grad_reduce_in_bf16 main_grads_dtype",
    "bf16 needs no loss scaling": "*loss_scale loss_scale_window hysteresis fp16_lm_cross_entropy",
    "layers are divided among the stages by their cost": """
        decoder_*_pipeline_num_layers pipeline_model_parallel_layout account_for_*_in_pipeline_split""",
    "train.recompute recomputes whole layers": "recompute_* checkpoint_num_layers",
    "the loss is always the mean over all of a step's targets": "calculate_per_token_loss",
    "a checkpoint has one format, with the optimizer's state, and loads under any layout": """
        ckpt_format *ckpt_fully_parallel_* dist_ckpt_* use_dist_ckpt auto_detect_ckpt_format async_save no_save_*
        ckpt_assume_constant_structure use_persistent_ckpt_worker non_persistent_* replication*""",
    "a run starts from a checkpoint's weights, and resumes from its own folder": """
        no_load_* finetune use_checkpoint_args *_opt_param_scheduler override_lr_scheduler exit_on_missing_checkpoint
        no_initialization""",
    "the loader has nothing to tune": """
        num_workers data_impl *mmap_* no_create_attention_mask_in_dataloader num_dataset_builder_threads
        dataloader_fast_cache_load dataloader_defer_npy_index_mmap per_dataset_sequences_path""",
    "indexes are kept in data.cache": "data_cache_path object_storage_cache_path",
    "a step with bad numbers is always replayed": "*check_for_* rerun_mode",
    "SIGTERM always saves the run and stops it": "exit_signal_handler",
    "a run restarts by itself, up to run.max_restarts times": "inprocess_* enable_ft_package calc_ft_timeouts adlr_*",
    "the model that it gives is the same": "apply_layernorm_1p layernorm_zero_centered_gamma rotary_interleaved",
    "any batch size suits any layout": "decrease_batch_size_if_needed eval_micro_batch_size",
    "no code from a tokenizer is ever run": "trust_remote_code",
    "only a tiktoken tokenizer uses it": "tiktoken_*",
}, *deepspeed.UNNEEDED]  # fmt: skip

UNSUPPORTED: Tables = [{
    "model.shape has no such part": """
        squared_relu openai_gelu quick_geglu geglu *_lora_rank qk_*head_dim v_head_dim mscale*
        rotary_scaling_factor rope_type=rope qk_l2_norm qk_clip* attention_output_gate softmax_type=vanilla no_rope_freq
        apply_residual_connection_post_layernorm fp32_residual_connection hybrid_* mamba_* linear_* spec
        attn_logit_softcapping heterogeneous_* experimental_attention_variant use_mup mup_* embed_layernorm
        glu_activation""",
    "in this family, rope turns all of a head's channels": "rotary_percent=1",
    "model.shape has no sliding window; take the shape from a model that has one": "window_size window_attn_skip_freq",
    "model.shape makes every layer an MoE; take the shape from a model that mixes them": "moe_layer_freq=1",
    "this family's routers take the top k of a softmax, and none drops a token": """
        moe_router_score_function=softmax moe_router_topk_scaling_factor=1 moe_router_enable_expert_bias
        moe_router_bias_update_rate moe_router_num_groups moe_router_group_topk moe_router_force_* moe_input_jitter_eps
        moe_*capacity* moe_token_drop* moe_use_upcycling moe_latent_size""",
    'train.precision = "fp8" has a recipe of its own, and there is no FP4': "fp8* no_fp8* fp4* first_last_layers_bf16",
    "weights start as normal draws, with one deviation": "init_method_xavier_uniform embedding_init_method_std",
    "all weights share one learning rate": "decoupled_lr decoupled_min_lr",
    "the warm-up starts at zero": "lr_warmup_init",
    "weight decay is constant": "start_weight_decay end_weight_decay weight_decay_incr_style=constant",
    "Muon has only optim.momentum to set": "muon_*",
    "the batch grows only by train.ramp": "step_batch_size_schedule",
    "only SIGTERM and SIGINT stop a run": "exit_signal=SIGTERM",
    "samples come in the order of Megatron's single loader": "dataloader_type=single iterations_to_skip",
    "it is another task than pretraining; see the recipes sft and online": "sft sft_* perform_rl_step rl_* skip_train",
    "the last run.keep checkpoints stay": "save_retain_interval",
    "give model.source the folder of that iteration": "ckpt_step",
    "Megatron's YAML is not read; give its flags": "yaml_cfg",
    "add tokens by name, with model.add_tokens": "vocab_extra_ids tokenizer_special_tokens",
    "set the length in steps or samples": "train_tokens lr_decay_tokens lr_warmup_tokens",
}, *deepspeed.UNSUPPORTED]  # fmt: skip
