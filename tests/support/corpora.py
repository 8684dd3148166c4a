"""Small corpora in Megatron's files, and its sample order written out as plain loops."""

import json
import math
import random
import struct

import numpy as np

from tests.support import tiny

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def index_bytes(lengths, bounds, dtype):
    offsets = [sum(lengths[:n]) * np.dtype(dtype).itemsize for n in range(len(lengths))]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds))
    return header + struct.pack(f"<{len(lengths)}i{len(lengths)}q{len(bounds)}q", *lengths, *offsets, *bounds)


def write(prefix, sequences, dtype="uint16", bounds=None):
    """By default each sequence is a document."""
    index = index_bytes(list(map(len, sequences)), bounds or range(len(sequences) + 1), dtype)
    prefix.with_suffix(".idx").write_bytes(index)
    prefix.with_suffix(".bin").write_bytes(np.array([t for each in sequences for t in each], dtype).tobytes())
    return str(prefix)


def documents(count, seed=0, longest=30, vocab=100):
    """Each ends with 0, and has no other."""
    rng = np.random.default_rng(seed)
    return [[*rng.integers(1, vocab, rng.integers(0, longest)).tolist(), 0] for _ in range(count)]


def shape_folder(folder, vocab_size=100):
    """A model's config alone."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": vocab_size, **sizes}))
    return folder


def plain_windows(sequences, length, wanted, seed):
    size, epochs = sum(map(len, sequences)), 1
    while epochs * size < wanted * length + 1:
        epochs += 1
    count, earlier = (epochs * size - 1) // length, ((epochs - 1) * size - 1) // length
    apart = epochs > 1 and wanted - earlier < int(0.8 * ((size - 1) // length))
    rng, ids = np.random.RandomState(seed), list(range(len(sequences)))
    order = [n for laps in ([epochs - 1, 1] if apart else [epochs]) for n in rng.permutation(ids * laps)]
    stream = [token for n in order for token in sequences[n]]
    runs = [range(earlier), range(earlier, count)] if apart else [range(count)]
    return [stream[n * length :][: length + 1] for run in runs for n in rng.permutation(np.array(run, int))]


def plain_choices(weights, count):
    taken, choices = [0] * len(weights), []
    for step in range(count):
        behind = [weight * max(step, 1) - n for weight, n in zip(weights, taken, strict=True)]
        choices.append(behind.index(max(behind)))
        taken[choices[-1]] += 1
    return choices


def plain_order(sources, weights, length, wanted, seed):
    def normal(values):
        return (np.array(values, float) / np.sum(np.array(values, float))).tolist()

    if weights:
        weights = normal(weights)
        parts = zip(sources, weights, strict=True)
        drawn = [plain_windows(each, length, math.ceil(math.ceil(wanted * w) * 1.005), seed) for each, w in parts]
    elif len(sources) == 1:
        return plain_windows(sources[0], length, wanted, seed)[:wanted]
    else:
        weights = list(map(len, drawn := [plain_windows(each, length, 1, seed) for each in sources]))
        wanted = min(wanted, sum(weights))
    taken = [0] * len(sources)
    found = []
    for source in plain_choices(normal(weights), wanted):
        found.append(drawn[source][taken[source] % len(drawn[source])])
        taken[source] += 1
    return found


def text_file(path, count, seed=0):
    rng = random.Random(seed)
    return tiny.write_jsonl(path, [{"text": tiny.sentence(rng, 1, 20)} for _ in range(count)])
