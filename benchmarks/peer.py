"""One timed run of TRL's trainers or of transformers' `generate`."""

import statistics
import time
from itertools import pairwise
from unittest import mock

import torch
from datasets import Dataset, Image, List
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.chat_template_utils import qwen3_template

from job import (
    GROUP,
    LEARNING_RATE,
    PEER_TREES,
    ROLLOUT_TOKENS,
    SAMPLES,
    SEARCH,
    TEMPERATURE,
    Job,
    calculator,
    rank_reward,
    reward,
    serve,
)

CUDA = torch.cuda.is_available()


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *args, **kwargs) -> None:
        self.times.append(now())

    def on_step_end(self, *args, **kwargs) -> None:
        self.times.append(now())


def load(job: Job, bf16: bool):
    device, dtype = "cuda" if CUDA else "cpu", torch.bfloat16 if bf16 else torch.float32
    if not job.random:
        return AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=dtype).eval()


def windows(job: Job, tokenizer) -> Dataset:
    stream = [token for row in job.read() for token in [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]]
    ids = torch.tensor(stream[: job.steps * job.batch * job.length]).view(-1, job.length).tolist()
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


def with_pictures(job: Job) -> dict:
    """The trainer's inputs for SmolVLM, with the tower and the projector frozen, as Drivetrain has them."""
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.float32).to("cuda" if CUDA else "cpu")
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    rows = Dataset.from_list(job.read()).cast_column("images", List(Image()))
    processor = AutoProcessor.from_pretrained(job.model, size={"longest_edge": job.side})
    return {"model": model, "train_dataset": rows, "processing_class": processor}


def with_text(job: Job) -> dict:
    return {
        "model": load(job, bf16=job.bf16 and job.lora > 0),  # frozen weights need no masters
        "train_dataset": Dataset.from_list(job.read()),
        "processing_class": AutoTokenizer.from_pretrained(job.model),
    }


