"""The engine against dense algebra and finite differences, for every term and family."""

import catalogue
import numpy as np
import pytest
from scipy import linalg

from nestlap.assembly import assemble
from nestlap.inference.laplace import laplace
from nestlap.inference.problem import Prior
from nestlap.inference.propagation import propagate
from nestlap.model import Model


def build(term, family, maximum_likelihood=False, solver="builtin"):
    formula, options = catalogue.arguments(term, family)
    model = Model(
        formula, catalogue.frame(), maximum_likelihood=maximum_likelihood, scope={"W": catalogue.W}, **options
    )
    values = np.array(
        [parameter.prior.value(parameter.prior.locate(parameter.start) + 0.1) for parameter in model.parameters]
    )
    return assemble(model, solver, maximum_likelihood).problem, values


def dense_laplace(problem, values):
    """The evidence, the mode and the covariance, in a dense basis of the nodes that meet the constraints."""
    precision = np.zeros((problem.size, problem.size))
    precision[problem.rows, problem.columns] = precision[problem.columns, problem.rows] = Prior(problem, values).entries
    basis = linalg.null_space(problem.constraints.T) if problem.constraints.size else np.eye(problem.size)
    Q, A, family = basis.T @ precision @ basis, problem.design.tocsr() @ basis, values[problem.family_values]
    x = np.zeros(len(Q))
    for _ in range(500):
        kernel, slope, second = problem.likelihood.derivatives(problem.offset + A @ x, family, 2)
        step = np.linalg.solve(Q + (A.T * np.abs(second)) @ A, A.T @ slope - Q @ x)
        if np.abs(A @ step).max() < 1e-11:
            break
        x += step / max(1.0, 2 * np.abs(A @ step).max())
    H = Q - (A.T * second) @ A
    height = kernel.sum() + problem.likelihood.constant(family).sum() - 0.5 * x @ Q @ x
    return (
        height + 0.5 * (np.linalg.slogdet(Q)[1] - np.linalg.slogdet(H)[1]),
        basis @ x,
        basis @ np.linalg.solve(H, basis.T),
    )


def differences(function, at):
    steps = np.diag(1e-5 * np.maximum(np.abs(at), 0.1))
    return np.array([(function(at + step) - function(at - step)) / (2 * step.max()) for step in steps])


@pytest.mark.parametrize("solver", ["builtin", "cholmod"])
@pytest.mark.parametrize(("term", "family"), catalogue.CASES)
def test_laplace_equals_its_dense_twin(term, family, solver):
    if solver == "cholmod":
        pytest.importorskip("sksparse")
    problem, values = build(term, family, solver=solver)
    found = laplace(Prior(problem, values), tolerance=1e-16)
    evidence, mode, covariance = dense_laplace(problem, values)
    A = problem.design.tocsr().toarray()
    assert found.log_evidence == pytest.approx(evidence, abs=1e-6)
    np.testing.assert_allclose(found.centre, mode, atol=1e-6)
    variances = found.covariance.variances(problem.design, fitted=True)
    np.testing.assert_allclose(variances, np.diag(A @ covariance @ A.T), rtol=1e-6)
    expected = differences(lambda at: laplace(Prior(problem, at), found.centre, tolerance=1e-16).log_evidence, values)
    np.testing.assert_allclose(found.gradient, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("term", "family"), catalogue.CASES)
def test_gradient_of_the_likelihood_that_holds_the_coefficients(term, family):
    problem, values = build(term, family, maximum_likelihood=True)
    tilted = problem.maximised[: 0 if problem.likelihood.quadratic else None]

    def evaluate(at):
        tilt = np.zeros(problem.size)
        tilt[tilted] = at[len(values) :]
        return laplace(Prior(problem, at[: len(values)]), tilt=tilt, tolerance=1e-16)

    at = np.append(values, np.full(len(tilted), 0.3))
    found = evaluate(at)
    gradient = np.append(found.gradient, (found.mean - found.centre)[tilted])
    np.testing.assert_allclose(gradient, differences(lambda at: evaluate(at).log_evidence, at), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("term", "family"), [case for case in catalogue.CASES if case[1] not in ("gaussian", "lognormal")]
)
def test_gradient_of_expectation_propagation(term, family):
    problem, values = build(term, family)
    found = propagate(Prior(problem, values), laplace(Prior(problem, values)).sites, 1e-9).approximation
    expected = differences(
        lambda at: propagate(Prior(problem, at), found.sites, 1e-6).approximation.log_evidence, values
    )
    np.testing.assert_allclose(found.gradient, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("term", ["icar", "type_iv", "slopes"])
def test_draws_have_the_constrained_covariance(term):
    problem, values = build(term, "poisson")
    draws = laplace(Prior(problem, values)).covariance.draw(np.random.default_rng(0), 40_000, problem.constraints)
    covariance = dense_laplace(problem, values)[2]
    scale = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    assert np.abs((np.cov(draws) - covariance) / scale).max() < 0.03
    assert np.abs(problem.constraints.T @ draws).max(initial=0) < 1e-8
