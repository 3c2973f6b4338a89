import shlex
from pathlib import Path


def suggest(model: Path, images: Path, count: int, out: Path) -> None:
    """Pick the unlabelled images that are most worth labelling.

        fewdistill suggest --model runs/photos --images more_photos --count 30 --out to_label

    Args:
        model: A run's or a student's folder.
        images: A folder of images without labels.
        count: How many to pick.
        out: The folder for suggest.csv and suggest.html.
    """
    from fewdistill.curating import suggesting

    found, table = suggesting.suggest(model, images, count, out=out), shlex.quote(str(out / "suggest.csv"))
    print(f"The {len(found)} images to label are shown in {out / 'suggest.html'}.")
    print(f"Fill in the label column of {table}, and give it to `fewdistill run` as --labels {table}")
