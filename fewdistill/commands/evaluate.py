from json import dumps
from pathlib import Path

from fewdistill.commands.resolving import columns_in
from fewdistill.settings.flags import Flag


def evaluate(
    model: Path,
    data: str,
    flags: list[Flag],
    against: Path | None = None,
    json: bool = False,
    device: str = "auto",
) -> None:
    """Score a stored student on new labelled images.

        fewdistill evaluate --model runs/next --data new_photos --against runs/photos

    Args:
        model: A run's or a student's folder.
        data: A folder of class folders, or a CSV manifest. Images that a model learnt from are left out.
        flags: --data.label_column and --data.group_column, as in `run`.
        against: Another model, to compare it with on the same images.
        json: Print JSON, whose "accuracy" runs from 0 to 1.
        device: auto, cpu, cuda or cuda:N.
    """
    columns = columns_in(flags)
    from fewdistill.curating import evaluating

    evaluation = evaluating.evaluate(model, data, against=against, device=device, **columns)
    print(dumps(evaluation.metrics, indent=1) if json else evaluation)
