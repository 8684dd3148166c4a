"""Opens a reference or a teacher, and checks that it can score the policy's token ids."""

from drivetrain.checkpoints.architecture import open_megatron, own_tokenizer
from drivetrain.checkpoints.locate import base_of, model_folder
from drivetrain.checkpoints.run_record import is_checkpoint
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from drivetrain.data.chat.tokenizer import has_tokenizer
from drivetrain.errors import InputError


def compatible_source(policy: ModelSource, name: str | None, every_id: bool = False) -> ModelSource:
    """The named model, or with no name the policy. With `every_id`, it must cover the policy's spare rows too."""
    if name is None:
        return policy
    settings = policy.settings
    if not policy.has_tokenizer:
        other = ModelSource(type(settings)(source=name))
        if other.spec.vocab_size != policy.spec.vocab_size:
            raise InputError(f"{name} has another vocabulary size than {policy.name}, which has no tokenizer to check")
        return other
    # A folder without a tokenizer is taken to share the policy's.
    own = model_folder(ModelConfig(source=name))
    _, folder = base_of(ModelConfig(source=name), own)
    tokenizer_path, _ = own_tokenizer(own, folder, open_megatron(folder))
    has_its_own = has_tokenizer(tokenizer_path) or is_checkpoint(own)
    tokenizer = None if has_its_own else settings.tokenizer or str(policy.own_tokenizer_path)
    shared = settings.model_dump(include={"add_tokens", "chat_template"})
    vision = policy.vision.frozen
    if policy.processor and policy.processor.used:  # its images must fill the policy's placeholders
        vision = vision.model_copy(update={"max_pixels": policy.processor.budget})
    other = ModelSource(ModelConfig(source=name, tokenizer=tokenizer, **shared), vision=vision)
    fits = other.spec.vocab_size >= min(policy.spec.vocab_size, len(policy.tokenizer))
    if not fits or other.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise InputError(f"{name} has another vocabulary than {policy.name}, so it cannot score its tokens")
    if every_id and other.spec.vocab_size < policy.spec.vocab_size:
        raise InputError(
            f"{name} has {other.spec.vocab_size:,} rows of vocabulary, and {policy.name} can sample any of "
            f"{policy.spec.vocab_size:,}, so it cannot score all replies"
        )
    return other
