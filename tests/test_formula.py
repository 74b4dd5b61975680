"""The grammar of formulas."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nestlap.errors import ModelError, ModelWarning
from nestlap.formula import latent_specs, parse
from nestlap.model import Model
from nestlap.terms.areal import spatial_car, spatial_icar
from nestlap.terms.gp import spatial_gp
from nestlap.terms.grouped import Grouped
from nestlap.terms.interaction import spatiotemporal
from nestlap.terms.temporal import smooth, temporal_ou, temporal_rw1

W = {0: [1], 1: [2], 2: [3]}
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"y": RNG.normal(size=24), "x": RNG.random(24), "t": np.arange(24) // 4, "g": np.arange(24) % 4})


def specs(text, spatial=None):
    scope = {"W": W, "graphs": {"a": W}, "knots": 8}
    return latent_specs(parse(f"y ~ {text}").latent, scope, spatial=spatial, temporal=None, latent=None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1|g)", [Grouped(("g",))]),
        ("x+(0+x||`my g`)", [Grouped(("my g",), "0 + x", False)]),
        ("(1 | a/b/c)", [Grouped(("a",)), Grouped(("a", "b")), Grouped(("a", "b", "c"))]),
        ("(x | a:b) - 1", [Grouped(("a", "b"), "x")]),
        ("rw1(t, cyclic=True, period=12)", [temporal_rw1("t", cyclic=True, period=12)]),
        ("ou(`a b`, group_var='id')", [temporal_ou("a b", "id")]),
        ("z:rw1(t) + rw1(t):log(z)", [temporal_rw1("t", by="z"), temporal_rw1("t", by="log(z)")]),
        ("gp(x, y, nu=1.5) + gp([u, v])", [spatial_gp(["x", "y"], nu=1.5), spatial_gp(["u", "v"])]),
        ("s + s(s, k=knots)", [smooth("s", k=8)]),
        ("icar(W, graphs['a'])", [spatial_icar("W", W)]),
        ("rw1(t):icar(r, W)", [spatiotemporal(spatial_icar("r", W), temporal_rw1("t"))]),
    ],
)
def test_latent_terms_call_their_constructors(text, expected):
    assert list(specs(text)) == expected


def test_tulpas_spelling():
    assert specs("x + spatial(r)", {"type": "car_proper", "adjacency": W}) == (spatial_car("r", W),)
    with pytest.raises(ModelError, match="needs the column of regions"):
        specs("x", {"type": "icar", "adjacency": W})


def test_offsets_add_and_a_dot_is_the_unused_columns():
    model = Model("y ~ . + offset(t) + offset(-t / 2) + (1 | g)", ROWS)
    assert model.fixed.names == ["Intercept", "x"]
    np.testing.assert_allclose(model.user_offset, ROWS.t / 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x + t", "no response"),
        ("y ~ x +", "ends where a term should be"),
        ("y / t ~ x", r"inside I\(\)"),
        ("y ~ x + 1 | g", "in brackets"),
        ("y ~ (1 | g", "do not match"),
        ("y ~ (1 | log(g))", "must be columns"),
        ("y ~ x - offset(t)", "cannot be subtracted"),
        ("y ~ x * rw1(t)", r"z:rw1\(t\)"),
        ("y ~ (rw1(t) | g)", "group_var="),
        ("y ~ rw1(t, cyclik=True)", "Did you mean 'cyclic'"),
        ("y ~ rw1(log(t))", "must be the name of a column"),
        ("y ~ icar(g)", "adjacency"),
        ("y ~ icar(g, V)", "'V' is not defined"),
        ("y ~ rw1(t) + rw1(t)", "two terms named"),
        ("y ~ (x | g) + (t | g)", r"\(0 \+ t \| g\)"),
        ("y ~ " + "(" * 40 + "x" + ")" * 40, "nested brackets"),
        ("y ~ " + "*".join(f"x{i}" for i in range(40)), "terms to expand"),
        ("y ~ (x + t)**99", "terms to expand"),
        ("y ~ " + "x + " * 6000 + "x", "characters"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_formulas_name_their_cause(text, message):
    with pytest.raises(ModelError, match=message):
        Model(text, ROWS)


PIECES = [
    *"xtgy10+-*/:|()~,`'.^{}[]% \\\n",
    "**",
    "9",
    "(1|g)",
    "rw1(",
    "s(",
    "I(",
    "C(",
    "offset(",
    "log(",
    "by=",
    "np.",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.text(max_size=12) | TEXTS.map("y ~ {}".format) | TEXTS.map("y ~ I({})".format) | TEXTS.map("{} ~ x".format))
def test_any_text_gives_a_model_or_a_model_error(text):
    with warnings.catch_warnings(action="ignore", category=ModelWarning), contextlib.suppress(ModelError):
        model = Model(text, ROWS)
        assert np.isfinite(model.offset).all()
        assert model.parameters
