"""The flags and the help that come from the commands' signatures."""

import pytest
import yaml

from fewdistill.cli import main
from fewdistill.commands import COMMANDS
from fewdistill.settings.signatures import arguments_of
from lightning_modules import Teacher
from support.commands import finish, start


def test_help_lists_the_settings_with_an_example_and_imports_no_pytorch():
    output = finish(start("run", "--help", environment={"PYTHONPROFILEIMPORTTIME": "1"}))
    assert all(
        words in output for words in ("argparse", "--workers", "--reuse", "fewdistill run --data photos")
    )
    assert "torch" not in output


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_its_help(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    printed = "".join(capsys.readouterr().out.split())
    for flag, argument in arguments_of(COMMANDS[name]).items():
        assert argument.help and "".join(argument.help.split()) in printed, flag


def test_a_subclass_has_its_own_settings_and_those_that_it_hands_on():
    class Own(Teacher):
        def __init__(self, margin: float = 0.5, lr: float = 7.0, **settings):
            """
            Args:
                margin: How wide.
            """

    found = arguments_of(Own)
    assert found.keys() == {"margin", *arguments_of(Teacher)}
    assert (found["margin"].help, found["lr"].default, found["bag_size"].hint) == ("How wide.", 7, float)


def test_a_shipped_config_is_printed_and_another_name_lists_them(cli):
    assert yaml.safe_load(cli("config", "sweeps/meta_distiller.yaml").out)["metric"]["goal"] == "maximize"
    assert "recipes/quick.yaml" in cli("config", "../pyproject", status=1).err


def test_settings_are_listed_with_default_and_meaning(cli):
    assert "--teacher.bag_size 1.0\n    Draws per training image." in cli("settings").out