def train(job: Job) -> dict:
    began = now()
    tuned = job.micro is not None
    batch = job.batch * (GROUP if job.workload == "grpo" else 1)
    micro = job.micro or min(8, batch)
    settings = {
        "output_dir": job.scratch,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": batch // micro,
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "train_sampling_strategy": "sequential",
        "bf16": job.bf16,
        "use_cpu": not CUDA,
        "gradient_checkpointing": not tuned,
        "torch_compile": job.compile,
        "use_liger_kernel": job.liger,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    stopwatch = Stopwatch()
    shared = (with_pictures if job.side else with_text)(job) | {"callbacks": [stopwatch]}
    if job.workload == "sft":
        if job.lora:
            from peft import LoraConfig

            shared["peft_config"] = LoraConfig(r=job.lora, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = SFTTrainer(args=SFTConfig(**settings, **{"max_length": job.length} if job.length else {}), **shared)
    elif job.workload == "grpo":
        del settings["train_sampling_strategy"]
        sampling = {"num_generations": GROUP, "temperature": TEMPERATURE, "max_completion_length": job.reply}
        if job.tools:  # chatml writes its calls as Qwen does
            shared["tools"], shared["processing_class"].response_template = [calculator()], qwen3_template
            sampling["max_tool_calling_iterations"] = 1
        arguments = GRPOConfig(**settings, **sampling, beta=0.0, shuffle_dataset=False, use_vllm=False)
        shared["train_dataset"] = shared["train_dataset"].select_columns("prompt")
        shared["processing_class"].padding_side = "left"
        trainer = GRPOTrainer(args=arguments, reward_funcs=rank_reward if job.tools else reward, **shared)
    elif job.workload == "reward":
        shared["model"] = AutoModelForSequenceClassification.from_pretrained(
            job.model, num_labels=1, dtype=torch.float32
        )
        trainer = RewardTrainer(args=RewardConfig(**settings), **shared)
    elif job.workload == "kto":
        # It shuffles the rows whatever its settings say, which would undo their grouping by length.
        with mock.patch.object(Dataset, "shuffle", lambda rows, *arguments, **options: rows):
            trainer = KTOTrainer(args=KTOConfig(**settings), ref_model=load(job, bf16=job.bf16 and tuned), **shared)
    elif job.workload == "pretrain":
        shared["train_dataset"] = windows(job, shared.pop("processing_class"))
        trainer = Trainer(args=TrainingArguments(**settings | {"gradient_checkpointing": False}), **shared)
    elif job.workload == "online":
        from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

        arguments = OnlineDPOConfig(**settings, temperature=TEMPERATURE, max_new_tokens=ROLLOUT_TOKENS)
        shared["train_dataset"] = shared["train_dataset"].select_columns("prompt")
        reference = load(job, bf16=job.bf16 and tuned)
        trainer = OnlineDPOTrainer(args=arguments, ref_model=reference, reward_funcs=reward, **shared)
    else:
        trainer = DPOTrainer(args=DPOConfig(**settings), ref_model=load(job, bf16=job.bf16 and tuned), **shared)
    trainer.train()
    first, *rest = (after - before for before, after in pairwise(stopwatch.times))
    seconds = statistics.mean(rest)
    if job.long:  # a later step may have compiled something for a new shape, which a long run would not notice
        seconds = min(seconds, statistics.median(rest))
    return {"start": stopwatch.times[0] - began, "first": first, "seconds": seconds}


def generate(job: Job) -> dict:
    began = now()
    model = load(job, job.bf16)
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    prompts = [row["prompt"] for row in job.read()]

    def sample(prompts: list, length: int) -> int:
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(
            **inputs.to(model.device),
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0 if job.micro else 50,  # tuned, it samples as Drivetrain does; 50 is its default
            max_new_tokens=length,
            num_return_sequences=SAMPLES,
            pad_token_id=tokenizer.eos_token_id,
        )
        stops = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        return int((stops.cumsum(1) - stops.long() == 0).sum())  # up to and including the first stop token

    start = now()
    sample(prompts[:1], 2)
    first = now()
    torch.manual_seed(0)
    micro = job.micro or len(prompts)
    tokens = sum(sample(prompts[at : at + micro], job.reply) for at in range(0, len(prompts), micro))
    return {"start": start - began, "first": first - start, "seconds": (now() - first) / tokens}


def search(job: Job) -> dict:
    from drivetrain.checkpoints.source import ModelSource
    from drivetrain.commands.config import TranslateConfig
    from drivetrain.config.loading import load_config
    from drivetrain.recipes.selfplay.scorers.embedding import EmbeddingMetric
    from drivetrain.recipes.selfplay.search_config import SCORERS
    from drivetrain.recipes.selfplay.translation.languages import direction
    from drivetrain.recipes.selfplay.translation.prompts import PromptFormat, TranslationRequest
    from drivetrain.recipes.selfplay.translation.tree import Tree
    from serial_search import SerialSearch

    began, config = now(), load_config(TranslateConfig, SEARCH, {"model.source": job.model})
    model, tokenizer = load(job, job.bf16), AutoTokenizer.from_pretrained(job.model, padding_side="left")
    scorer = EmbeddingMetric(SCORERS["embedding"], model.device, model.dtype)
    searcher = SerialSearch(
        model, tokenizer, scorer, PromptFormat.chosen(config.translation, ModelSource(config.model), False), config
    )
    trees = [Tree(row["text"], direction(row["source"], row["target"]), 0) for row in job.read()[:PEER_TREES]]
    start = now()
    searcher.generate([TranslationRequest(trees[0].text, trees[0].direction)])
    first = now()
    torch.manual_seed(0)
    for tree in trees:
        searcher.grow(tree)
    assert searcher.calls == 1 + len(trees) * (6 + 7 * config.search.expansions)
    return {"start": start - began, "first": first - start, "seconds": (now() - first) / len(trees)}


def measure(job: Job) -> dict:
    if CUDA and job.micro and not job.length:  # cuDNN's attention would plan anew for each length
        torch.backends.cuda.enable_cudnn_sdp(False)
    return {"generate": generate, "search": search}.get(job.workload, train)(job)


if __name__ == "__main__":
    serve(measure)
