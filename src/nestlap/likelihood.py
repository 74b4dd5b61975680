"""All that the engine knows of a family: a log density for each row, as a function of its predictor."""

from abc import ABC, abstractmethod

from nestlap.arrays import Floats, Ints
from nestlap.parameters import Parameter


class Likelihood(ABC):
    """The log densities ℓ of n observed rows, frequency weights included.

    `eta` has the shape (n,) or (k, n), `values` holds the values of `parameters`, and every method
    is called from several threads at once. Results are finite for any |η| that a search may try.

    Attributes
    ----------
    parameters : tuple of Parameter
    quadratic : bool
        Whether ℓ is quadratic in η, with a curvature that is the row's weight times one function
        of the parameters. Laplace's method is then exact.
    """

    parameters: tuple[Parameter, ...] = ()
    quadratic: bool = False

    @abstractmethod
    def kernel(self, eta: Floats, values: Floats) -> Floats:
        """The part of ℓ that depends on η."""

    @abstractmethod
    def constant(self, values: Floats) -> Floats:
        """The rest of ℓ, of shape (n,)."""

    @abstractmethod
    def derivatives(self, eta: Floats, values: Floats, order: int) -> tuple[Floats, ...]:
        """The kernel and its first `order` derivatives by η, for an order from 1 to 3."""

    @abstractmethod
    def parameter_derivatives(self, eta: Floats, values: Floats, order: int) -> tuple[Floats, ...]:
        """The derivatives by the d parameters of ℓ and, for order 2, of ℓ′ and ℓ″: each of shape (d, *eta.shape)."""

    @abstractmethod
    def take(self, rows: Ints | slice) -> "Likelihood":
        """The likelihood of some rows, which may repeat."""

    @abstractmethod
    def start(self) -> Floats:
        """A finite predictor for each row, near where its response is likeliest."""

    def width(self, values: Floats) -> float:
        """The distance in η over which ℓ″ changes markedly, which sets the step of a quadrature."""
        return 1.0
