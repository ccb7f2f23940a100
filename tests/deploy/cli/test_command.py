import re

import pytest
import typer
from typer.testing import CliRunner

from baton.deploy.cli.app import app


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_at_80_columns_has_every_flag_whole(name):
    shown = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
    options = [each for each in typer.main.get_command(app).commands[name].params if not each.hidden]
    flags = {flag for each in options for flag in each.opts + each.secondary_opts if flag.startswith("-")}
    assert flags <= set(re.findall(r"-[\w-]+", shown))
    assert max(map(len, shown.splitlines())) <= 80
