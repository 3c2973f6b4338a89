from json import dumps
from pathlib import Path


def evaluate(model: Path, data: str, against: Path | None = None, json: bool = False) -> None:
    """Score a stored student on new labelled images.

        fewdistill evaluate --model runs/next --data new_photos --against runs/photos

    Args:
        model: A run's or a student's folder.
        data: A folder of class folders, or a CSV manifest. Images that a model learnt from are left out.
        against: Another model, to compare it with on the same images.
        json: Print JSON, whose "accuracy" runs from 0 to 1.
    """
    from fewdistill.curating import evaluating

    found = evaluating.evaluate(model, data, against=against)
    print(dumps(found.metrics, indent=1) if json else found)
