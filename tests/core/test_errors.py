"""Messages name options as the caller would type them."""

import pytest

from bioattn._core.errors import format_option, is_command_line
from bioattn.cli.parser import main


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["fit_items"], "fit_items=", "--fit-items"),
        (["overwrite", True], "overwrite=True", "--overwrite"),
        (["task", "detection"], 'task="detection"', "--task detection"),
        (["batch", 1], "batch=1", "--batch 1"),
    ],
)
def test_format_option_follows_caller(arguments, keyword, flag):
    assert format_option(*arguments) == keyword
    token = is_command_line.set(True)
    try:
        assert format_option(*arguments) == flag
    finally:
        is_command_line.reset(token)


def test_main_names_flags_only_while_running(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", "--modality", "audio", "--fit-items", "1"])
    assert "--fit-items must be" in capsys.readouterr().err
    assert format_option("fit_items") == "fit_items="
