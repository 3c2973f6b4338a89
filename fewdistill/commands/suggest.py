from pathlib import Path

from fewdistill_core.system import for_shell


def suggest(model: Path, images: Path, count: int, out: Path, device: str = "auto") -> None:
    """Pick the unlabelled images that are most worth labelling.

        fewdistill suggest --model runs/photos --images more_photos --count 30 --out to_label

    Args:
        model: A run's or a student's folder.
        images: A folder of images without labels.
        count: How many to pick.
        out: The folder for suggest.csv and suggest.html.
        device: auto, cpu, cuda or cuda:N.
    """
    from fewdistill.curating import suggesting

    picks, table = (
        suggesting.suggest(model, images, count, out=out, device=device),
        for_shell(out / "suggest.csv"),
    )
    print(f"The {len(picks)} images to label are shown in {out / 'suggest.html'}.")
    print(f"Fill in the label column of {table}, and give it to `fewdistill run` as --labels {table}")
