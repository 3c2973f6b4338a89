from pathlib import Path


def status(run: Path, /) -> None:
    """Show what is done, running or failed.

        fewdistill status runs/photos

    Args:
        run: A run's folder.
    """
    from fewdistill.slurm.status import status_table

    print(status_table(run))
