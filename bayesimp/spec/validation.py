"""Validate options with pydantic, and report the failure as one `Violation`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from reprlib import Repr
from typing import Any, ClassVar, Literal, Self, cast, get_args, get_origin

from bayesimp.errors import Error, ModelError, format_suggestion, format_unknown_name_error

_VIOLATION = "violation"
_VALUE_REPR = Repr(maxstring=80, maxother=60)


@dataclass(frozen=True)
class Violation:
    """An invalid `value` at `path`, or if `expected` is None, an unknown key at the end of it."""

    path: tuple[str | int, ...]
    value: Any
    expected: Expects | None
    valid_names: Sequence[str]

    def format_value(self) -> str:
        """Format the value for a message: abbreviated, or by its type if it is a table or array."""
        if getattr(self.value, "ndim", 0):
            return f"a value of type {type(self.value).__name__}"
        return _VALUE_REPR.repr(self.value)

    def format_requirement(self, subject: str, is_toml: bool) -> str:
        """Say what `subject` must be, with the nearest valid name if there is one."""
        assert self.expected is not None
        description = (is_toml and self.expected.toml) or self.expected.description
        if not description:
            *names, last_name = map(repr, self.valid_names)
            description = f"{', '.join(names)} or {last_name}"
        suggestion = format_suggestion(self.value, self.valid_names)
        return f"{subject} must be {description}, not {self.format_value()}. {suggestion}".strip()


@dataclass(frozen=True)
class Expects:
    """Annotates a type with what to say about a value that does not have it.

    Attributes
    ----------
    description
        Completes "must be". By default, the choices of a `Literal`.
    toml
        The description for a model file, if the syntax differs there.
    convert
        Maps equivalent Python values, such as tuples or NumPy scalars, to the annotated type. It
        returns any other value unchanged.
    check
        A further condition on the validated value.
    error_class
        The error for a Python argument, if not that of the options class.
    """

    description: str = ""
    toml: str = ""
    convert: Callable[[Any], Any] = lambda value: value
    check: Callable[[Any], bool] = lambda _: True
    error_class: type[Error] | None = None

    def __get_pydantic_core_schema__(self, annotation: Any, handler: Any) -> Any:
        from pydantic_core import ValidationError, core_schema

        choices = get_choices(annotation)

        def validate_value(value: Any, validate_type: Callable[[Any], Any]) -> Any:
            try:
                validated = validate_type(self.convert(value))
            except ValidationError as error:
                # A violation in an entry or item is more specific than this description.
                if any(violation.path for violation in _get_violations(error, value)):
                    raise
            else:
                if self.check(validated):
                    return validated
            raise _build_error(self, choices)

        return core_schema.no_info_wrap_validator_function(validate_value, handler(annotation))


@dataclass(frozen=True)
class InToml:
    """Annotates `Any` with the type that the option has in a model file.

    A Python argument may also be an object, such as a PyMC distribution, a function or a frame,
    which can be validated only together with the data. The code that uses it does that.
    """

    annotation: Any

    def __get_pydantic_core_schema__(self, _: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def validate_value(value: Any, validate_type: Callable[[Any], Any], info: Any) -> Any:
            return validate_type(value) if info.context["is_toml"] else value

        schema = handler.generate_schema(self.annotation)
        return core_schema.with_info_wrap_validator_function(validate_value, schema)


EXPECTS_TABLE = Expects("a dict", toml="a table")


def _get_key(field_name: str) -> str:
    """A trailing underscore only escapes a Python keyword."""
    return field_name.removesuffix("_")


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """A group of options. The `from_` constructors validate, and the plain one does not."""

    __pydantic_config__: ClassVar = {"strict": True, "alias_generator": _get_key}
    error_class: ClassVar[type[Error]] = ModelError

    @classmethod
    def get_keys(cls) -> list[str]:
        return [_get_key(field.name) for field in fields(cls)]

    def to_dict(self) -> dict[str, Any]:
        return {_get_key(field.name): getattr(self, field.name) for field in fields(self)}

    @classmethod
    def select_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `values` that are options of this class."""
        return {key: values[key] for key in cls.get_keys() if key in values}

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Validate Python arguments."""
        return _validate_values(cls, arguments, False, cls._build_argument_error)

    @classmethod
    def from_locals(cls, variables: Mapping[str, Any]) -> Self:
        """Validate the arguments of a function that has a parameter for each option."""
        return cls.from_arguments(**{key: variables[key] for key in cls.get_keys()})

    @classmethod
    def from_toml(cls, values: Any, build_error: Callable[[Violation], Exception]) -> Self:
        """Validate values that have TOML's types, as model files and flags give them."""
        return _validate_values(cls, values, True, build_error)

    @classmethod
    def _build_argument_error(cls, violation: Violation) -> Error:
        name, *subscripts = violation.path
        if violation.expected is None:
            return cls.error_class(
                format_unknown_name_error("option", violation.path[-1], violation.valid_names)
            )
        subject = f"{name}{''.join(f'[{subscript!r}]' for subscript in subscripts)}"
        error_class = violation.expected.error_class or cls.error_class
        return error_class(violation.format_requirement(subject, is_toml=False))

    @classmethod
    def __get_pydantic_core_schema__(cls, annotation: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        keys = cls.get_keys()

        def check_keys(values: Any) -> Any:
            if not isinstance(values, dict):
                raise _build_error(EXPECTS_TABLE, ())
            for key in values:
                if key not in keys:
                    raise _build_error(None, keys, unknown_key=key)
            return values

        # The fields are strict, but a strict dataclass would refuse to be built from a dict.
        schema = handler.resolve_ref_schema(handler(annotation)) | {"strict": False}
        # Further uses of the class resolve its reference, which must therefore include the check.
        reference = schema.pop("ref")
        return core_schema.no_info_before_validator_function(check_keys, schema, ref=reference)


def get_choices(annotation: Any) -> list[str]:
    """Return the values of the `Literal` types in `annotation`."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in get_choices(argument)]


@cache
def _build_adapter(options_class: type[Options]) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(options_class)


def _validate_values[T: Options](
    options_class: type[T],
    values: Any,
    is_toml: bool,
    build_error: Callable[[Violation], Exception],
) -> T:
    from pydantic_core import ValidationError

    adapter = _build_adapter(cast(type, options_class))
    try:
        return adapter.validate_python(values, context={"is_toml": is_toml})
    except ValidationError as error:
        deepest = max(_get_violations(error, values), key=lambda violation: len(violation.path))
    raise build_error(deepest)


def _build_error(
    expected: Expects | None, valid_names: Sequence[str], unknown_key: str | None = None
) -> Exception:
    from pydantic_core import PydanticCustomError

    context = {"expected": expected, "valid_names": valid_names, "unknown_key": unknown_key}
    return PydanticCustomError(_VIOLATION, "invalid option", context)


def _get_violations(error: Any, root: Any) -> list[Violation]:
    """Return the errors that `_build_error` made, with their paths from the value `root`."""
    violations = []
    for details in error.errors(include_url=False):
        if details["type"] != _VIOLATION:
            continue
        context = details["ctx"]
        path = _resolve_path(details["loc"], root)
        value = details["input"]
        if context["expected"] is None:
            path += (context["unknown_key"],)
            value = value[context["unknown_key"]]
        violations.append(Violation(path, value, context["expected"], context["valid_names"]))
    return violations


def _resolve_path(location: Iterable[str | int], value: Any) -> tuple[str | int, ...]:
    """Keep the keys and indices of pydantic's `location` that exist in the user's `value`.

    The others name members of a union, or containers that a conversion added.
    """
    path = []
    for part in location:
        children: dict[str | int, Any] = {}
        if isinstance(value, Mapping):
            children = {str(key): child for key, child in value.items()}
        elif isinstance(value, list | tuple):
            children = dict(enumerate(value))
        if part in children:
            path.append(part)
            value = children[part]
    return tuple(path)
