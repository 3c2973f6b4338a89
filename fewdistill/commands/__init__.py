"""A file per command. Its function's signature gives its flags, and its docstring the help.

Each imports PyTorch only when it is called, so that `--help` answers at once.
"""

from collections.abc import Callable

from fewdistill.commands import (
    audit,
    compare,
    config,
    embed,
    evaluate,
    export,
    fetch,
    predict,
    report,
    run,
    settings,
    stage,
    status,
    submit,
    suggest,
)

COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command
    for command in (
        *(run.run, predict.predict, export.export, evaluate.evaluate, audit.audit, suggest.suggest),
        *(compare.compare, report.report),
        *(submit.submit, status.status, fetch.fetch, settings.settings, config.config),
        *(embed.embed, stage.fit, stage.validate, stage.test),
    )
}
