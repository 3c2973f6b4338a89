def settings() -> None:
    """List every setting, with its meaning and default."""
    from fewdistill.settings.schema import describe

    print(describe())
