"""What a caller has to know about how a run ended."""

import logging

from foresail.runs.run import Run

logger = logging.getLogger("foresail")


class RunInterrupted(KeyboardInterrupt):
    """A signal stopped the run. `run` is the run so far."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run


def warn_about_outcome(run: Run, step: int, update_count: int) -> None:
    spec, delivery = run.run_config.spec, run.delivery or {}
    if run.stop_reason == "callback":
        logger.warning(
            "The callback returned True or called stop_training, which stopped the run at step "
            f"{step:,} of {spec.steps:,}."
        )
    if not update_count and spec.start != "run":
        logger.warning(
            f"The run ended at step {step:,}, before its first update, so the policy is "
            "untrained. Raise steps, or lower warmup_steps."
        )
    if spec.cost_limit is None:
        return
    if not any(row.keys() & {"episode_cost", "eval_cost"} for row in run.metrics):
        logger.warning("cost_limit had no effect: no complete episode had info['cost'].")
    elif not delivery:
        logger.warning(
            "The run has no evaluation, so its policy was not checked against cost_limit."
        )
    elif not delivery["keeps_cost_limit"]:
        logger.warning(
            f"No policy kept cost_limit={spec.cost_limit:g}: the delivered one has a mean cost of "
            f"{delivery['eval_cost']:.5g}. Do not deploy it."
        )
