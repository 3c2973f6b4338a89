from fewdistill.settings.overrides import CONFIGS
from fewdistill_core.errors import bullets, require


def config(name: str, /) -> None:
    """Print a shipped config.

        fewdistill config sweeps/meta_distiller.yaml > sweep.yaml

    Args:
        name: Such as teacher.yaml, recipes/default.yaml or sweeps/meta_distiller.yaml.
    """
    shipped = {path.relative_to(CONFIGS).as_posix(): path for path in sorted(CONFIGS.rglob("*.yaml"))}
    wanted = name.removeprefix("configs/").removesuffix(".yaml") + ".yaml"
    require(wanted in shipped, f"No config called {name} is shipped. These are:{bullets(shipped)}")
    print(shipped[wanted].read_text("utf-8"), end="")
