"""What a grid file may hold: models times tables times variants, with overrides."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, JsonValue, ValidationError, model_validator

from tfmcert.estimator import merged
from tfmcert.measure.options import Options, Strict, as_list, explain, spelling
from tfmcert.measure.setting import Terms

MAX_UNITS = 10_000
NESTED = ("thresholds", "drift", "estimator")
"""A change to one of these keeps its other keys."""


class Dataset(Strict):
    data: str
    target: str | None = None
    name: str | None = None


def _as_datasets(given: Any) -> Any:
    return [{"data": str(entry)} if isinstance(entry, str | int) else entry for entry in as_list(given)]


Models = Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
Datasets = Annotated[list[Dataset], BeforeValidator(_as_datasets), Field(min_length=1)]


class Layer(Terms):
    """The keys that a grid sets for all its settings, and a variant or an override for some."""

    weights: str | list[str] = Options.model_fields["weights"].default  # type: ignore[assignment]
    """A list, a glob or a folder gives one setting for each checkpoint."""
    copies: int | None = Field(default=None, ge=1, le=MAX_UNITS)
    """Where the weights are a random copy with no seed, one setting for each of the first so many seeds."""
    sweep: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = {}
    """Options of the estimator, with one setting for each combination of their values."""

    def given(self) -> dict[str, Any]:
        """Only the keys that were written, and that a setting inherits."""
        return self.model_dump(exclude_unset=True, include=set(Layer.known_keys()))


class Override(Layer):
    model: str | None = None
    dataset: str | None = None


class Variant(Layer):
    """One way to measure the grid's models on its tables, or others of its own. Only the variants are measured."""

    name: str
    models: Models | None = None
    datasets: Datasets | None = None


class Grid(Layer):
    models: Models
    datasets: Datasets
    variants: Annotated[list[Variant], BeforeValidator(as_list)] = Field(default_factory=list)
    overrides: Annotated[list[Override], BeforeValidator(as_list)] = Field(default_factory=list)
    quick: dict[str, Any] | None = None
    """Keys that replace the grid's own in its quick form."""

    def replacing(self, changes: Mapping[str, Any]) -> Self:
        given = self.model_dump(exclude_unset=True, exclude={"quick"})
        plain = {spelling(key): value for key, value in changes.items() if spelling(key) not in NESTED}
        return self.model_validate(merged(given | plain, nested_part(changes)))

    @model_validator(mode="after")
    def _quick_form_is_a_grid(self) -> Self:
        try:
            if self.quick is not None:
                self.replacing(self.quick)
        except ValidationError as error:
            raise ValueError(f"quick: {explain(error)}") from error
        return self


def nested_part(changes: Mapping[str, Any]) -> dict[str, Any]:
    return Layer.model_validate({key: value for key, value in changes.items() if spelling(key) in NESTED}).given()
