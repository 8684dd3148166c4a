"""The tokens that a model has not learned, whose rows LoRA trains beside its adapters."""

from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.source_config import UNTRAINED


def untrained_tokens(source: ModelSource) -> list[int]:
    """The added tokens, and those of the template that the model cannot have learned.

    A model whose own end token is not its template's end of a turn is a base model, and has learned none of them.
    The generation config does not count, since an export adds that token to it in any case.
    """
    new = set(range(source.known_tokens, source.known_tokens + source.added_tokens))
    new |= {token for token in source.listed_untrained if 0 <= token < source.spec.vocab_size}
    if not (source.has_tokenizer and source.renderer.has_turns):
        return sorted(new)
    template, listed = str(source.tokenizer.chat_template), source.special_ids("eos_token_id")
    stops = list(listed) if isinstance(listed, list) else [listed]
    stops += [source.tokenizer.eos_token_id, source.origin and source.origin.end_token]
    if source.spec.vision:  # these are never base models, whatever the ids that their language model came with
        stops.append(source.renderer.end_of_turn if source.own_template else None)
    learned = source.own_template if source.renderer.end_of_turn in stops else ""
    marks = {index: token.content for index, token in source.tokenizer.added_tokens_decoder.items()}
    used = {index for index, mark in marks.items() if mark.strip() and mark in template and mark not in learned}
    usual = {source.tokenizer.bos_token_id, *stops}
    return sorted(new | {index for index in used - usual if index < source.spec.vocab_size})


def record_untrained_tokens(source: ModelSource) -> None:
    """Lists the untrained tokens in the config, or a later run would take an untrained export to know them."""
    if untrained := untrained_tokens(source):
        source.config[UNTRAINED] = untrained
