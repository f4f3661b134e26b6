"""Reads a workbook's visible sheets, rows and columns with openpyxl."""

import re
from contextlib import suppress
from datetime import datetime, time
from io import BytesIO
from typing import Any

import openpyxl  # type: ignore[import-untyped]
from openpyxl.utils.datetime import from_excel  # type: ignore[import-untyped]

from waypost.memory.documents import office, tables
from waypost.memory.documents.content import Content, Section
from waypost.plain import shorten

_CURRENCY = re.compile(r"[A-Z]{0,2}[$€£¥￥₹₩₽฿₫]|(?<=\[)[A-Z]{3}")
_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')
# As in 0.00"元". A format that scales the number, with a closing comma or a literal point, does not match.
_UNIT = re.compile(r'(?:General|[#0,.]*[#0])\\? ?"( ?[^\W\d][^"]*)"(?:_.)?')
# A library that writes a workbook does not calculate its formulas. It saves no result, or 0 and a flag to recalculate.
_NO_RESULT = re.compile(rb"(?:</(?:\w+:)?f>|<(?:\w+:)?f [^<>]*/>)(?!\s*<(?:\w+:)?v(?: [^<>]*)?>[^<])")
_ZERO_RESULT = re.compile(rb"</(?:\w+:)?f>\s*<(?:\w+:)?v>0<")
_RECALCULATES = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_NOT_CALCULATED = "(not calculated)"
# East Asian editions have built-in formats for dates and times, as in 2024年5月8日. openpyxl takes them for numbers.
_ASIAN_DATES = {*range(27, 37), *range(50, 59)}


def read(data: bytes, path: str) -> Content:
    with office.open_archive(data, path) as archive:
        parts = (archive.read(name) for name in archive.namelist() if office.is_xml(name))
        signs = {sign for part in parts for sign in (_NO_RESULT, _ZERO_RESULT, _RECALCULATES) if sign.search(part)}
    stand_ins = (None, 0) if signs >= {_ZERO_RESULT, _RECALCULATES} else (None,)
    # openpyxl gives either formulas or results, so a workbook in which some may be missing is read twice.
    formulas = _formulas(data) if _NO_RESULT in signs or 0 in stand_ins else {}
    sections, missing = [], []
    for sheet in openpyxl.load_workbook(BytesIO(data), data_only=True, keep_links=False).worksheets:
        if sheet.sheet_state == "visible":
            for cell in (sheet[name] for name in formulas.get(sheet.title, ())):
                if cell.value in stand_ins and cell.data_type == "n":  # Empty text is a result.
                    cell.value = _NOT_CALCULATED
                    missing.append(f"{sheet.title}!{cell.coordinate}")
            sections.append(Section(tables.to_markdown(tables.rows_of(_grid(sheet))), sheet=sheet.title))
    if not missing:
        return Content(sections)
    return Content(
        sections,
        f"{path} has formulas with no saved result, in {shorten(', '.join(missing), 100)}. "
        "Open it in a spreadsheet program, recalculate it and save it.",
    )


def _formulas(data: bytes) -> dict[str, list[str]]:
    """The names of the cells that hold a formula, by sheet."""
    sheets = openpyxl.load_workbook(BytesIO(data), keep_links=False).worksheets
    return {each.title: [cell.coordinate for cell in each._cells.values() if cell.data_type == "f"] for each in sheets}


def _grid(sheet: Any) -> dict[int, dict[int, str]]:
    columns = (each for each in sheet.column_dimensions.values() if each.hidden)
    hidden_columns = {number for each in columns for number in range(each.min, each.max + 1)}
    # Rows that a filter hides are there to be read, by whoever chooses another filter.
    is_filtered = any(each.autoFilter and each.autoFilter.filterColumn for each in sheet.tables.values())
    is_filtered = is_filtered or bool(sheet.auto_filter.filterColumn)
    hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden and not is_filtered}
    grid: dict[int, dict[int, str]] = {}
    # `iter_rows` would make a cell for every gap, and a stray format in the last row leaves a million of those.
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None and column not in hidden_columns:
            grid.setdefault(row, {})[column] = _as_shown(_value(cell), cell.number_format)
    for merged in sheet.merged_cells.ranges:
        if text := grid.get(merged.min_row, {}).get(merged.min_col):
            for row in range(merged.min_row, merged.max_row + 1):
                if row in grid:
                    grid[row][merged.min_col] = text
    return {row: cells for row, cells in grid.items() if row not in hidden_rows}


def _value(cell: Any) -> object:
    if cell.data_type == "n" and cell.has_style and cell._style.numFmtId in _ASIAN_DATES:
        with suppress(OverflowError, ValueError):  # No date is that large.
            return from_excel(cell.value, cell.parent.parent.epoch)
    return cell.value


def _as_shown(value: object, number_format: str) -> str:
    """With what the cell's format adds to the meaning of a number: a percent sign, currency, unit or leading zeros."""
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value.replace(microsecond=0))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if "%" in _LITERALS.sub("", number_format):
        return f"{value * 100:.12g}%"
    if re.fullmatch("0{2,}", number_format):
        return f"{value:0{len(number_format)}.0f}"
    if unit := _UNIT.fullmatch(number_format.partition(";")[0]):
        return f"{value:.15g} {unit[1].strip()}"
    currency = _CURRENCY.search(re.sub(r"\[(?!\$)[^]]*]|\[\$-[^]]*]|[\\\"]", "", number_format).replace("[$", "["))
    return f"{currency[0] if currency else ''}{value:.15g}"
