"""Times `convert` on a synthetic Megatron checkpoint of 7.6B parameters, beside a copy of its files."""

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

WIDTH, INNER, HEADS, GROUPS, VOCABULARY, TP = 5120, 27648, 40, 8, 76800, 8


def write_checkpoint(folder: Path, layers: int) -> None:
    """The distributed optimizer's state is in the index, but takes no disk space."""
    args = argparse.Namespace(
        num_layers=layers, hidden_size=WIDTH, ffn_hidden_size=INNER, num_attention_heads=HEADS, swiglu=True,
        group_query_attention=True, num_query_groups=GROUPS, max_position_embeddings=131072, rotary_base=500000,
        position_embedding_type="rope", normalization="RMSNorm", add_bias_linear=False,
        untie_embeddings_and_output_weights=True, tensor_model_parallel_size=TP,
    )  # fmt: skip
    tensors = {  # each with the axis along which it is cut, and into how many pieces
        "embedding.word_embeddings.weight": ((VOCABULARY, WIDTH), 0, TP),
        "output_layer.weight": ((VOCABULARY, WIDTH), 0, TP),
        "decoder.final_layernorm.weight": ((WIDTH,), 0, 1),
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": ((WIDTH,), 0, 1),
        "decoder.layers.self_attention.linear_qkv.weight": ((WIDTH + 2 * GROUPS * WIDTH // HEADS, WIDTH), 0, TP),
        "decoder.layers.self_attention.linear_proj.weight": ((WIDTH, WIDTH), 1, TP),
        "decoder.layers.mlp.linear_fc1.layer_norm_weight": ((WIDTH,), 0, 1),
        "decoder.layers.mlp.linear_fc1.weight": ((2 * INNER, WIDTH), 0, 2 * TP),
        "decoder.layers.mlp.linear_fc2.weight": ((WIDTH, INNER), 1, TP),
    }
    folder.mkdir()
    torch.save({"args": args}, folder / "common.pt")
    kind, places = dcp.TensorProperties(torch.bfloat16), {}
    entries = {"optimizer.distributed.dp_group_idx_0.exp_avg": dcp.TensorStorageMetadata(kind, torch.Size([2**33]), [])}
    for key, (size, axis, pieces) in tensors.items():
        fronts = [(layer,) for layer in range(layers)] if ".layers." in key else [()]
        piece = torch.randn([side // (pieces if at == axis else 1) for at, side in enumerate(size)]).bfloat16()
        entries[key] = dcp.TensorStorageMetadata(kind, torch.Size([*[layers] * len(fronts[0]), *size]), [])
        for front, number in ((front, number) for front in fronts for number in range(pieces)):
            offsets = torch.Size([*front, *(number * side * (at == axis) for at, side in enumerate(piece.shape))])
            with (folder / f"__{number % TP}_0.distcp").open("ab") as file:
                start = file.tell()
                torch.save(stored := piece[(None,) * len(front)], file)
                places[dcp.MetadataIndex(key, offsets)] = _StorageInfo(Path(file.name).name, start, file.tell() - start)
            entries[key].chunks.append(dcp.ChunkStorageMetadata(offsets, stored.shape))
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))


def measure(source: Path, *command: object) -> str:
    """From a cold file cache, until the result is on disk."""
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    destination, start = source.with_name("result"), time.perf_counter()
    process = subprocess.Popen(list(map(str, (*command, source, destination))), stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    returned = time.perf_counter() - start
    os.sync()
    seconds = time.perf_counter() - start
    assert not status, f"{command} failed"
    shutil.rmtree(destination)
    return f"{seconds:.1f} s (it returned after {returned:.1f}), peak {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 14], help="14 layers need 30 GB of disk")
    parser.add_argument("--dtype", help="passed to convert")
    arguments = parser.parse_args()
    convert = sys.executable, "-m", "drivetrain", "convert", *(["--dtype", arguments.dtype] if arguments.dtype else [])
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(source := Path(scratch, "checkpoint"), layers)
            print(f"{layers} layers, {sum(path.stat().st_size for path in source.iterdir()) / 1e9:.1f} GB", flush=True)
            print(f"  cp: {measure(source, 'cp', '-r', '--reflink=never').partition(', peak')[0]}", flush=True)
            print(f"  convert: {measure(source, *convert)}", flush=True)


if __name__ == "__main__":
    main()
