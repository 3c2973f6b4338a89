from pathlib import Path

from fewdistill.commands.resolving import RunFlags, resolved_run
from fewdistill_core.errors import require


def embed(out: Path, flags: RunFlags) -> None:
    """Show the external network each image that it has not seen, and fit its classifier.

        fewdistill embed --data photos --out runs/photos

    Args:
        out: The run's folder.
        flags: As for `run`. Those of --trainer hold for this job alone.
    """
    run = resolved_run(out, flags)
    from fewdistill.runs.jobs import EMBEDDINGS
    from fewdistill.training import embedding
    from fewdistill.training.pipeline import check

    require(run.uses_embeddings, "This run learns from no external network's embeddings, so it needs none.")
    trainer, data = run.own_trainer_settings(), check(run)[0]
    run.save(data)
    embedding.embed(run, data, trainer)
    accuracy = run.artifact(EMBEDDINGS).manifest["metrics"]["held_out_balanced_accuracy"]
    print(f"The embeddings are in {run.home(EMBEDDINGS)}; their classifier is {accuracy:.1%} right held out.")
