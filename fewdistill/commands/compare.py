from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fewdistill.commands.resolving import RunFlags, import_training
from fewdistill.settings.flags import overrides_from


@dataclass
class Comparing:
    """
    Args:
        methods: Such as '[scratch, kd, ensemble]'; by default, all.
        seeds: How many seeds, counting up from --seed.
        per_class: One size or several, such as '[100, 200]'.
    """

    methods: list[str] | None = None
    seeds: int = 1
    per_class: list[int] | None = None


def compare(out: Path, flags: Annotated[RunFlags, Comparing]) -> None:
    """Run several methods on identical splits.

        fewdistill compare --data photos --recipe quick --out runs/methods --methods '[scratch, ensemble]'

    Args:
        out: The comparison's folder.
        flags: As for `run`. --variants.METHOD.SECTION.KEY VALUE holds for one method alone.
    """
    overrides = overrides_from(flags)
    import_training()
    from fewdistill.comparing import comparison
    from fewdistill.comparing.plan import Plan

    print(comparison.compare(Plan.resolve(out, overrides)))
