"""`drivetrain teach`: stores a teacher's top-k logprobs for each step of a run, so students need not load it."""

from pathlib import Path

from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.description import describe
from drivetrain.checkpoints.ranks import with_shared_hashing
from drivetrain.config.recipe import SupervisedRecipeConfig
from drivetrain.console import log, plural
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import InputError
from drivetrain.parallel.mesh import Mesh
from drivetrain.planning.local import frozen_compute
from drivetrain.recipes.distill.predictions import Manifest, Predictions
from drivetrain.recipes.distill.teacher import check_manifest, read_step, top_size, trained_data, vocabulary_of
from drivetrain.training.batch_source import total_steps
from drivetrain.training.monitoring.progress import display
from drivetrain.training.recipe import Recipe
from drivetrain.training.start import read_inputs


def teach(recipe: Recipe, config: SupervisedRecipeConfig, mesh: Mesh) -> Path:
    """Writes the steps that `distill.cache` lacks, and returns its folder. Every rank runs it."""
    student, data = read_inputs(recipe, config, None, ranks=mesh.world)
    source, stored = compatible_source(student, config.distill.teacher), Predictions(config.distill.cache or "")
    (count, below), total = top_size(config.distill, student, source), total_steps(config, data)
    weights = with_shared_hashing(mesh.world, lambda: source.fingerprint)
    manifest = Manifest(weights, vocabulary_of(student), trained_data(data), count)
    if earlier := stored.manifest():
        check_manifest(stored, earlier, student, data)
        if earlier != manifest:
            raise InputError(f"{stored.folder} was written by another teacher, or with another distill.top_k")
    elif stored.folder.is_file() or any(stored.folder.glob("[!.]*")):
        raise InputError(f"distill.cache holds other files: {stored.folder} is not an empty folder")
    missing = mesh.world.broadcast_object(stored.missing(data.start_step, total))
    done = sorted(set(range(data.start_step + 1, total + 1)) - set(missing))
    for step in done[:1] + done[-1:]:
        read_step(stored, step, data.batch(step), count)

    if missing:
        compute = frozen_compute(config.train, source.spec, mesh, config.parallel)
        log.info(f"{source.name}: {describe(source)}\n{compute.describe(source.spec)}")
        with explain_failures("lower train.micro_tokens or distill.top_k, or add parallel.workers"):
            teacher = Engine(source, compute, mesh=mesh)
            mesh.world.barrier()  # by now all ranks have looked at the folder
            if mesh.is_rank0:
                stored.begin(manifest)
            with display.get()("step", len(done), total - data.start_step) as progress:
                for number, step in enumerate(missing, len(done) + 1):
                    examples = list(data.step_batch(step))
                    top = teacher.topk_logprobs(examples, count, below)
                    if mesh.is_rank0:
                        stored.write(step, examples, top)
                    progress.update(number, sum(example.size for example in examples))
    steps = plural(total - data.start_step, "step")
    log.info(f"The teacher's {plural(count, 'likeliest token')} for {steps} are in {stored.folder}")
    return stored.folder
