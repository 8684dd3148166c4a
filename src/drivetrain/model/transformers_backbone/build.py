"""Builds one of transformers' own models on the meta device, and finds its parts."""

import copy
import functools
import json
import logging
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from drivetrain.config.text import library_errors
from drivetrain.errors import InputError
from drivetrain.model.classifier import label_count
from drivetrain.model.names import EMBEDDING, HEAD, SCORE, VISION
from drivetrain.model.spec import ModelSpec
from drivetrain.seeds import derive_seed

Config = dict[str, Any]
Model = Any  # transformers' PreTrainedModel

# Keys that choose code, which may be on the hub, or that change what a forward pass returns.
_IGNORED = re.compile(r"_?(attn|experts)_implementation\w*|auto_map|return_dict|output_(attentions|router_logits)")
_ROUTER = re.compile(r"(^|\.)(gate|router|\w*expert_gate|experts\.\w+)(\.|$)")
_NOISY = ("transformers", "torchao", "torch.utils._pytree")
_RANDOM = threading.Lock()


def model_class(config: Config) -> Any:
    """The class for this config: the one that it names, or the one that generates text with any vision tower."""
    import transformers
    from transformers.models.auto import modeling_auto

    kind, listed = config.get("model_type"), config.get("architectures") or []
    tables = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    names = [table[kind] for table in tables if isinstance(kind, str) and kind in table]
    own_code = "; its own code (auto_map) is never run" if config.get("auto_map") else ""
    if not names:
        version = transformers.__version__
        raise InputError(f"transformers {version} has no causal language model of the type {kind!r:.60}{own_code}")
    if label_count(config):
        with quietly():
            return getattr(transformers, listed[0])
    code = config.get("auto_map") or {}
    listed = [*listed, *(str(code[key]).rpartition(".")[2] for key in code if key == "AutoModelForCausalLM")]
    named = [name for name in names if all(str(each).lower() == name.lower() for each in listed)]
    if not named:
        found = " and ".join(dict.fromkeys(map(str, listed)))
        raise InputError(f"the architecture is {found:.100}, but only {' or '.join(names)} is trained{own_code}")
    with quietly():
        return getattr(transformers, named[0])


def config_object(config: Config) -> Any:
    """transformers' object for a `config.json`, with its defaults."""
    from transformers import CONFIG_MAPPING

    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: cleaned(item) for key, item in value.items() if not _IGNORED.fullmatch(str(key))}

    kind = CONFIG_MAPPING[config["model_type"]]
    with quietly(), library_errors("config.json is not valid"):
        return kind.from_dict(kind._decode_special_floats(cleaned(copy.deepcopy(config))))


def text_config(config: Config) -> Config:
    """The language model's own part of a `config.json`. Changes to it change the whole."""
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def current_config(spec: ModelSpec) -> Config:
    """The spec's config, with the vocabulary and the tie as the run has them."""
    assert spec.config
    config = copy.deepcopy(spec.config)
    text_config(config)["vocab_size"] = spec.vocab_size
    if not spec.tied_embeddings:
        config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False
    return config


def build(config: Config, dtype: torch.dtype) -> Model:
    """The model on the meta device. It is in evaluation mode, which turns off dropout and any other noise."""
    kind, settings = model_class(config), config_object(config)
    if hasattr(settings, "rescale_every"):  # outside training, RWKV would divide its weights in place
        settings.rescale_every = 0
    if not isinstance(settings, kind.config_class):  # a text-only class under a multimodal config
        settings = settings.get_text_config()
    with quietly(), library_errors(f"transformers cannot build this {kind.__name__}"), torch.device("meta"):
        model = kind._from_config(settings, dtype=dtype).eval()
    if label_count(config):
        if type(score := getattr(model, "score", None)) is not nn.Linear or score.bias is not None:
            raise InputError(f"the head of {kind.__name__} is more than one matrix on the last token's state")
        model.get_output_embeddings = lambda: score
    return model


def skeleton(config: Config) -> Model:
    """A model to read names and shapes from. All callers get the same one, so none may change it."""
    return _skeleton(json.dumps(config), torch.float32)


@functools.lru_cache(8)
def _skeleton(config: str, dtype: torch.dtype) -> Model:
    return build(json.loads(config), dtype)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences the warnings of transformers and of what it imports, which are about other ways of using them."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def without_kernel_packages() -> AbstractContextManager[object]:
    """Has transformers' layers run their torch code where, on a GPU, they would call fla, mamba-ssm or causal-conv1d.

    fla multiplies fp32 in TF32. transformers has no switch for them, but does without them during an export.
    """
    return mock.patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True, create=True)


def language_model(model: Model) -> nn.Module:
    """The module that takes embeddings, if the model has a tower beside it. Otherwise it is the whole model."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def split_parts(model: Model) -> tuple[list[str], list[str]]:
    """The paths of the language model with its head, and those of all other modules and parameters, such as a tower."""
    decoder, head = language_model(model), model.get_output_embeddings()
    if decoder is model:
        return [""], []
    language = [path for path, module in model.named_modules() if module is decoder or module is head]

    def others(module: nn.Module, prefix: str) -> Iterator[str]:
        yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            if any(path.startswith(f"{prefix}{name}.") for path in language) and prefix + name not in language:
                yield from others(child, f"{prefix}{name}.")
            elif prefix + name not in language:
                yield prefix + name

    return language, list(others(model, ""))


def unregister(model: Model, paths: list[str]) -> None:
    """Hides modules or parameters from torch, and so from sharding and loading. The model's code still finds them."""
    for path in paths:
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        vars(owner)[name] = owner._modules.pop(name) if name in owner._modules else owner._parameters.pop(name)


