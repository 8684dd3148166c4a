"""What a script's `#SBATCH` lines say about its job."""

import re

_OPTIONS = {
    "SLURM_NNODES": r"--nodes[= ]+|-N *",
    "SLURM_NTASKS": r"--ntasks[= ]+|-n *",
    "SLURM_NTASKS_PER_NODE": r"--ntasks-per-node[= ]+",
    "SLURM_GPUS_ON_NODE": r"(?:--gpus-per-node[= ]+|--gres[= ]+gpu:)(?:[a-z]\w*:)?",
}
_ALIASES = {"SLURM_JOB_NUM_NODES": "SLURM_NNODES", "SLURM_GPUS_PER_NODE": "SLURM_GPUS_ON_NODE"}


def slurm_variables(script: str) -> dict[str, str]:
    """The variables that Slurm would set, as far as they count nodes, tasks and devices."""
    header = " ".join(re.findall(r"^#SBATCH[ \t]([^#\n]*)", script, re.MULTILINE))
    found = {
        name: int(counts[-1])
        for name, option in _OPTIONS.items()
        if (counts := re.findall(rf"(?<!\S)(?:{option})([0-9]{{1,6}})(?!\S)", header))
    }
    if "SLURM_NTASKS_PER_NODE" in found:
        found.setdefault("SLURM_NTASKS", found["SLURM_NTASKS_PER_NODE"] * found.get("SLURM_NNODES", 1))
    found |= {alias: found[name] for alias, name in _ALIASES.items() if name in found}
    return {name: str(count) for name, count in found.items()}
