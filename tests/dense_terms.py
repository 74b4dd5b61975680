"""Dense views of any latent term, to hold against covariances built from its definition."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from nestlap.terms.protocol import Context


def context(frame, **options):
    """A context in which every row has a weight of one."""
    return Context(frame.reset_index(drop=True), np.ones(len(frame)), **options)


def dense(matrix):
    if sparse.issparse(matrix):
        return matrix.toarray()
    return matrix @ np.eye(matrix.shape[1]) if matrix.shape[1] else np.zeros(matrix.shape)


def dense_precision(term, values):
    lower = np.zeros((term.size, term.size))
    lower[term.pattern] = term.precision(np.asarray(values, float)).entries
    return lower + np.tril(lower, -1).T


def free_basis(term):
    """An orthonormal basis of the nodes' values that meet the constraints, with maximised nodes at zero."""
    held = np.eye(term.size)[term.maximised]
    if term.constraints is not None:
        held = np.vstack([held, term.constraints.matrix.toarray()])
    return linalg.null_space(held) if len(held) else np.eye(term.size)


def node_covariance(term, values):
    basis = free_basis(term)
    return basis @ np.linalg.solve(basis.T @ dense_precision(term, values) @ basis, basis.T)


def covariance(term, values, frame=None):
    """The prior covariance at the rows of `frame`, or at the fitted rows."""
    nodes = node_covariance(term, values)
    if frame is None:
        return dense(term.design) @ nodes @ dense(term.design).T
    extension = term.extend(frame.reset_index(drop=True))(np.asarray(values, float))
    design, root = dense(extension.design), dense(extension.root())
    assert_allclose(extension.variance, (root**2).sum(axis=1), rtol=1e-7, atol=1e-12)
    return design @ nodes @ design.T + root @ root.T


def check_term(term, values, frame=None):
    """Check the pattern, anchors, log-determinant and derivatives, and that the fitted `frame` replays the design."""
    values = np.asarray(values, float)
    rows, columns = term.pattern
    assert np.all(rows >= columns)
    assert len(set(zip(rows, columns, strict=True))) == len(rows)

    precision, matrix, basis = term.precision(values), dense_precision(term, values), free_basis(term)
    sign, log_det = np.linalg.slogdet(basis.T @ matrix @ basis)
    assert sign == 1
    assert_allclose(precision.log_det, log_det, rtol=1e-7, atol=1e-7)

    anchors = [] if term.constraints is None else term.constraints.anchors
    loose = np.setdiff1d(np.arange(term.size), np.concatenate([anchors, term.maximised]))
    spectrum = np.linalg.eigvalsh(matrix[np.ix_(loose, loose)])
    assert np.all(spectrum > 1e-14 * spectrum.max(initial=0))

    assert precision.d_entries.shape == (len(values), len(rows))
    for i, step in enumerate(1e-6 * np.diag(np.maximum(np.abs(values), 1e-2))):
        up, down = term.precision(values + step), term.precision(values - step)
        slope = (up.entries - down.entries) / (2 * step[i])
        assert_allclose(precision.d_entries[i], slope, rtol=1e-5, atol=1e-6 * np.abs(slope).max(initial=0) + 1e-8)
        assert_allclose(precision.d_log_det[i], (up.log_det - down.log_det) / (2 * step[i]), rtol=1e-5, atol=1e-5)

    effects = term.effects()
    assert effects.design.shape == (len(effects.labels), term.size)
    if frame is not None:
        extension = term.extend(frame.reset_index(drop=True))(values)
        assert_allclose(dense(extension.design), dense(term.design), atol=1e-9)
        assert_allclose(extension.variance, 0, atol=1e-9)
