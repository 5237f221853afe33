"""`BayesianImputer`, a scikit-learn transformer. `import bayesimp` does not import this package."""

try:
    import sklearn  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "bayesimp.sklearn needs scikit-learn. Install it with: pip install 'bayesimp[sklearn]'"
    ) from error

from bayesimp.sklearn.imputer import BayesianImputer

__all__ = ["BayesianImputer"]
