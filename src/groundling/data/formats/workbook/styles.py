"""A workbook's cell styles: their number formats, and copies of them with another number format."""

import re
from xml.sax.saxutils import quoteattr

from openpyxl.styles.numbers import BUILTIN_FORMATS

from groundling.data.formats.workbook.markup import append_children, compile_element, set_attribute
from groundling.data.formats.workbook.number_formats import GENERAL
from groundling.data.formats.workbook.package import Package

FIRST_CUSTOM_ID = 164
# How these built-in formats look depends on the viewer's locale, so they are read in ISO 8601's order.
_LOCALE_FORMATS = dict.fromkeys([14, *range(27, 32), 36, *range(50, 55), 57, 58], "yyyy-mm-dd") | {
    **dict.fromkeys([32, 34, 55], "h:mm"),
    **dict.fromkeys([33, 35, 56], "h:mm:ss"),
    22: "yyyy-mm-dd h:mm",
}
# openpyxl's table lacks a separator in these.
_CORRECTED_FORMATS = {44: '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', 47: "mm:ss.0"}


class Styles:
    """A style is an index into the workbook's `cellXfs`."""

    def __init__(self, package: Package) -> None:
        self._package = package
        self._part_name = next(
            (
                relationship.target
                for relationship in package.get_relationships(package.workbook_part, "styles")
            ),
            "",
        )
        self._codes: dict[int, str] = BUILTIN_FORMATS | _LOCALE_FORMATS | _CORRECTED_FORMATS
        self._format_ids = [0]
        self._derived_styles: dict[tuple[int, int], int] = {}
        if self._part_name:
            root = package.parse_part(self._part_name)
            for entry in root.iterfind("{*}numFmts/{*}numFmt"):
                self._codes[int(entry.attrib["numFmtId"])] = entry.attrib["formatCode"] or GENERAL
            self._format_ids = [int(xf.get("numFmtId", 0)) for xf in root.iterfind("{*}cellXfs/{*}xf")]

    def get_format_id(self, style: int) -> int:
        return self._format_ids[style] if style < len(self._format_ids) else 0

    def get_number_format(self, style: int) -> str:
        code = self._codes.get(self.get_format_id(style), GENERAL)
        return GENERAL if code.lower() in ("general", "@") else code

    def register_format(self, code: str) -> int:
        """Return the id of the custom number format `code`, which is added if the workbook lacks it."""
        for format_id, existing_code in self._codes.items():
            if existing_code == code and format_id >= FIRST_CUSTOM_ID:
                return format_id
        format_id = max(FIRST_CUSTOM_ID, max(self._codes) + 1)
        self._codes[format_id] = code
        if self._part_name:
            xml = self._package.read_text(self._part_name)
            if not compile_element("numFmts").search(xml):
                xml = re.sub(r"<(\w+:|)styleSheet\b[^>]*>", r"\g<0><\1numFmts/>", xml, count=1)
            child = f'numFmt numFmtId="{format_id}" formatCode={quoteattr(code)}/>'
            xml = append_children(xml, "numFmts", "numFmt", lambda prefix: f"<{prefix}{child}")
            self._package.replace_part(self._part_name, xml)
        return format_id

    def derive_style(self, style: int, format_id: int) -> int:
        """Return a style with the font, fill and border of `style`, and the number format `format_id`."""
        if self.get_format_id(style) == format_id or not self._part_name:
            return style
        if (style, format_id) not in self._derived_styles:
            xml = self._package.read_text(self._part_name)
            cell_styles = compile_element("cellXfs").search(xml)
            entries = [*compile_element("xf").finditer(cell_styles[0] if cell_styles else "")]
            if style >= len(entries):
                return style
            entry = set_attribute(entries[style][0], "numFmtId", str(format_id))
            entry = set_attribute(entry, "applyNumberFormat", "1")
            self._package.replace_part(
                self._part_name, append_children(xml, "cellXfs", "xf", lambda _: entry)
            )
            self._derived_styles[style, format_id] = len(self._format_ids)
            self._format_ids.append(format_id)
        return self._derived_styles[style, format_id]
