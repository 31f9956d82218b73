"""Execute the notebooks, each in a new kernel, and print their run times.

python notebooks/run.py [--save] [--cold] [NOTEBOOK ...]
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
PROGRESS_BAR = re.compile(r"\d%\||\x1b\[A")


def remove_live_outputs(notebook: nbformat.NotebookNode) -> None:
    """Remove widget state and progress bars, which need a kernel. Each explorer keeps its static image."""
    notebook.metadata.pop("widgets", None)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET_MIME_TYPE, None)
            if "text" in output:
                lines = output.text.split("\n")
                output.text = "".join(
                    f"{line}\n" for line in lines if line.strip() and not PROGRESS_BAR.search(line)
                )
        cell.outputs = [output for output in cell.outputs if output.get("text") != ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb"))
    )
    parser.add_argument("--save", action="store_true", help="write the outputs into the notebooks")
    parser.add_argument("--cold", action="store_true", help="start each from an empty cache")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | (
                {"BIOATTN_CACHE": str(Path(directory, "cache"))} if arguments.cold else {}
            )
            NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(
                cwd=directory, env=environment
            )
        print(f"{path.name:44}{time.perf_counter() - start:5.0f} s", flush=True)
        if arguments.save:
            remove_live_outputs(notebook)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
