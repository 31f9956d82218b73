"""The manual matches the code. Tests that take minutes are marked `manual`, and have their own CI step."""

import copy
import doctest
import importlib
import inspect
import os
import re
import shlex
import shutil
from pathlib import Path

import miniature
import nbformat
import pytest

import bioattn
from bioattn.cli.parser import parse_arguments

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("figures/*.md")])
}
NOTEBOOKS = {
    f"notebooks/{path.name}": nbformat.read(path, as_version=4)
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
}
MODULES_WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in sorted(ROOT.glob("bioattn/**/*.py"))
    if ">>> " in file.read_text("utf-8")
]
VARIADIC_CALLABLES = {
    "select_condition",  # a display's factors
    "Inserted.forward",  # whatever the user's layer takes
}


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if find_code_blocks(text, "python")])
def test_page_examples_run_in_order(page, pictures, tmp_path, monkeypatch):
    shutil.copytree(pictures, tmp_path / "photos", ignore=shutil.ignore_patterns("??.png"))
    shutil.copytree(ROOT / "figures" / "results", tmp_path / "figures" / "results")
    monkeypatch.chdir(tmp_path)
    miniature.shrink_defaults(monkeypatch)
    names = {"__name__": "example"}
    for example in find_code_blocks(PAGES[page], "python"):
        exec(miniature.shrink_code(example), names)
    if "detection" in getattr(names.get("result"), "children", {}):
        assert names["result"]["detection"]["score"].notnull().any()


@pytest.mark.manual
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook_runs_in_kernel(name, tmp_path):
    import nbclient

    notebook = copy.deepcopy(NOTEBOOKS[name])
    for cell in notebook.cells:
        cell.source = miniature.shrink_code(cell.source)
    start = nbformat.v4.new_code_cell(
        "import miniature, pytest; miniature.shrink_defaults(pytest.MonkeyPatch())"
    )
    notebook.cells.insert(0, start)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    nbclient.NotebookClient(notebook).execute(cwd=str(tmp_path), env=environment)
    assert count_images(notebook) >= count_images(NOTEBOOKS[name])


def count_images(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.manual
@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_doctests_pass(module):
    failure_count, example_count = doctest.testmod(importlib.import_module(module))
    assert example_count > failure_count == 0


def test_parser_accepts_every_documented_command():
    script = "".join(block for text in PAGES.values() for block in find_code_blocks(text, "sh"))
    commands = re.findall(r"(?:^bioattn |python -m bioattn\.)(.*)", script, re.MULTILINE)
    command_names = {
        parse_arguments(shlex.split(command, comments=True))[0]
        for command in commands
        if "--config" not in command
    }
    assert command_names >= {"sweep", "train", "figures", "export"}


def test_workflow_runs_readme_test_commands():
    commands = re.findall(r"run: (.*)", (ROOT / ".github/workflows/tests.yml").read_text("utf-8"))
    assert len(commands) == 2
    assert set(commands) <= set(PAGES["README.md"].splitlines())


def test_reference_lists_every_public_name():
    text = PAGES["docs/reference.md"] + PAGES["docs/by-hand.md"]
    names = [*bioattn.__all__, *bioattn.plots.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


def iter_public_callables():
    """Yield each public function and class, and the public methods that bioattn defines for them."""
    for package in (bioattn, bioattn.plots, bioattn.nn):
        for name in package.__all__:
            public_object = getattr(package, name)
            if inspect.isfunction(public_object) or (
                inspect.isclass(public_object) and not issubclass(public_object, Exception)
            ):
                yield name, public_object
            if inspect.isclass(public_object):
                for member, method in inspect.getmembers(
                    public_object, lambda value: inspect.isroutine(value) and callable(value)
                ):
                    if not member.startswith("_") and getattr(method, "__module__", "").startswith("bioattn"):
                        yield f"{name}.{member}", method


def iter_docstring_faults(name, function):
    text, signature = inspect.getdoc(function) or "", inspect.signature(function)
    section = re.search(r"^Args:\n((?: .*\n?)*)", text, re.MULTILINE)
    documented_names = re.findall(r"^    \**(\w+):", section[1] if section else "", re.MULTILINE)
    if not text:
        yield "no docstring"
    for parameter in signature.parameters.values():
        if parameter.name not in ("self", *documented_names):
            yield f"{parameter.name} is not under Args:"
        if parameter.kind is parameter.VAR_KEYWORD and name not in VARIADIC_CALLABLES:
            yield f"**{parameter.name} hides its parameters"
    has_return_value = not inspect.isclass(function) and signature.return_annotation not in (None, "None")
    if has_return_value and not re.search(r"^(Returns|Yields):", text, re.MULTILINE):
        yield "no Returns:"


def test_public_docstrings_document_parameters_and_returns():
    faults = [
        f"{name}: {fault}"
        for name, public_object in iter_public_callables()
        for fault in iter_docstring_faults(name, public_object)
    ]
    assert not faults, "\n".join(faults)


def test_relative_links_resolve():
    prose = {name: "\n".join(cell.source for cell in notebook.cells) for name, notebook in NOTEBOOKS.items()}
    for page, text in (PAGES | prose).items():
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):\s\"]+)\)", text)):
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page, path, anchor)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_saved_notebook_is_one_clean_run_of_public_api(name):
    code = [cell for cell in NOTEBOOKS[name].cells if cell.cell_type == "code"]
    assert code[0].source.startswith("DATA = ")
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert count_images(NOTEBOOKS[name])
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)
    used_names = re.findall(r"\bbioattn\.(\w+)", "\n".join(cell.source for cell in code))
    assert set(used_names) <= set(bioattn.__all__)
    assert (ROOT / name).stat().st_size < 800_000


def test_changelog_and_citation_have_package_version():
    assert re.search(r"^## (\S+)", PAGES["CHANGELOG.md"], re.MULTILINE)[1] == bioattn.__version__
    assert f"\nversion: {bioattn.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
