"""A workbook's ZIP package (ECMA-376, part 2), whose parts are copied byte for byte unless replaced."""

import io
import posixpath
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZIP64_LIMIT, ZIP_DEFLATED, ZipFile

CONTENT_TYPES = "[Content_Types].xml"


class Relationship(NamedTuple):
    identifier: str
    type_name: str  # the last segment of its type, such as "worksheet"
    target: str  # a part name


def _get_relationships_name(part_name: str) -> str:
    directory, file_name = posixpath.split(part_name)
    return posixpath.join(directory, "_rels", f"{file_name}.rels")


class Package:
    def __init__(self, data: bytes) -> None:
        self.archive = ZipFile(io.BytesIO(data))
        self._replacements: dict[str, Iterable[str] | None] = {}  # None removes a part

    def read_text(self, part_name: str) -> str:
        replacement = self._replacements.get(part_name)
        return self.archive.read(part_name).decode() if replacement is None else "".join(replacement)

    def parse_part(self, part_name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self.archive.read(part_name))

    def replace_part(self, part_name: str, *chunks: str) -> None:
        self._replacements[part_name] = chunks

    def stream_part(self, part_name: str, chunks: Iterable[str]) -> None:
        """Replace a part with `chunks`, which are consumed before any later part is written."""
        self._replacements[part_name] = chunks

    def get_relationships(self, part_name: str, type_name: str | None = None) -> list[Relationship]:
        """Return the relationships from `part_name` to other parts; the package's own if it is empty."""
        name = _get_relationships_name(part_name)
        relationships = []
        for entry in self.parse_part(name) if name in self.archive.namelist() else ():
            path = posixpath.join("/", posixpath.dirname(part_name), unquote(entry.attrib["Target"]))
            entry_type = entry.attrib["Type"].rpartition("/")[2]
            if type_name in (None, entry_type) and entry.get("TargetMode") != "External":
                relationships.append(
                    Relationship(entry.attrib["Id"], entry_type, posixpath.normpath(path)[1:])
                )
        return relationships

    def remove_related_parts(self, part_name: str, type_name: str) -> bool:
        """Remove the `type_name` parts that `part_name` refers to, and theirs. Return whether any exist."""
        relationships = self.get_relationships(part_name, type_name)
        for identifier, _, target in relationships:
            self._remove_element(_get_relationships_name(part_name), "Id", identifier)
            children = [child.target for child in self.get_relationships(target)]
            for name in (target, _get_relationships_name(target), *children):
                self._replacements[name] = None
                self._remove_element(CONTENT_TYPES, "PartName", f"/{name}")
        return bool(relationships)

    def _remove_element(self, part_name: str, attribute: str, value: str) -> None:
        element = rf"""<([\w:]+)\s[^>]*?\b{attribute}=["']{re.escape(value)}["'][^>]*>(\s*</\1>)?"""
        self.replace_part(part_name, re.sub(element, "", self.read_text(part_name)))

    @cached_property
    def workbook_part(self) -> str:
        return self.get_relationships("", "officeDocument")[0].target

    def save(self, file: BinaryIO, first_part: str) -> None:
        """Write the package. `first_part` precedes the replaced parts, which its chunks may still change."""
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=3) as output:
            for name in dict.fromkeys([CONTENT_TYPES, first_part, *self.archive.namelist()]):
                if name not in self._replacements:
                    is_large = self.archive.getinfo(name).file_size > ZIP64_LIMIT
                    with (
                        self.archive.open(name) as part,
                        output.open(name, "w", force_zip64=is_large) as copy,
                    ):
                        shutil.copyfileobj(part, copy)
                elif (chunks := self._replacements[name]) is not None:
                    with io.TextIOWrapper(output.open(name, "w"), "utf-8", newline="") as text:
                        text.writelines(chunks)


@dataclass(frozen=True)
class SheetEntry:
    title: str
    part_name: str
    is_visible: bool


def list_sheets(package: Package) -> list[SheetEntry]:
    """Return the worksheets, the active one first. Chart sheets are left out."""
    workbook = package.parse_part(package.workbook_part)
    targets = {
        relationship.identifier: relationship.target
        for relationship in package.get_relationships(package.workbook_part, "worksheet")
    }
    view = workbook.find("{*}bookViews/{*}workbookView")
    active_index = 0 if view is None else int(view.get("activeTab", 0))
    sheets: list[SheetEntry] = []
    for index, sheet in enumerate(workbook.iterfind("{*}sheets/{*}sheet")):
        identifier = next(value for key, value in sheet.items() if key.endswith("}id"))
        if identifier in targets:
            entry = SheetEntry(
                sheet.attrib["name"], targets[identifier], sheet.get("state", "visible") == "visible"
            )
            sheets.insert(0 if index == active_index else len(sheets), entry)
    return sheets
