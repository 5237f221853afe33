"""`SurveyDesign`, and its application to the rows of a frame."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from bayesimp.data.clusters import build_clusters
from bayesimp.data.frames import get_column_names, get_frame_column
from bayesimp.data.survey_sample import (
    ReplicateVariance,
    SamplingStage,
    SurveySample,
    TaylorVariance,
)
from bayesimp.data.table import Clusters, Table
from bayesimp.errors import DataError, ModelError, format_name_list, format_unknown_name_error
from bayesimp.spec.survey import SurveyOptions

# With fewer rows than this in the average cluster, imputation models get no cluster effects.
MIN_MEAN_CLUSTER_SIZE = 1.5
# The mean replicate weight is within this factor of the mean weight, if it includes that weight.
MAX_REPLICATE_WEIGHT_RATIO = 2.0
_REPLICATE_OPTIONS = (
    "replicate_type",
    "rho",
    "scale",
    "replicate_scales",
    "combined_weights",
    "mse",
)


@dataclass(frozen=True, kw_only=True)
class SurveyDesign:
    """How a survey was sampled, for `Model(survey=...)`.

    Results then describe the population, with design-based uncertainty. The arguments correspond
    to those of `svydesign` and `svrepdesign` in R's survey package.

    Parameters
    ----------
    weights : str, optional
        The column of sampling weights. A row with a weight of 0 is outside the population. By
        default the weights follow from `fpc`, or are equal.
    strata : str or list of str, optional
        The columns whose combinations are the strata of the first stage.
    clusters : str or list of str, optional
        The id of the sampling unit at each stage. Ids need only differ within a stratum, or within
        a unit of the preceding stage. By default, each row is a unit.
    fpc : str or list of str, optional
        For each stage, the column with the population's number of units or with the sampling
        fraction, for a finite-population correction. One more than `clusters` describes the rows.
        A stage without one counts as sampled with replacement.
    single_cluster : {"error", "adjust", "certainty"}, default "error"
        For a stratum with one cluster. "adjust" compares it with the grand mean, which is
        conservative, and with "certainty" it adds no variance.
    replicate_weights : str or list of str, optional
        The columns of replicate weights, or a pattern such as "repwt*". They then give the
        variance, and `strata` and `clusters` only help to impute.
    replicate_type : str, optional
        Required with `replicate_weights`: "BRR", "Fay", "JK1", "JK2", "JKn", "bootstrap",
        "successive-difference" or "other".
    rho : float, optional
        The coefficient of "Fay", from 0 to below 1.
    scale : float, optional
        The multiplier of the sum of squared deviations. "other" requires it, and for any other type
        it replaces the default.
    replicate_scales : list of float, optional
        A further multiplier for each replicate, which "JKn" requires.
    combined_weights : bool, default True
        Whether the replicate weights include the sampling weights. Otherwise they multiply them.
    mse : bool, default False
        Whether replicates deviate from the full sample's estimate, and not from their own mean.
    degrees_of_freedom : int, optional
        By default the clusters minus the strata, or the rank of the replicate weights minus 1.

    Raises
    ------
    ModelError
        If an argument is invalid, or the arguments conflict.

    Examples
    --------
    >>> import bayesimp as bi
    >>> data = bi.datasets.airquality().assign(weight=lambda frame: frame["Month"] - 4)
    >>> design = bi.SurveyDesign(weights="weight", strata="Month")
    >>> model = bi.Model("Temp ~ Wind", data, survey=design)
    >>> model.plan.survey
    'weights weight; 5 strata of Month; 148 degrees of freedom'
    """

    weights: str | None = None
    strata: str | Sequence[str] | None = None
    clusters: str | Sequence[str] | None = None
    fpc: str | Sequence[str] | None = None
    single_cluster: str = "error"
    replicate_weights: str | Sequence[str] | None = None
    replicate_type: str | None = None
    rho: float | None = None
    scale: float | None = None
    replicate_scales: Sequence[float] | None = None
    combined_weights: bool = True
    mse: bool = False
    degrees_of_freedom: int | None = None

    def __post_init__(self) -> None:
        _check_options(SurveyOptions.from_arguments(**vars(self)))

    def __repr__(self) -> str:
        values = [(each.name, getattr(self, each.name), each.default) for each in fields(self)]
        given = [f"{name}={value!r}" for name, value, default in values if value is not default]
        return f"SurveyDesign({', '.join(given)})"


def _check_options(options: SurveyOptions) -> None:
    if not options.replicate_weights:
        for name in _REPLICATE_OPTIONS:
            if getattr(options, name) != getattr(SurveyOptions, name):
                raise ModelError(f"{name} applies to replicate_weights. Give those, or remove it.")
        if not (options.weights or options.strata or options.clusters or options.fpc):
            raise ModelError("A survey design needs weights, strata, clusters or fpc. Give one.")
        if len(options.fpc or ()) > len(options.clusters or ()) + 1:
            raise ModelError("fpc has more stages than clusters. Give the id column of each stage.")
        return
    if options.fpc:
        raise ModelError(
            "fpc does not apply to replicate_weights. Include it in scale or replicate_scales."
        )
    for name in ("weights", "replicate_type"):
        if getattr(options, name) is None:
            raise ModelError(
                f"replicate_weights needs {name} too, which the survey's documentation gives."
            )
    required = {"Fay": "rho", "JKn": "replicate_scales", "other": "scale"}
    if (name := required.get(str(options.replicate_type), "")) and getattr(options, name) is None:
        raise ModelError(f"replicate_type={options.replicate_type!r} needs {name}. Give it.")
    if options.rho is not None and options.replicate_type != "Fay":
        raise ModelError("rho applies to replicate_type='Fay'. Choose that, or remove rho.")


def build_survey_sample(options: SurveyOptions, frame: pd.DataFrame) -> SurveySample:
    """Raises `DataError` if a column of the design is invalid, or gives no variance."""
    _check_options(options)
    table = Table(frame, {}, {})
    replicate_columns = _expand_patterns(options, get_column_names(frame))
    columns = list_design_columns(options, get_column_names(frame))
    stratum_columns = tuple(options.strata or ())
    strata = build_sampling_units(table, stratum_columns)
    ids = options.clusters or []
    units = [
        build_sampling_units(table, [*stratum_columns, *ids[: index + 1]])
        for index in range(len(ids))
    ]
    weights = _read_weights(table, options.weights) if options.weights else None
    variance: TaylorVariance | ReplicateVariance
    if replicate_columns:
        assert weights is not None
        variance = _build_replicate_variance(options, replicate_columns, weights, table)
    else:
        variance, probabilities = _build_taylor_variance(options, strata, units, table)
        weights = 1 / probabilities if weights is None else weights
    count = variance.count_degrees_of_freedom(np.flatnonzero(weights))
    if not count or count < 0:
        cause = "No stratum has two sampling units with a weight, or the replicates are all alike"
        if count is None:
            cause = "Every unit is sampled with certainty"
        raise DataError(f"{cause}, so the survey design gives no variance. Check its columns.")
    degrees_of_freedom = options.degrees_of_freedom or count
    cluster_columns: tuple[str, ...] = ()
    if units and 1 < len(units[0]) <= len(table) / MIN_MEAN_CLUSTER_SIZE:
        has_unique_ids = len(build_sampling_units(table, ids[:1])) == len(units[0])
        cluster_columns = (ids[0],) if has_unique_ids else (*stratum_columns, ids[0])
    parts = _describe_design(options, weights, strata, units, len(replicate_columns))
    return SurveySample(
        weights=weights,
        variance=variance,
        degrees_of_freedom=degrees_of_freedom,
        description="; ".join([*parts, f"{degrees_of_freedom:,} degrees of freedom"]),
        columns=columns,
        weight_column=options.weights,
        stratum_columns=stratum_columns,
        cluster_columns=cluster_columns,
        replicate_columns=replicate_columns,
        replicate_type=options.replicate_type or "",
        has_fpc=bool(options.fpc),
    )


def _expand_patterns(options: SurveyOptions, column_names: Sequence[str]) -> tuple[str, ...]:
    names = []
    for pattern in options.replicate_weights or ():
        candidates = [name for name in column_names if name != options.weights]
        matches = [name for name in candidates if fnmatchcase(name, pattern)]
        names += [pattern] if pattern in column_names or not matches else matches
    if len(set(names)) < len(names) or options.weights in names or len(names) == 1:
        raise ModelError(
            "replicate_weights must list two or more columns, each once, and not that of weights."
        )
    return tuple(names)


def list_design_columns(options: SurveyOptions, column_names: Sequence[str]) -> tuple[str, ...]:
    """Raises `ModelError` for one that is not in `column_names`."""
    by_argument = {
        "weights": [options.weights] if options.weights else [],
        "strata": options.strata or [],
        "clusters": options.clusters or [],
        "fpc": options.fpc or [],
        "replicate_weights": _expand_patterns(options, column_names),
    }
    for argument, names in by_argument.items():
        for name in names:
            if name not in column_names:
                message = format_unknown_name_error("column", name, column_names)
                raise ModelError(f"In the survey's {argument}: {message}")
    return tuple(dict.fromkeys(name for names in by_argument.values() for name in names))


def build_sampling_units(table: Table, ids: Sequence[str]) -> Clusters:
    """The combinations of `ids`, of which there may be only one."""
    if not ids:
        return Clusters(np.zeros(len(table), int), np.zeros(1, int), ("",))
    return build_clusters(table, ids, allows_one=True)


def _read_numbers(table: Table, name: str, role: str, remedy: str = "Fill it in.") -> np.ndarray:
    series = get_frame_column(table.frame, name)
    if series.dtype.kind not in "iuf":
        raise DataError(f"The {role} {name!r} must hold numbers, not {series.dtype}. Convert it.")
    values = series.to_numpy(float, na_value=np.nan, copy=True)
    if not (is_finite := np.isfinite(values)).all():
        raise DataError(
            f"The {role} {name!r} is missing or infinite in {table.format_rows(~is_finite)}. "
            f"{remedy}"
        )
    return values


def _read_weights(table: Table, name: str) -> np.ndarray:
    remedy = "Fill it in, with 0 for a row outside the sample that this weight describes."
    weights = _read_numbers(table, name, "survey weight", remedy)
    if (weights < 0).any():
        raise DataError(
            f"The survey weight {name!r} is negative in {table.format_rows(weights < 0)}. If that "
            "is a code for a row outside the sample, replace it by 0. If calibration gave it, "
            "calibrate with bounds or by raking."
        )
    if not weights.any():
        raise DataError(f"The survey weight {name!r} is 0 in every row. Check the column.")
    return weights


def _build_replicate_variance(
    options: SurveyOptions, names: Sequence[str], weights: np.ndarray, table: Table
) -> ReplicateVariance:
    replicates = np.array([_read_numbers(table, name, "replicate weight") for name in names])
    if not options.combined_weights:
        replicates *= weights
    if (is_empty := replicates.sum(axis=1) <= 0).any():
        raise DataError(
            f"The replicate weight {names[int(is_empty.argmax())]!r} has no positive sum."
        )
    ratio = replicates.mean() / weights.mean()
    if not 1 / MAX_REPLICATE_WEIGHT_RATIO < ratio < MAX_REPLICATE_WEIGHT_RATIO:
        raise DataError(
            f"With combined_weights={options.combined_weights}, the replicate weights average "
            f"{ratio:.3g} times {options.weights!r}, and should be close to it. Check that they "
            f"belong to that weight, or give combined_weights={not options.combined_weights}."
        )
    count = len(names)
    default_scales = {
        "BRR": 1 / count,
        "Fay": 1 / (count * (1 - (options.rho or 0)) ** 2),
        "JK1": (count - 1) / count,
        "bootstrap": 1 / (count - 1),
        "successive-difference": 4 / count,
    }
    scale = options.scale or default_scales.get(str(options.replicate_type), 1.0)
    scales = np.ones(count) if options.replicate_scales is None else options.replicate_scales
    if len(scales) != count:
        raise ModelError(
            f"replicate_scales has {len(scales)} numbers for {count} replicate weights. Give one "
            "for each."
        )
    return ReplicateVariance(replicates, np.sqrt(scale * np.array(scales)), options.mse)


def _build_taylor_variance(
    options: SurveyOptions, strata: Clusters, units: Sequence[Clusters], table: Table
) -> tuple[TaylorVariance, np.ndarray]:
    """Also returns each row's inclusion probability, as far as `fpc` gives it.

    A stage's variance is multiplied by the sampling fractions of those before it, so the stages end
    with the first one that has no `fpc`.
    """
    corrections = options.fpc or []
    all_rows = np.arange(len(table))
    if len(units) < max(len(corrections), 1):
        units = [*units, Clusters(all_rows, all_rows, ())]
    probabilities = np.ones(len(table))
    stages = []
    parents = strata
    for index, clusters in enumerate(units[: len(corrections) + 1]):
        parent_codes = parents.codes[clusters.first]
        sizes = np.bincount(parent_codes)
        fractions = np.zeros(len(parents))
        if index < len(corrections):
            fractions = _read_sampling_fractions(table, corrections[index], parents, sizes)
        is_single = (sizes == 1) & (fractions < 1)
        if is_single.any() and (options.single_cluster == "error" or len(parents) == 1):
            raise _build_single_cluster_error(options, index, parents, is_single)
        preceding = probabilities[parents.first]
        variances = preceding * (1 - fractions) * sizes / np.maximum(sizes - 1, 1)
        if options.single_cluster == "certainty":
            variances[is_single] = 0
        is_counted = (preceding == 1) & (variances > 0)
        stages.append(
            SamplingStage(
                clusters.codes,
                parent_codes,
                np.sqrt(variances)[parent_codes],
                is_counted[parent_codes],
            )
        )
        if index < len(corrections):
            probabilities = probabilities * fractions[parents.codes]
        parents = clusters
    return TaylorVariance(tuple(stages)), probabilities


def _read_sampling_fractions(
    table: Table, name: str, parents: Clusters, sizes: np.ndarray
) -> np.ndarray:
    """For each of the `parents`, from which `sizes` units were sampled."""
    values = _read_numbers(table, name, "fpc")
    by_parent = values[parents.first]
    if (differs := ~np.isclose(values, by_parent[parents.codes], rtol=1e-6, atol=0)).any():
        raise DataError(
            f"The fpc {name!r} must be the same throughout a stratum, or a cluster of the stage "
            f"before it, and differs in {table.format_rows(differs)}. Check it, and the strata."
        )
    with np.errstate(divide="ignore"):
        fractions = sizes / by_parent if by_parent.max() > 1 else by_parent
    if (is_invalid := (fractions <= 0) | (fractions > 1)).any():
        index = is_invalid.argmax()
        raise DataError(
            f"The fpc {name!r} is {by_parent[index]:g} in "
            f"{table.format_rows(parents.codes == index)}, where {sizes[index]:,} units were "
            "sampled. Give the population's number of units, or a sampling fraction above 0."
        )
    return fractions


def _build_single_cluster_error(
    options: SurveyOptions, stage_index: int, parents: Clusters, is_single: np.ndarray
) -> DataError:
    if len(parents) == 1:
        return DataError("The survey has one cluster only, so it gives no variance. Check its ids.")
    labels = [
        label for label, is_listed in zip(parents.labels, is_single, strict=True) if is_listed
    ]
    kind = "clusters" if stage_index else "strata"
    unit = "cluster" if stage_index < len(options.clusters or ()) else "row"
    return DataError(
        f"These {kind} have one {unit} only, which gives no variance: {format_name_list(labels)}. "
        "If rows were dropped, keep them and select the subgroup with where. Otherwise merge "
        "similar strata, or give single_cluster='adjust' (conservative) or 'certainty' (it was "
        "sure to be sampled)."
    )


def _describe_design(
    options: SurveyOptions,
    weights: np.ndarray,
    strata: Clusters,
    units: Sequence[Clusters],
    replicate_count: int,
) -> list[str]:
    source = "weights from the fpc" if options.fpc else "equal weights"
    parts = [f"weights {options.weights}" if options.weights else source]
    if zero_count := int((weights == 0).sum()):
        parts[0] += f", of which {zero_count:,} {'is' if zero_count == 1 else 'are'} 0"
    if options.strata:
        parts.append(f"{len(strata):,} strata of {':'.join(options.strata)}")
    for name, clusters in zip(options.clusters or (), units, strict=True):
        parts.append(f"{len(clusters):,} clusters of {name}")
    if options.fpc:
        parts.append(f"fpc {', '.join(options.fpc)}")
    if options.single_cluster != "error":
        parts.append(f"single_cluster {options.single_cluster}")
    if replicate_count:
        parts.append(f"{replicate_count:,} replicate weights of type {options.replicate_type}")
    return parts