def canonical_names(model: Model, native: bool = False) -> dict[str, str]:
    """The canonical name of each entry of a whole model's state dict. Tied entries have the same.

    With `native`, the language model's are those of our decoder.
    """
    (language, others), head = split_parts(model), model.get_output_embeddings()
    known = (
        {id(head.weight): SCORE if head is getattr(model, "score", None) else HEAD} if hasattr(head, "weight") else {}
    )
    known[id(model.get_input_embeddings().weight)] = EMBEDDING
    names = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(name == path or name.startswith(f"{path}.") for path in others):
            own = VISION + name
        else:
            own = "model" + name.removeprefix(language[0]) if native else name
        names[name] = known.setdefault(id(tensor), own)
    return names


def find_blocks(model: Model, within: nn.Module) -> dict[str, nn.Module]:
    """The outermost layers in a part of the model, by path: of the classes that it declares, or else in any list."""
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    inside, listed = set(within.modules()), {m for x in within.modules() if isinstance(x, nn.ModuleList) for m in x}
    stacked = {m for m in listed if not isinstance(m, nn.ModuleList) and any(True for _ in m.parameters())}
    wanted = {module for module in stacked if type(module).__name__ in declared} or stacked
    blocks: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if module in wanted and module in inside and not any(path.startswith(f"{outer}.") for outer in blocks):
            blocks[path] = module
    return blocks


def linear_layers(model: Model) -> dict[str, nn.Module]:
    """The blocks' linear layers that every token passes, by path. LoRA adapts these, and Muon updates them.

    It leaves out routers, routed experts, tied matrices, and the two whose weights a Mamba layer's kernels take.
    """
    from transformers.pytorch_utils import Conv1D

    found = {}
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for prefix, block in find_blocks(model, language_model(model)).items():
        for path, module in block.named_modules(prefix=prefix):
            parent, _, name = path.rpartition(".")
            is_plain = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
            in_kernel = name in ("out_proj", "dt_proj") and hasattr(model.get_submodule(parent), "D")
            if is_plain and uses[module.weight] == 1 and not (in_kernel or _ROUTER.search(path.removeprefix(prefix))):
                found[path] = module
    return found


def linear_sizes(layer: Any) -> tuple[int, int]:
    """A linear layer's inputs and outputs. GPT-2's `Conv1D` holds its matrix transposed."""
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)


def fixed_dtype(model: Model, name: str) -> torch.dtype | None:
    """The type of a state dict's entry that is never narrowed: whole numbers, and what the model keeps in fp32."""
    if not (tensor := model.get_parameter_or_buffer(name)).is_floating_point():
        return tensor.dtype
    return (
        torch.float32 if any(f".{part}." in f".{name}." for part in model._keep_in_fp32_modules_strict or ()) else None
    )


def initial_buffers(config: Config, dtype: torch.dtype) -> dict[str, Tensor]:
    """All of a model's buffers, such as rope's frequencies, as transformers sets them before it loads any."""
    model = build(config, dtype)
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    with _RANDOM, torch.random.fork_rng([]), quietly():
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    return dict(model.named_buffers(remove_duplicate=False))


def random_tensor(config: Config, name: str, seed: int) -> Tensor | None:
    """One entry of a new model's state dict, drawn by the model's own rules from its name and the seed.

    It is None if they leave that tensor out.
    """
    from transformers import PreTrainedModel

    with _RANDOM, torch.random.fork_rng([]), torch.no_grad(), quietly():
        model, (*parents, attribute) = _scratch(json.dumps(config)), name.split(".")
        modules = [model.get_submodule(".".join(parents[:depth])) for depth in range(len(parents) + 1)]
        like = getattr(modules[-1], attribute)
        tensor = torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype)
        torch.default_generator.manual_seed(derive_seed(seed, name))
        with swapped(modules[-1], {attribute: tensor}):
            for depth in reversed(range(len(modules))):  # a parent may set its children's again
                owner = next(each for each in reversed(modules[: depth + 1]) if isinstance(each, PreTrainedModel))
                owner._init_weights(modules[depth])
    return None if tensor.isnan().any() else tensor


@functools.lru_cache(1)
def _scratch(config: str) -> Model:
    """A model whose tensors may be swapped, by whoever holds the lock."""
    return build(json.loads(config), torch.float32)


@contextmanager
def swapped(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Puts other tensors in the place of a module's parameters or buffers for a while, by name."""
    places = []
    for path, tensor in tensors.items():
        parent, _, name = path.rpartition(".")
        owner = module.get_submodule(parent)
        table: Any = owner._parameters if name in owner._parameters else owner._buffers
        places.append((table, name, table[name]))
        table[name] = tensor
    try:
        yield
    finally:
        for table, name, before in reversed(places):
            table[name] = before


def adopt(module: nn.Module, parameters: Mapping[str, nn.Parameter]) -> None:
    """Puts parameters in the place of a module's own, by name, and of all that are tied to those."""
    new = {id(module.get_parameter(name)): parameter for name, parameter in parameters.items()}
    places = [(owner, name, id(old)) for owner in module.modules() for name, old in owner._parameters.items()]
    for owner, name, old in places:
        if old in new:
            owner._parameters[name] = new[old]


def set_buffers(model: Model, buffers: Mapping[str, Tensor], device: torch.device) -> None:
    """Gives each of a model's buffers its value, by name."""
    for path, _ in list(model.named_buffers(remove_duplicate=False)):
        parent, _, name = path.rpartition(".")
        model.get_submodule(parent)._buffers[name] = buffers[path].to(device, copy=True)
