"""The types and functions of the `scenes` domain. There is no filter: the library must learn it."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from groundling.synthesize.programs.domain import if_

type Color = Literal["gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"]
type Shape = Literal["cube", "sphere", "cylinder"]
type Size = Literal["small", "large"]
type Material = Literal["rubber", "metal"]
type Relation = Literal["left", "right", "behind", "front"]

ATTRIBUTES = {"color": Color, "shape": Shape, "size": Size, "material": Material}


class Thing(NamedTuple):
    """An object in a scene. The defaults are the null object, which `first` returns for an empty list."""

    id: int = -1
    color: Any = None
    shape: Any = None
    size: Any = None
    material: Any = None
    neighbors: frozenset[tuple[str, int]] = frozenset()  # (relation, id) pairs


type Things = list[Thing]  # sorted by id, with no duplicate id


def sort_unique(objects: Iterable[Thing]) -> Things:
    """Sort `objects` by id, keeping the first of each id."""
    return sorted(
        {scene_object.id: scene_object for scene_object in reversed([*objects])}.values(),
        key=lambda scene_object: scene_object.id,
    )


def empty() -> Things:
    return []


def each(function: Callable[[Thing], Thing], objects: Things) -> Things:
    return sort_unique(map(function, objects))


def fold(step: Callable[[Thing, Things], Things], objects: Things, start: Things) -> Things:
    for scene_object in reversed(objects):
        start = step(scene_object, start)
    return start


def first(objects: Things) -> Thing:
    return objects[0] if objects else Thing()


def count(objects: Things) -> int:
    return len(objects)


def add(scene_object: Thing, objects: Things) -> Things:
    return sort_unique([scene_object, *objects])


def union(objects: Things, other_objects: Things) -> Things:
    return sort_unique(objects + other_objects)


def intersect(objects: Things, other_objects: Things) -> Things:
    return [
        scene_object
        for scene_object in objects
        if any(scene_object.id == other.id for other in other_objects)
    ]


def difference(objects: Things, other_objects: Things) -> Things:
    return [
        scene_object
        for scene_object in objects
        if all(scene_object.id != other.id for other in other_objects)
    ]


def relate(scene_object: Thing, relation: Relation, objects: Things) -> Things:
    """Return the `objects` that have `relation` to `scene_object`, or none if it is not among them."""
    is_present = any(scene_object.id == other.id for other in objects)
    return [other for other in objects if is_present and (relation, other.id) in scene_object.neighbors]


def more(number: int, other: int) -> bool:
    return number > other


def fewer(number: int, other: int) -> bool:
    return number < other


def color_of(scene_object: Thing) -> Color:
    return scene_object.color  # type: ignore[no-any-return]


def shape_of(scene_object: Thing) -> Shape:
    return scene_object.shape  # type: ignore[no-any-return]


def size_of(scene_object: Thing) -> Size:
    return scene_object.size  # type: ignore[no-any-return]


def material_of(scene_object: Thing) -> Material:
    return scene_object.material  # type: ignore[no-any-return]


def same_color(left: Color, right: Color) -> bool:
    return left == right


def same_shape(left: Shape, right: Shape) -> bool:
    return left == right


def same_size(left: Size, right: Size) -> bool:
    return left == right


def same_material(left: Material, right: Material) -> bool:
    return left == right


def with_color(color: Color, scene_object: Thing) -> Thing:
    return scene_object._replace(color=color)


def with_shape(shape: Shape, scene_object: Thing) -> Thing:
    return scene_object._replace(shape=shape)


def with_size(size: Size, scene_object: Thing) -> Thing:
    return scene_object._replace(size=size)


def with_material(material: Material, scene_object: Thing) -> Thing:
    return scene_object._replace(material=material)


# The order must match the opcodes in `kernel`.
FUNCTIONS: list[Callable[..., Any]] = [
    *(if_, empty, each, fold, first, count, add, union, intersect, difference, relate, more, fewer),
    *(color_of, shape_of, size_of, material_of),
    *(same_color, same_shape, same_size, same_material),
    *(with_color, with_shape, with_size, with_material),
]
