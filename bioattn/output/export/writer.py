"""Write a sweep's table of trials and its methods text to a directory."""

import codecs
import gzip
import io
import os
from pathlib import Path

from bioattn._core.output_manifest import OUTPUT_FILE_NAMES
from bioattn.analysis.results import Result, find_task
from bioattn.output.directory import IDENTITY_ATTRIBUTES, OutputDirectory
from bioattn.output.export.methods_text import describe_methods
from bioattn.output.export.trials import has_non_ascii_text, iter_trial_tables
from bioattn.output.serialization import PathLike, format_csv, validate_path
from bioattn.output.sweeps import load_result

TRIALS_FILE, METHODS_FILE = OUTPUT_FILE_NAMES["export"]


def export_result(result: Result | PathLike, out: PathLike, *, overwrite: bool = False) -> list[Path]:
    """Write a sweep's `tabulate_trials` as trials.csv.gz, and its `describe_methods` as methods.md.

    A file that you have edited is never replaced.

    Args:
        result: A sweep's result or one task of it, or their directory or file.
        out: The output directory, which is created if it does not exist.
        overwrite: Whether to replace the export of another result. The default is False.

    Returns:
        The two paths.
    """
    if isinstance(result, str | os.PathLike):
        result = load_result(result)
    path, attrs, tables = validate_path("out", out), find_task(result).attrs, iter_trial_tables(result)
    files = {METHODS_FILE: describe_methods(result).encode()}

    def matches_saved() -> bool:
        return all((path / name).read_bytes() == files[name] for name in files if (path / name).exists())

    identity = {name: attrs[name] for name in IDENTITY_ATTRIBUTES if name in attrs}
    directory = OutputDirectory(path, "export", identity, overwrite, matches_saved)
    directory.check()
    with gzip.GzipFile(fileobj=(buffer := io.BytesIO()), mode="wb", compresslevel=4, mtime=0) as stream:
        if has_non_ascii_text(result):  # for Excel, as in `serialize_table`
            stream.write(codecs.BOM_UTF8)
        for index, table in enumerate(tables):
            stream.write(format_csv(table, header=index == 0).encode())
    files[TRIALS_FILE] = buffer.getvalue()
    directory.write(files)
    return [path / TRIALS_FILE, path / METHODS_FILE]
