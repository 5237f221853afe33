"""The estimator: validation of its input, and the role of each column."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesimp.analysis.notices import warn_user
from bayesimp.analysis.prediction.table_imputer import TableImputer
from bayesimp.data.column_kinds import infer_excluded_kind
from bayesimp.data.columns import normalize_storage
from bayesimp.data.frames import get_column_levels, get_column_names, to_pandas_frame
from bayesimp.errors import DataError, ModelError, format_name_list, format_unknown_name_error
from bayesimp.factors.factor import JointModel
from bayesimp.model import Model
from bayesimp.sklearn.features import Feature
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.value_types import validate_integer

MAX_IMPUTATIONS = 10_000
_ROLES = ("variable", "pass_through")


class BayesianImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Impute missing values from a Bayesian joint model of all the features.

    `fit` models every feature, whether or not it has missing values, and never reads the target.
    `transform` refits nothing, and imputes each row from its own observed values alone. Rows are
    taken as independent. The columns of an array are named "x0", "x1" and so on.

    Parameters
    ----------
    sample_posterior : bool, default False
        Whether `transform` gives a posterior draw. Otherwise it gives the posterior mean of a
        number, the median of ordered levels and the mode of other levels.
    conditionals : {"auto", "linear"}, default "auto"
        Whether to select each feature's distribution, curves and interactions from the data, or
        to use main effects, which is quicker.
    family : dict, optional
        As for `Model`, by feature. "categorical" makes a feature's numbers unordered levels.
    bounds : dict, optional
        As for `Model`: by feature, `(lower, upper)`.
    roles : dict, optional
        By feature, "variable" to model it or "pass_through" to leave it unchanged. By default,
        the identifiers, dates and free text of a data frame pass through.
    valid_values : list or dict, optional
        As for `Model`: numbers such as -99 that look like missing-value codes but are real.
    ess : int, default 200
        The bulk effective sample size to reach in `fit`.
    random_state : int, numpy.random.RandomState or None, default None
        Fixes the fit and the imputations. Once fitted, `transform` is deterministic in any case.

    Attributes
    ----------
    families_ : dict
        The name of the family of each modelled feature.
    pass_through_ : dict
        The reason why each other feature is not modelled.
    n_features_in_ : int
        The number of features in `fit`.
    feature_names_in_ : numpy.ndarray
        Their names, if `X` had names that are all strings.

    Examples
    --------
    >>> import bayesimp as bi
    >>> from bayesimp.sklearn import BayesianImputer
    >>> data = bi.datasets.airquality()[["Ozone", "Wind", "Temp"]]
    >>> imputer = BayesianImputer(conditionals="linear", random_state=1)
    >>> completed = imputer.set_output(transform="pandas").fit_transform(data)
    >>> int(completed.isna().sum().sum())
    0
    """

    def __init__(
        self,
        *,
        sample_posterior: bool = False,
        conditionals: str = "auto",
        family: Mapping[str, str] | None = None,
        bounds: Mapping[str, Sequence[float | None]] | None = None,
        roles: Mapping[str, str] | None = None,
        valid_values: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
        ess: int = 200,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.sample_posterior = sample_posterior
        self.conditionals = conditionals
        self.family = family
        self.bounds = bounds
        self.roles = roles
        self.valid_values = valid_values
        self.ess = ess
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        assert tags.transformer_tags is not None
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Sample the joint model of the features.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            Numbers with NaN for missing values, or a pandas or Polars frame, which may have
            categorical, text and boolean columns too.
        y : None
            Ignored.

        Returns
        -------
        BayesianImputer
            This estimator.

        Examples
        --------
        >>> from bayesimp.sklearn import BayesianImputer
        >>> X = [[1.1, 2.3], [2.0, 3.9], [3.2, 6.4], [4.1, 7.8], [5.3, 10.9]]
        >>> BayesianImputer(conditionals="linear").fit(X).families_
        {'x0': 'gaussian', 'x1': 'gaussian'}
        """
        frame, is_array = self._validate_input(X, reset=True)
        frame = frame.set_axis(get_column_names(frame), axis=1)
        self._check_parameters(list(frame.columns))
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        reasons = {name: self._find_exclusion(name, frame[name], is_array) for name in frame}
        self.pass_through_ = {name: reason for name, reason in reasons.items() if reason}
        self._fill_values = _find_fill_values(frame, self.pass_through_)
        self._features: list[Feature] = []
        self._imputer: TableImputer | None = None
        self.families_: dict[str, str] = {}
        if names := [name for name in frame if name not in self.pass_through_]:
            self._fit_model(frame, names, seed)
        return self

    def _check_parameters(self, names: Sequence[str]) -> None:
        if not isinstance(self.conditionals, str) or self.conditionals not in ("auto", "linear"):
            raise ModelError(f"conditionals must be 'auto' or 'linear', not {self.conditionals!r}.")
        if not isinstance(self.sample_posterior, bool | np.bool_):
            raise ModelError(f"sample_posterior must be a bool, not {self.sample_posterior!r}.")
        validate_integer("ess", self.ess, 1)
        for argument in ("family", "bounds", "roles"):
            if not isinstance(by_name := getattr(self, argument) or {}, Mapping):
                raise ModelError(f"{argument} must be a dict by feature, not {by_name!r}.")
            for name in (name for name in by_name if name not in names):
                message = format_unknown_name_error("feature", name, names)
                raise ModelError(f"In {argument}: {message}")
        for name, role in (self.roles or {}).items():
            if role not in _ROLES:
                raise ModelError(
                    f"roles[{name!r}] must be 'variable' or 'pass_through', not {role!r}."
                )

    def _find_exclusion(self, name: str, series: pd.Series, is_array: bool) -> str | None:
        """Why a feature is not modelled, or None if it is."""
        role = (self.roles or {}).get(name)
        if role == "pass_through":
            return "as given"
        kind = infer_excluded_kind(name, series)
        is_named = role or name in (self.family or {}) or name in (self.bounds or {})
        return None if (is_array or is_named) and kind not in ("empty", "constant") else kind

    def _fit_model(self, frame: pd.DataFrame, names: list[str], seed: int) -> None:
        def select_modelled(by_name: Any) -> Any:
            if not isinstance(by_name, Mapping):
                return by_name
            return {name: by_name[name] for name in by_name if name not in self.pass_through_}

        options: dict[str, Any] = {
            "conditionals": self.conditionals,
            "family": select_modelled(self.family),
            "bounds": select_modelled(self.bounds),
        }
        model = Model(
            None,
            frame[names].dropna(how="all"),  # a blank row holds no information
            roles=dict.fromkeys(names, "variable"),
            valid_values=select_modelled(self.valid_values),
            **options,
        )
        parameters = np.zeros((1, 1, 0))
        if model.plan.conditionals:
            parameters = model.fit(seed=seed, ess=self.ess, progress=False)._draws.parameters
        table = model._table
        joint = JointModel(model.plan, table)
        try:
            self._imputer = TableImputer.from_fit(
                joint, parameters, ModelOptions.from_arguments(**options), seed
            )
        except DataError as error:
            remedy = "try conditionals='auto', or " if self.conditionals == "linear" else ""
            raise DataError(
                f"{error} BayesianImputer models complete features too: {remedy}give that feature "
                "the role 'pass_through' in roles."
            ) from None
        for column in model.plan.columns:
            levels = get_column_levels(table, column.name) if column.levels else []
            dtype = normalize_storage(frame[column.name]).dtype
            self._features.append(
                Feature(column.name, frame.columns.get_loc(column.name), levels, dtype)
            )
            self.families_[column.name] = self._imputer.plan.responses[column.name].family

    def transform(self, X: Any) -> Any:
        """Impute the missing values of `X`. Observed values are unchanged.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            Rows with the features of `fit`, any of which may be missing.

        Returns
        -------
        numpy.ndarray or DataFrame
            The completed rows, in the container that `set_output` selects.

        Examples
        --------
        >>> from bayesimp.sklearn import BayesianImputer
        >>> X = [[1.1, 2.3], [2.0, 3.9], [3.2, 6.4], [4.1, 7.8], [5.3, 10.9]]
        >>> imputer = BayesianImputer(conditionals="linear", random_state=1).fit(X)
        >>> imputer.transform([[3.0, float("nan")]]).round().tolist()
        [[3.0, 6.0]]
        """
        (frame,) = self._complete_frames(X, 1 if self.sample_posterior else None)
        output_config = getattr(self, "_sklearn_output_config", {})
        container = output_config.get("transform", get_config()["transform_output"])
        return _to_array(frame) if container == "default" else frame

    def draw_imputations(self, X: Any, m: int = 20) -> list[Any]:
        """Draw multiple imputations of `X`, each under its own draw of the parameters.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            As for `transform`.
        m : int, default 20
            The number of imputations.

        Returns
        -------
        list
            `m` completed copies: pandas frames if `X` is a frame, and otherwise arrays.

        Examples
        --------
        >>> from bayesimp.sklearn import BayesianImputer
        >>> X = [[1.1, 2.3], [2.0, 3.9], [3.2, 6.4], [4.1, 7.8], [5.3, 10.9]]
        >>> imputer = BayesianImputer(conditionals="linear", random_state=1).fit(X)
        >>> len(imputer.draw_imputations([[3.0, float("nan")]], m=5))
        5
        """
        X = to_pandas_frame(X)
        frames = self._complete_frames(X, validate_integer("m", m, 1, MAX_IMPUTATIONS))
        return frames if isinstance(X, pd.DataFrame) else list(map(_to_array, frames))

    def _validate_input(self, X: Any, reset: bool) -> tuple[pd.DataFrame, bool]:
        """`X` as a frame, and whether it was an array."""
        X = to_pandas_frame(X)
        if isinstance(X, pd.DataFrame) and not X.empty:
            return validate_data(self, X, reset=reset, skip_check_array=True), False
        dtypes = [np.float64, np.float32]
        array = validate_data(self, X, reset=reset, dtype=dtypes, ensure_all_finite="allow-nan")
        return pd.DataFrame(array).add_prefix("x"), True

    def _complete_frames(self, X: Any, count: int | None) -> list[pd.DataFrame]:
        """`count` draws, or one frame of point imputations if that is None."""
        check_is_fitted(self)
        frame, _ = self._validate_input(X, reset=False)
        frame = frame.copy()
        for index, value in self._fill_values.items():
            frame.isetitem(index, _fill_constant(frame.iloc[:, index], value))
        if self._imputer is None:
            return [frame.copy() for _ in range(count or 1)]
        values = np.column_stack([f.encode_values(frame.iloc[:, f.index]) for f in self._features])
        if count is None:
            imputations = self._imputer.impute_points(values)[None]
        else:
            imputations = self._imputer.draw_imputations(values, count)
        frames = [frame.copy() for _ in imputations]
        for position in np.flatnonzero(np.isnan(values).any(axis=0)):
            feature = self._features[position]
            series = frame.iloc[:, feature.index]
            for completed, imputed in zip(frames, imputations, strict=True):
                completed.isetitem(feature.index, feature.fill_series(series, imputed[:, position]))
        return frames


def _find_fill_values(frame: pd.DataFrame, reasons: Mapping[str, str]) -> dict[int, Any]:
    """By position, the value of each constant feature, and 0 for each empty numeric one."""
    empty = [n for n, reason in reasons.items() if reason == "empty" and frame[n].dtype.kind == "f"]
    if empty:
        warn_user(f"No value is observed in {format_name_list(empty)}, so transform imputes 0.")
    values = {n: frame[n].dropna().iloc[0] for n, reason in reasons.items() if reason == "constant"}
    values |= dict.fromkeys(empty, 0)
    return {frame.columns.get_loc(name): value for name, value in values.items()}


def _fill_constant(series: pd.Series, value: Any) -> pd.Series:
    if not series.hasnans:
        return series
    try:
        return series.fillna(value)
    except TypeError, ValueError:  # the dtype cannot hold the value
        return series.astype(object).fillna(value)


def _to_array(frame: pd.DataFrame) -> np.ndarray:
    """Floats if every column holds numbers or booleans, and otherwise objects."""
    if not all(dtype.kind in "iufb" for dtype in frame.dtypes):
        return frame.to_numpy(object, copy=True)
    is_single = all(dtype == np.float32 for dtype in frame.dtypes)
    return frame.to_numpy(np.float32 if is_single else np.float64, copy=True, na_value=np.nan)
