"""A preference loss that Drivetrain does not ship: the hinge loss of RSO (Liu et al. 2023, arXiv:2309.06657).

    drivetrain examples/python/hinge.py:hinge --model.source runs/sft --data.train pairs.jsonl --settings.beta 0.2
    drivetrain verify examples/python/hinge.py:hinge CONFIG.toml --parallel.tp 2 --parallel.pp 2

From Python, it is `drivetrain.train(hinge, config)`.
"""

import drivetrain


@drivetrain.recipe(data="pairs", settings={"beta": 0.1})
def hinge(config, run):
    """Raises the chosen reply over the rejected one, until it leads by 1 / beta."""
    policy, reference = run.policy(), run.reference()

    @drivetrain.loss(per="example")
    def loss(logprobs, batch):
        ratios = batch.sum_by_reply(logprobs - batch.columns["reference"])
        chosen, rejected = ratios.view(-1, 2).unbind(1)
        return (1 - config.settings.beta * (chosen - rejected)).relu()

    def scored(pairs):
        return drivetrain.with_column(pairs, "reference", reference.logprobs(pairs))

    for pairs in run.steps(evaluate=lambda held_out: policy.evaluate(scored(held_out), loss)):
        run.update(scored(pairs), loss)
