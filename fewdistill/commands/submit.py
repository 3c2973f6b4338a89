from pathlib import Path
from typing import Annotated

from fewdistill.commands.resolving import RunFlags, resolved_run

ByStage = Annotated[list[str] | None, "[STAGE=]VALUE"]


def submit(
    out: Path,
    flags: RunFlags,
    partition: ByStage = None,
    account: ByStage = None,
    gpus: ByStage = None,
    cpus: ByStage = None,
    mem: ByStage = None,
    nodes: ByStage = None,
    time: ByStage = None,
    dry_run: bool = False,
) -> None:
    """Queue a run's missing stages as SLURM jobs.

        fewdistill submit --data photos --out runs/cluster --gpus 1 --time 30 --time meta_distiller=2:00:00

    Args:
        out: The run's folder, on a shared file system.
        flags: As for `run`.
        partition: Such as gpu.
        account: Such as lab.
        gpus: Per node, such as 1 or a100:2.
        cpus: Per task.
        mem: Such as 16G.
        nodes: How many.
        time: Such as 2:00:00.
        dry_run: Print the sbatch scripts, and write nothing.
    """
    given = {name: values or [] for name, values in locals().items() if name not in ("out", "flags", "dry_run")}
    run, typed = resolved_run(out, flags), [word for flag in flags for word in flag.as_typed()]
    from fewdistill.slurm import submit as slurm

    print(slurm.submit(run, given, typed, dry_run))
