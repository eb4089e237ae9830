"""Everything that bardist uses of TabPFN is listed in `_internals.py`, and checked at import."""

import ast
import dataclasses
import inspect
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tabpfn
import torch

import bardist
import bardist.tabpfn as drop_in
from bardist.tabpfn import _internals
from tables import (
    UPSTREAM_CLASSES,
)

PACKAGE = Path(bardist.__file__).parent
SOURCES = {
    path: ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.name != "_internals.py"
}


def find_defined_members(tree):
    """The methods, fields and attributes that the classes of a module define."""
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in cls.body:
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.AnnAssign):
                yield node.target.id
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def find_used_names(tree):
    """Attributes of anything but a module, and strings that could name one."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
    modules = {alias.asname or alias.name for node in imports for alias in node.names}
    modules |= {path.stem for path in SOURCES}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node).split(".")[0] not in modules:
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "_" in node.value:
            yield node.value


@pytest.fixture(scope="module")
def unlisted_names():
    """The members of TabPFN's classes that are neither listed, public, nor anyone else's too."""
    sources = Path(tabpfn.__file__).parent.rglob("*.py")
    trees = (ast.parse(path.read_text("utf-8")) for path in sources)
    names = {name for tree in trees for name in find_defined_members(tree) if name[:2] != "__"}
    for methods in (*_internals.HOOKS.values(), *_internals.METHODS.values()):
        names -= set(methods)
    names -= set(" ".join(_internals.NAMES.values()).split())
    for cls in UPSTREAM_CLASSES.values():
        methods = (name for name, _ in inspect.getmembers(cls, inspect.isroutine))
        names -= {name for name in methods if name[0] != "_"}
        names -= {*cls().get_params(), *inspect.signature(cls.fit).parameters}
    others = [torch.Tensor, torch.device, np.ndarray, dict, list, Path, zipfile.ZipFile]
    others += [inspect.Parameter, inspect.Signature, drop_in.PredictionScaling.AUTO]
    others += [
        drop_in._readout.Readout,
        drop_in._members.MemberGrid,
        drop_in._holdout.Fold,
        drop_in._holdout.ValueWeight,
        bardist.Bars([0.0], [0, 1]),
    ]
    return names.difference(*map(dir, others))


def test_only_one_module_imports_tabpfn():
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                modules = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                assert "tabpfn" not in {module.split(".")[0] for module in modules}, path


def test_every_member_that_is_used_is_listed(unlisted_names):
    for path, tree in SOURCES.items():
        if path.parent.name == "tabpfn":
            assert not unlisted_names.intersection(find_used_names(tree)), path


@pytest.mark.parametrize(
    "code",
    [
        "self.y_train_max_",
        "self._readout()",
        "self.executor_.ensemble_members",
        "self.inference_config_.REGRESSION_READOUT",
        "getattr(self, 'label_encoder_')",
    ],
)
def test_unlisted_member_is_detected(code, unlisted_names):
    assert len(unlisted_names.intersection(find_used_names(ast.parse(code)))) == 1


def test_every_function_is_listed():
    functions = set(filter(inspect.isfunction, map(vars(_internals).get, _internals.__all__)))
    assert functions == {*_internals.FUNCTIONS, tabpfn.display_debug_info}  # which we only export


def test_no_default_hides_a_missing_attribute():
    for path, tree in SOURCES.items():
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        defaults = [c for c in calls if ast.unparse(c.func) == "getattr" and len(c.args) == 3]
        assert path.parent.name != "tabpfn" or not defaults, path


@pytest.mark.parametrize(("cls", "upstream"), UPSTREAM_CLASSES.items())
def test_every_overridden_hook_is_listed_and_still_called(cls, upstream):
    private = (name for name in vars(upstream) if name.startswith("_") and not name.endswith("__"))
    overridden = {name for name in private if getattr(cls, name) is not getattr(upstream, name)}
    assert overridden == set(_internals.HOOKS[upstream])
    for name in overridden:
        assert f".{name}(" in inspect.getsource(upstream), f"TabPFN no longer calls {name}"


def reimport_internals():
    runpy.run_path(_internals.__file__)


@pytest.mark.parametrize("replacement", [None, lambda self, y: None])
@pytest.mark.parametrize("name", ["_compute_downsample_correction", "_truncate_above"])
def test_import_fails_for_changed_method(name, replacement, monkeypatch):
    monkeypatch.setattr(tabpfn.TabPFNRegressor, name, replacement)
    with pytest.raises(ImportError, match=rf"TabPFNRegressor\.{name}"):
        reimport_internals()


def test_import_fails_for_changed_function(monkeypatch):
    def transform_columns(X, model):
        pass

    monkeypatch.setattr(tabpfn.base, "transform_columns", transform_columns)
    with pytest.raises(ImportError, match="transform_columns takes"):
        reimport_internals()


def test_import_fails_for_renamed_attribute(monkeypatch):
    renamed = dataclasses.make_dataclass("Renamed", ["estimator_id", "negate", "target_transform"])
    renamed.__module__ = "tabpfn.preprocessing"
    monkeypatch.setattr(tabpfn.preprocessing, "RegressorEnsembleConfig", renamed)
    with pytest.raises(ImportError, match="has no flip_target\\."):
        reimport_internals()


@pytest.mark.parametrize("release", ["9.2.0", "10.4.9", "10.6.0", "10.50.0", "11.5.0"])
def test_only_the_tested_minor_release_is_accepted(release, monkeypatch):
    monkeypatch.setattr(tabpfn, "__version__", "10.5.3")
    reimport_internals()
    monkeypatch.setattr(tabpfn, "__version__", release)
    with pytest.raises(ImportError, match=rf"tabpfn {release}.*tabpfn==10\.5\.\*"):
        reimport_internals()
