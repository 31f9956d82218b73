"""The hash of user code changes with anything that the code can read, and with nothing else."""

import sys
import threading
import types

import pytest
import zoo
from torch import nn

from bioattn.models.code_hash import hash_code

PREAMBLE = "import dataclasses, functools, os, types\nimport numpy as np, pandas as pd, torch\n"
TEMPLATES = {
    "constant": "def target(x): return x * VALUE",
    "nested function": "def target(x): return (lambda: VALUE)()",
    "global": "scale = VALUE\ndef target(x): return x * scale",
    "default": "def target(x, scale=VALUE): return x * scale",
    "keyword default": "def target(x, *, scale=VALUE): return x * scale",
    "closure": "target = (lambda scale: lambda x: x * scale)(VALUE)",
    "helper": "def helper(): return VALUE\ndef target(x): return helper()",
    "memoized helper": "@functools.cache\ndef helper(): return VALUE\ndef target(x): return helper()",
    "decorated": "@torch.no_grad()\ndef target(x): return x * VALUE",
    "partial": "target = functools.partial(torch.mul, other=VALUE)",
    "function attribute": "def target(x): return target.scale\ntarget.scale = VALUE",
    "nested dict": "config = {'a': [{'b': VALUE}]}\ndef target(x): return config",
    "namespace": "config = types.SimpleNamespace(a=VALUE)\ndef target(x): return config.a",
    "long array": "mask = np.ones(9999)\nmask[5000] = VALUE\ndef target(x): return mask",
    "numpy scalar": "scale = np.float32(VALUE)\ndef target(x): return scale",
    "tensor": "mask = torch.full((3,), VALUE).bfloat16()\ndef target(x): return mask",
    "data frame": "table = pd.DataFrame({'a': ['x'], 'b': [VALUE]})\ndef target(x): return table",
    "class attribute": "class Base: scale = VALUE\nclass Rule(Base): pass\ntarget = Rule()",
    "property": "class Rule:\n @property\n def scale(self): return VALUE\ntarget = Rule()",
    "static method": "class Rule:\n @staticmethod\n def get(): return VALUE\ntarget = Rule()",
    "slots": "class Rule: __slots__ = ('a',)\ntarget = Rule()\ntarget.a = VALUE",
    "hidden state": "class Rule:\n def __getstate__(self): return {}\ntarget = Rule()\ntarget.a = VALUE",
    "dataclass default": "@dataclasses.dataclass\nclass target: scale: float = VALUE",
    "bound method": "class Rule:\n def get(self): pass\nrule = Rule()\nrule.a = VALUE\ntarget = rule.get",
    "module list": "target = torch.nn.ReLU()\ntarget.silenced = [VALUE]",
    "module hook": "target = torch.nn.ReLU()\ntarget.register_forward_hook(lambda m, i, o: o * VALUE)",
}


def build_target(template, value, prefix=""):
    module = types.ModuleType("user_code")
    exec(PREAMBLE + prefix + template.replace("VALUE", repr(value)), vars(module))
    return module.target


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_hash_code_follows_value(template):
    original = hash_code(build_target(template, 0.5))
    assert not original.unhashable
    assert hash_code(build_target(template, 0.5, prefix="# A comment.\nunused = 3\n")) == original
    assert hash_code(build_target(template, 0.25)).content_hash != original.content_hash


@pytest.mark.parametrize("statement", ["import settings_module", "from settings_module import scale"])
@pytest.mark.parametrize(
    "template", ["{}\ndef target(): return settings_module, scale", "def target():\n {}"]
)
def test_hash_code_follows_imported_user_module(monkeypatch, statement, template):
    module = types.ModuleType("settings_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    content_hashes = set()
    for module.scale in (1, 2):
        content_hashes.add(hash_code(build_target(template.format(statement), None)).content_hash)
    assert len(content_hashes) == 2


def test_hash_code_follows_named_file_and_environment_variable(tmp_path, monkeypatch):
    path = tmp_path / "mask.txt"
    path.write_text("1")
    target = build_target("def target(): return open(VALUE), os.getenv('LESION_SIZE')", str(path))
    hashes = [hash_code(target)]
    path.write_text("14")
    hashes.append(hash_code(target))
    monkeypatch.setenv("LESION_SIZE", "3")
    hashes.append(hash_code(target))
    assert len({code.cache_key for code in hashes}) == 3
    assert len({code.portable_key for code in hashes}) == 1


def test_hash_code_follows_patched_library_class(monkeypatch):
    layer = nn.ReLU()
    original = hash_code(layer)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.clamp(0, 6))
    assert (original.has_user_code, hash_code(layer).has_user_code) == (False, True)


@pytest.mark.parametrize(
    "source",
    ["values = (x for x in [1])\ndef target(): return next(values)", "def target(): return globals()"],
)
def test_hash_code_never_repeats_key_for_unhashable_code(source):
    target = build_target(source, None)
    assert hash_code(target).unhashable
    assert hash_code(target).cache_key != hash_code(target).cache_key


def test_hash_code_ignores_training_mode_and_locks():
    model = zoo.Residual()
    model.lock = threading.Lock()
    assert hash_code(model.train()) == hash_code(model.eval())


def test_hash_code_follows_joined_path_and_survives_moved_project(tmp_path):
    template = "import pathlib\nroot = pathlib.Path(VALUE)\ndef target(): return root / 'params' / 'cap.txt'"
    hashes = []
    for directory, text in (("first", "1"), ("first", "20"), ("second", "20")):
        (tmp_path / directory / "params").mkdir(parents=True, exist_ok=True)
        (tmp_path / directory / "params" / "cap.txt").write_text(text)
        hashes.append(hash_code(build_target(template, str(tmp_path / directory))))
    assert len({code.cache_key for code in hashes}) == 3
    assert len({code.portable_key for code in hashes}) == 1


def test_hash_code_reads_user_file_named_like_library():
    prefix = "__name__, __file__ = 'kernels', '/project/kernels.py'\n"
    assert (
        len({hash_code(build_target(TEMPLATES["global"], value, prefix)).cache_key for value in (1, 2)}) == 2
    )


def test_backbone_hash_ignores_list_that_hook_appends_to():
    backbone, activations = zoo.chain(), []
    backbone.model[1].register_forward_hook(lambda module, inputs, output: activations.append(output))
    assert backbone.hash_state() == backbone.hash_state()
