"""`Domain`: the typed Python functions, constants and optional hooks that define a synthesis language."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, SupportsIndex, get_args

import numpy as np
from numpy.typing import NDArray

from groundling.core.domain import Batch
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.runtime.user_imports import import_user_object
from groundling.synthesize.programs import type_annotations
from groundling.synthesize.programs.terms import Parameter, Symbol, Term, create_constant, deduplicate

MAX_PARAMETERS = 8
MAX_BOUND_TYPES = 7
MAX_NODES = 400  # of a program in the search, with its library entries inlined
MIN_MISMATCH_LOSS = 0.4  # the loss of an incorrect output grows from this value to 1 with its distance
DEPENDS_ON_NOTHING, DEPENDS_ON_INPUT, DEPENDS_ON_VARIABLE = range(3)

type Example = tuple[Any, Any]

# evaluator(batch, limits, losses) writes losses[program, example]: 0 for a correct output, otherwise up to 1.
# It may leave a row infinite if the program fails, or if the row's mean would exceed limits[program].
type Evaluator = Callable[[Batch, NDArray[np.float64], NDArray[np.float64]], None]


def if_[T](condition: bool, yes: T, no: T) -> T:
    """Return `yes` if `condition` is true, and otherwise `no`.

    List this among a domain's functions to allow conditionals. The interpreter evaluates only the selected
    branch.

    Args:
        condition: Selects the branch.
        yes: The result if `condition` is true.
        no: The result if `condition` is false.

    Returns:
        The selected branch's value.
    """
    return yes if condition else no


def join_(left: str, right: str) -> str:
    """Concatenate two strings.

    List this among a domain's functions to allow concatenation. Programs display it as `+`.

    Args:
        left: The first string.
        right: The string to append.

    Returns:
        `left + right`.
    """
    return left + right


def identity(value: Any) -> Any:
    return value


@dataclass(eq=False)
class Domain:
    """A domain-specific language for the Synthesizer, defined by typed Python functions.

    Args:
        functions: The primitives. Every parameter and result needs a type annotation. A generic function
            is instantiated at each of the domain's types that fits.
        constants: A list of JSON values, or a mapping from types to such lists. The values of a `Literal`
            type are added automatically.
        input: The type of a program's input, or None if programs take no input.
        output: The type of a program's output, or a list of types. Each task uses the first type that all
            its outputs match.
        name: The name in error messages and saved models.
        samples: Inputs, as JSON, on which `check_domain` runs programs.
        seconds: The timeout of one program on one input, or None for no time or memory limit.
        read_input: Converts a row's JSON input to the value that programs take. The message of a
            `ValueError` that it raises is shown to the user.
        read_output: Validates and normalizes a row's JSON output. It may raise `ValueError` in the same
            way.
        finish: Converts a program's result to JSON, in which form outputs are compared.
        type_of: Returns the type of a JSON output, for outputs whose JSON does not conform to their type.
        draw: Renders an output for reports, as rows of pixel intensities from 0 to 255.
        compiled: Builds a fast batch evaluator from the domain's symbols and a task's examples. See
            `Batch` in `groundling.core.domain`.
        tolerance: The interpreter verifies the programs whose loss under `compiled` is at most this value.
        suggest: Returns candidate programs for a task's examples and description, to try before any
            search.
        price: Returns a symbol's cost in nats before any training.

    Raises:
        InputError: If a function's name or signature is unsupported, or a constant is not JSON.
    """

    functions: Sequence[Callable[..., Any]]
    constants: Sequence[Any] | Mapping[Any, Sequence[Any]] = ()
    _: KW_ONLY
    input: Any
    output: Any
    name: str = "your domain"
    samples: Sequence[Any] = ()
    seconds: float | None = 0.05
    read_input: Callable[[Any], Any] = identity
    read_output: Callable[[Any], Any] = identity
    finish: Callable[[Any], Any] = identity
    type_of: Callable[[Any], Any] | None = None
    draw: Callable[[Any], Any] | None = None
    compiled: Callable[[Sequence[Symbol], Sequence[Example]], Evaluator] | None = None
    tolerance: float = 0.0
    suggest: Callable[[Sequence[Example], str], Sequence[Term]] | None = None
    price: Callable[[Symbol], float] | None = None

    source: tuple[str, Path] | None = field(default=None, init=False, repr=False)
    types: dict[str, Any] = field(init=False, repr=False)
    implementations: dict[Symbol, Callable[..., Any]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        signatures = [self._read_signature(function) for function in self.functions]
        annotations = [
            self.input,
            *self.outputs,
            *(annotation for signature in signatures for annotation in _iter_signature_types(signature)),
        ]
        annotations += self._constants_by_type
        self.types = {
            type_annotations.get_type_name(annotation): annotation
            for annotation in annotations
            if not type_annotations.get_type_variables(annotation)
        }
        self.implementations = {
            symbol: function
            for function, signature in zip(self.functions, signatures, strict=True)
            for symbol in self._instantiate_function(function.__name__, signature)
        }
        names = [function.__name__ for function in self.functions]
        duplicate_names = [name for name in names if names.count(name) > 1 or name == "input"]
        uninstantiated_names = [
            name for name in names if all(symbol.name != name for symbol in self.implementations)
        ]
        non_json_constants = [
            value for values in self._constants_by_type.values() for value in values if not _is_json(value)
        ]
        if duplicate_names:
            raise InputError(
                f"{self.name}: the function name {truncate_repr(duplicate_names[0])} is already used; "
                "rename that function"
            )
        if uninstantiated_names:
            raise InputError(
                f"{self.name}: no type fits {truncate_repr(uninstantiated_names)}; "
                "use its types in another function"
            )
        if non_json_constants:
            raise InputError(
                f"{self.name}: the constants {truncate_repr(non_json_constants)} are not JSON; "
                "define functions that return them"
            )
        if len(self.bound_types) > MAX_BOUND_TYPES:
            raise InputError(
                f"{self.name}: Callable parameters may take at most {MAX_BOUND_TYPES} argument types, "
                f"got {len(self.bound_types)}; use fewer"
            )

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle an imported domain as its reference, so that a worker process imports it."""
        return (import_domain, self.source) if self.source else super().__reduce_ex__(protocol)

    def _read_signature(self, function: Callable[..., Any]) -> list[Any]:
        """Return the annotations of the parameters of `function`, followed by its return annotation."""
        name = getattr(function, "__name__", repr(function))
        try:
            signature = inspect.signature(function, eval_str=True)
        except (NameError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name}: cannot read the types of {name} ({error}); wrap it in a def"
            ) from None
        parameters = signature.parameters.values()
        types = [*(parameter.annotation for parameter in parameters), signature.return_annotation]
        if signature.empty in types:
            raise InputError(f"{self.name}: {name} lacks a type; annotate each parameter and the result")
        if len(parameters) > MAX_PARAMETERS or any(
            parameter.kind > parameter.POSITIONAL_OR_KEYWORD for parameter in parameters
        ):
            raise InputError(
                f"{self.name}: {name} must take at most {MAX_PARAMETERS} positional parameters, "
                "with no * or **"
            )
        if type_annotations.is_callable_type(types[-1]):
            raise InputError(
                f"{self.name}: {name} returns a function; give it that function's parameters too"
            )
        for annotation in filter(type_annotations.is_callable_type, types):
            if not (get_args(annotation) and isinstance(get_args(annotation)[0], list)):
                raise InputError(
                    f"{self.name}: {name} takes a Callable without argument types; "
                    "write it as in Callable[[int], int]"
                )
        return types

    def _instantiate_function(self, name: str, signature: list[Any]) -> Iterator[Symbol]:
        """Yield a symbol for each type variable assignment under which `signature` has only domain types."""
        variables = deduplicate(
            variable
            for annotation in signature
            for variable in type_annotations.get_type_variables(annotation)
        )
        for assignment in product(self.types.values(), repeat=len(variables)):
            types = [
                type_annotations.substitute_type_variables(
                    annotation, dict(zip(variables, assignment, strict=True))
                )
                for annotation in signature
            ]
            if all(
                type_annotations.get_type_name(annotation) in self.types
                for annotation in _iter_signature_types(types)
            ):
                yield Symbol(
                    "function",
                    name,
                    type_annotations.get_type_name(types[-1]),
                    (*map(_parse_parameter, types[:-1]),),
                )

    @cached_property
    def _constants_by_type(self) -> Mapping[Any, Sequence[Any]]:
        if isinstance(self.constants, Mapping):
            return self.constants
        return {
            value_type: [value for value in self.constants if type(value) is value_type]
            for value_type in map(type, self.constants)
        }

    @property
    def outputs(self) -> list[Any]:
        return self.output if isinstance(self.output, list) else [self.output]

    @cached_property
    def bound_types(self) -> list[str]:
        """The types of the variables that `Callable` parameters bind."""
        return deduplicate(
            type_name
            for symbol in self.implementations
            for parameter in symbol.parameters
            for type_name in parameter.binds
        )

    @cached_property
    def symbols(self) -> list[Symbol]:
        """All symbols that a program may use: functions, constants, variables and the input."""
        constants = [
            create_constant(value, name)
            for name, type in self.types.items()
            for value in (*type_annotations.get_literal_values(type), *self._constants_by_type.get(type, ()))
        ]
        variables = [Symbol("variable", str(index), type) for type in self.bound_types for index in range(2)]
        symbols = [*self.implementations, *constants, *variables]
        if self.input is not None:
            symbols.append(Symbol("input", "input", type_annotations.get_type_name(self.input)))
        return deduplicate(symbols)

    def infer_output_type(self, outputs: Sequence[Any]) -> str | None:
        """Return the name of the first output type that all `outputs` match, or None."""
        for type in self.outputs:
            if all(
                self.type_of(output) == type if self.type_of else type_annotations.matches_type(output, type)
                for output in outputs
            ):
                return type_annotations.get_type_name(type)
        return None


def import_domain(reference: str, directory: Path) -> Domain:
    domain = import_user_object(reference, directory)
    if not isinstance(domain, Domain):
        raise InputError(f"{reference} must be a groundling.Domain, got {truncate_repr(domain, 40)}")
    domain.source = reference, directory
    return domain


def _iter_signature_types(signature: list[Any]) -> Iterator[Any]:
    """Yield each annotation, with a `Callable` replaced by its argument types and return type."""
    for annotation in signature:
        if type_annotations.is_callable_type(annotation):
            argument_types, return_type = get_args(annotation)
            yield from (*argument_types, return_type)
        else:
            yield annotation


def _parse_parameter(annotation: Any) -> Parameter:
    *binds, type = map(type_annotations.get_type_name, _iter_signature_types([annotation]))
    return Parameter(type, tuple(binds))


def _is_json(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
