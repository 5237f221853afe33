"""Every public callable has a valid numpydoc docstring, whose examples run."""

import doctest
import functools
import inspect
import re
from pathlib import Path

import pandas as pd
import pytest
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import validate

import bayesimp as bi
from bayesimp.sklearn import BayesianImputer

# An extended summary and a See Also section are optional.
OPTIONAL_CHECKS = {"ES01", "SA01"}
# Users never call these constructors, so their parameters are not documented.
RESULT_CLASSES = (bi.Exploration, bi.Fit, bi.Pooled, bi.ShiftedFit, bi.Study, bi.TippingPoint)


def iter_public_objects():
    yield "BayesianImputer", BayesianImputer
    for name in ("fit", "transform", "draw_imputations"):  # the others are scikit-learn's
        yield f"BayesianImputer.{name}", getattr(BayesianImputer, name)
    for name in bi.__all__:
        value = getattr(bi, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        elif inspect.isfunction(value):
            yield name, value
        elif not issubclass(value, Exception):
            yield name, value
            yield from iter_public_members(value)


def iter_public_members(cls):
    for name, member in inspect.getmembers(cls):
        if isinstance(member, functools.cached_property):
            member = member.func
        elif isinstance(member, property):
            member = member.fget
        if inspect.isfunction(member) and not name.startswith("_"):
            yield member.__qualname__, member


PUBLIC_OBJECTS = dict(iter_public_objects())


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_is_valid(name):
    value = PUBLIC_OBJECTS[name]
    ignored_checks = OPTIONAL_CHECKS | ({"PR01"} if value in RESULT_CLASSES else set())
    errors = validate(get_doc_object(value))["errors"]
    assert [error for error in errors if error[0] not in ignored_checks] == []


def test_the_api_reference_lists_every_public_name():
    text = (Path(__file__).parents[1] / "docs/reference/api.rst").read_text("utf-8")
    entries = re.findall(r"^   (?:sklearn\.)?([\w.]+)$", text, re.MULTILINE)
    # The members of the other classes are documented on their class's page.
    namespaces = ("", "Fit", "Model", "baselines", "datasets")
    names = {name.replace("BaseFit.", "Fit.") for name in PUBLIC_OBJECTS}
    expected = {name for name in names if name.rpartition(".")[0] in namespaces}
    expected |= set(bi.__all__) - set(namespaces)
    assert sorted(entries) == sorted(expected)


@pytest.fixture(scope="module")
def build_shared_model():
    """A replacement for `Model` under which examples with equal arguments share one fit."""
    model_class = bi.Model
    models = {}

    def build_model(formula, data, **options):
        key = repr((formula, pd.DataFrame(data).to_csv(), options))
        if key not in models:
            models[key] = model_class(formula, data, **options)
            models[key].fit = functools.cache(models[key].fit)
        return models[key]

    return build_model


@pytest.mark.slow
@pytest.mark.filterwarnings("error::bayesimp.ConvergenceWarning", "error::bayesimp.Notice")
@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_examples_run(name, build_shared_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(bi), "Model", build_shared_model)
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    examples = doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    results = runner.run(examples)
    assert results.attempted > 0
    assert results.failed == 0
