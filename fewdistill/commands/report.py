from pathlib import Path


def report(run: Path, /) -> None:
    """Rebuild report.html.

        fewdistill report runs/photos

    Args:
        run: A run's or a comparison's folder.
    """
    from fewdistill.reporting import write_report

    print(f"The report is {write_report(run)}.")
