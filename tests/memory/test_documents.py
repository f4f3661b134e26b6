"""PDF, Word, HTML, CSV and Excel files, written by other libraries than those that read them where there is one."""

import io
import re
import sys
import zipfile
from datetime import date
from types import SimpleNamespace

import docx
import openpyxl
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF
from PIL import Image

from tests.memory.reading import cited, read
from waypost import Knowledge
from waypost.memory.documents import excel, process, reading

PRICES = "| Part | Net |\n| --- | --- |\n| Café pump | 1,5 |\n| 滤芯 | 20 |"


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def pdf(*pages, password=None):
    """None stands for a scanned page."""
    document = FPDF()
    document.set_font("helvetica")
    if password is not None:
        document.set_encryption("owner", password)
    for text in pages:
        document.add_page()
        if text is None:
            document.image(Image.new("L", (21, 29), 200), 0, 0, 210, 297)
        else:
            document.multi_cell(0, text=text)
    return bytes(document.output())


def word():
    document = docx.Document()
    document.add_heading("退款", 1)
    paragraph = document.add_paragraph("Refunds take ")
    for change, tag, text in (("del", "delText", "30"), ("ins", "t", "14")):
        xml = f'<w:{change} {nsdecls("w")} w:id="1" w:author="A"><w:r><w:{tag}>{text}</w:{tag}></w:r></w:{change}>'
        paragraph._p.append(parse_xml(xml))
    document.add_comment(paragraph.add_run(" days."), "secret")
    paragraph.add_run(" secret").font.hidden = True
    document.add_picture(io.BytesIO(Image.new("L", (9, 9))._repr_png_()))
    table = document.add_table(3, 2)
    table.cell(1, 0).merge(table.cell(2, 0))
    for place, text in {(0, 0): "Region", (0, 1): "Fee", (1, 0): "North", (1, 1): "1", (2, 1): "2"}.items():
        table.cell(*place).text = text
    return saved(document)


def workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "价格"
    rows = [
        ["Price list"],
        [],
        ["Part", "Cost", "Price", None, "From"],
        [None, None, "Net", "VAT"],
        [42, "secret", 0.1 + 0.2, 0.19, date(2026, 5, 8)],
        [None, "secret", 7, 0.07],
        ["secret"],
    ]
    for row in rows:
        sheet.append(row)
    for cells in ("A1:E1", "A3:A4", "C3:D3", "A5:A6"):
        sheet.merge_cells(cells)
    for cell, form in {"A5": "0000", "C5": "[$€-407]0.00", "D5": "0%", "D6": "0%", "XFD1048576": "0%"}.items():
        sheet[cell].number_format = form
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[7].hidden = True
    (hidden := book.create_sheet("Margins")).append(["secret", 1])
    hidden.sheet_state = "hidden"
    return saved(book)


def test_a_folder_of_documents_is_cited_by_page_sheet_and_heading_and_shows_what_a_person_sees(tmp_path, caplog):
    (folder := tmp_path / "d").mkdir()
    (folder / "a.pdf").write_bytes(pdf("Welcome.", None, "# Refunds take 14 days.", password=""))
    (folder / "b.docx").write_bytes(word())
    (folder / "broken.docx").write_bytes(word()[:5000])
    (folder / "c.XLSX").write_bytes(workbook())
    (folder / "d.html").write_text("<title>Shop</title><h1>Hours</h1><p># 9 to 5<script>secret()</script>")

    assert cited(folder) == [
        ("d/a.pdf > page 1", "Welcome."),
        ("d/a.pdf > page 3", "# Refunds take 14 days."),
        ("d/b.docx > 退款", "Refunds take 14 days.\n\n| Region | Fee |\n| --- | --- |\n| North | 1 |\n| North | 2 |"),
        (
            "d/c.XLSX > 价格",
            "Price list\n\n| Part | Price Net | Price VAT | From |\n| --- | --- | --- | --- |\n"
            "| 0042 | €0.3 | 19% | 2026-05-08 |\n| 0042 | 7 | 7% |  |",
        ),
        ("d/d.html > Hours", "\\# 9 to 5"),
    ]
    scanned, broken = caplog.messages
    assert "a.pdf has a scanned picture in place of text on page 2" in scanned
    assert "broken.docx is damaged" in broken


@pytest.mark.filterwarnings("ignore::bs4.XMLParsedAsHTMLWarning")
@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<?xml version='1.0'?><p>A <a href='/secret'>link</a><!-- secret --><img src='secret.png'>", "A link"),
        ("<nav>secret</nav><style>secret</style><p hidden>secret<p style='DISPLAY: none'>secret<p>Open", "Open"),
        ("<p style='font-size:0'>secret<p style='font-size:0.9em'>Small print", "Small print"),
        (
            "<div style='font-size:0'>secret<p>secret<p style='font-size:2em'>secret<p style='font-size:9pt'>A</div>",
            "A",
        ),
        ("<ul style='font-size: 0px'><li class=column><b>Open</b></li></ul>", "* Open"),
        ("<div style='visibility:hidden'><p>secret<p style='visibility:visible'>Open</div>", "Open"),
        ("<p style='backface-visibility:hidden;fill-opacity:0'>Open<p style='opacity:0.0 !important'>secret", "Open"),
        ("<p style='opacity:0;transform:translateY(20px)'>Fades in", "Fades in"),
        ("<header>One</header><footer>Two</footer>", "One\n\nTwo"),
        ("<table><tr><td><h2>Hours</h2>9 to 5</td><td>Call us</td></tr></table>", "## Hours\n\n9 to 5\n\nCall us"),
        ("<table><tr><th>A<th>B<tr><td>x|y<br>z<td><p>1<p>2</table>", "| A | B |\n| --- | --- |\n| x\\|y z | 1 2 |"),
        ("<meta charset=gb2312><p>朱镕基".encode("gbk"), "朱镕基"),
        ("<meta charset=iso-8859-1><p>café 20 €".encode("cp1252"), "café 20 €"),
        ("<meta charset=iso-8859-1><p>Saved again: café", "Saved again: café"),
        ("<meta charset=nonsense><p>café", "café"),
    ],
)
def test_a_web_page_gives_what_a_browser_shows(tmp_path, page, text):
    assert read(tmp_path, "page.html", page) == text


@pytest.mark.parametrize(
    "data",
    [
        'Part,Net\nCafé pump,"1,5"\n滤芯,20\n',
        "\ufeffPart;Net\r\nCafé pump;1,5\r\n滤芯;20",
        "Part\tNet\r\nCafé pump\t1,5\r\n滤芯\t20\r\n".encode("utf-16"),
        "sep=;\nPart;Net\nCafé pump;1,5\n滤芯;20\n",
        '\nPart, Net,,\n,,,\n"Café\npump", "1,5",,\n\n滤芯, 20,,\n',
    ],
)
def test_a_csv_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, "prices.csv", data) == PRICES


@pytest.mark.parametrize(
    ("second", "header"),
    [
        (",,万元", "| Part | Maker | Net 万元 |"),
        (",Acme,", "| Part | Maker | Net |"),
        ("Hose,,n/a", "| Part | Maker | Net |"),
    ],
)
def test_a_row_of_units_joins_the_header_and_a_row_with_gaps_does_not(tmp_path, second, header):
    assert read(tmp_path, "a.csv", f"Part,Maker,Net\n{second}\nPump,Acme,20\n").startswith(f"{header}\n")


def test_a_title_is_no_header_and_a_second_table_has_its_own(tmp_path):
    data = "Prices\n\nPart;Net\nCafé pump;1,5\n滤芯;20\n\nShops\nCity;Staff\nOslo;3\n"

    assert read(tmp_path, "two.csv", data) == (
        f"Prices\n\n{PRICES}\n\nShops\n\n| City | Staff |\n| --- | --- |\n| Oslo | 3 |"
    )


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pdf", lambda: pdf(None, None), "scanned picture in place of text on every page"),
        ("a.pdf", lambda: pdf("Hello", password="x"), "is encrypted"),
        ("a.pdf", lambda: pdf("Hello")[:300], "is damaged, or is no PDF file"),
        ("a.xlsx", lambda: b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "is encrypted"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0", "Office 97-2003"),
        ("a.xlsx", word, "is no Excel file"),
        ("a.docx", lambda: saved(docx.Document()), "holds no text"),
        ("a.html", lambda: "<div>" * 2000 + "x", "nested too deeply"),
        ("a.csv", lambda: "名称,价格".encode("gbk"), "not UTF-8"),
        ("a.csv", lambda: 'a,b\n"1,2\n3,4\n', "quotation mark"),
        ("a.csv", lambda: b"," * (reading.MAX_TEXT_BYTES + 1), "over the limit"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(tmp_path, name, make, cause):
    problem = read(tmp_path, name, make())

    assert name in problem and cause in problem


def test_an_archive_that_unpacks_to_too_much_is_refused_unopened(tmp_path, monkeypatch):
    monkeypatch.setattr("waypost.memory.documents.office.MAX_XML_BYTES", 10**6)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 2 * 10**6)

    assert "unpacks to more than" in read(tmp_path, "a.docx", file.getvalue())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_file_that_takes_too_much_memory_costs_only_itself(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reading, "MAX_MEMORY_BYTES", 300_000_000)
    (tmp_path / "a.html").write_text("<table><tr>" + "<td colspan=1000 rowspan=1000>x" * 100 + "<tr>" * 1000)
    (tmp_path / "b.html").write_text("Fine")

    assert [text for _, text in cited(tmp_path)] == ["Fine"]
    assert "a.html takes too much memory" in caplog.text


@pytest.mark.sqlite_only
async def test_a_file_that_takes_too_long_is_given_up_and_tried_again_later(
    plain_memory, tmp_path, monkeypatch, caplog
):
    (path := tmp_path / "a.html").write_text("Slow")
    knowledge, clock = Knowledge(path), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("waypost.memory.knowledge.time", clock)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "MAX_SECONDS", 0)
        assert await plain_memory.look_up(knowledge, "slow") == []
    assert "a.html takes more than 0 s" in caplog.text
    assert await plain_memory.look_up(knowledge, "slow") == []

    clock.monotonic = lambda: 60

    assert [each.text for each in await plain_memory.look_up(knowledge, "slow")] == ["Slow"]


def test_word_text_that_a_style_hides_is_left_out(tmp_path):
    document = docx.Document()
    document.styles.add_style("Note", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
    document.styles.add_style("Aside", WD_STYLE_TYPE.PARAGRAPH).base_style = document.styles["Note"]
    document.styles.add_style("Answer", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.add_paragraph("One").add_run("secret", "Answer")
    document.add_paragraph("secret", "Aside").add_run("Two").font.hidden = False

    assert read(tmp_path, "a.docx", saved(document)) == "One\n\nTwo"


def test_word_paragraphs_have_the_numbers_that_word_shows(tmp_path):
    document = docx.Document()
    levels = [("chineseCounting", "第%1条", 109), ("decimal", "%2.", 1), ("lowerLetter", "%2(%3)", 1)]
    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="{start}"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/>'
        "</w:lvl>"
        for depth, (form, text, start) in enumerate([*levels, ("upperRoman", "%4", 14)])
    )
    anew = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="12"/></w:lvlOverride>'
    document.part.numbering_part.element.extend(
        parse_xml(
            f'<w:numbering {nsdecls("w")}><w:abstractNum w:abstractNumId="90">{levels}</w:abstractNum>'
            '<w:num w:numId="90"><w:abstractNumId w:val="90"/></w:num>'
            f'<w:num w:numId="91"><w:abstractNumId w:val="90"/>{anew}</w:num></w:numbering>'
        )
    )
    for list_id, depth in [(90, 0), (90, 1), (90, 2), (90, 2), (90, 3), (90, 0), (90, 1), (91, 0), (91, 0)]:
        place = document.add_paragraph("x", None if depth else "Heading 1")._p.get_or_add_pPr().get_or_add_numPr()
        place.get_or_add_ilvl().val, place.get_or_add_numId().val = depth, list_id
    for style in ("List Number", "List Bullet", "List Number"):
        document.add_paragraph("x", style)

    assert read(tmp_path, "a.docx", saved(document)).removesuffix(" x").split(" x\n\n") == [
        *("# 第一百零九条", "1.", "1(a)", "1(b)", "XIV", "# 第一百一十条", "1.", "# 第十二条", "# 第十三条"),
        *("1.", "*", "2."),
    ]


@pytest.mark.parametrize(
    ("result", "recalculates", "shown"),
    [
        ("><f>A2</f><v/>", "0", "(not calculated)"),
        ("><f>A2</f><v>0</v>", "1", "(not calculated)"),
        ("><f>A2</f><v>0</v>", "0", "0"),
        ("><f>A2</f><v>7</v>", "1", "7"),
        (' t="str"><f>A2</f><v></v>', "0", ""),
    ],
)
def test_a_formula_with_no_saved_result_is_reported(tmp_path, result, recalculates, shown):
    book = openpyxl.Workbook()
    for row in (["Net", "Total"], [7, "=A2"]):
        book.active.append(row)
    with zipfile.ZipFile(io.BytesIO(saved(book))) as source, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as copy:
        for name in source.namelist():
            part = re.sub("><f>A2</f>.*?(?=</c>)", result, source.read(name).decode())
            copy.writestr(name, part.replace('fullCalcOnLoad="1"', f'fullCalcOnLoad="{recalculates}"'))

    content = process.read(str(tmp_path / "a.xlsx"))

    assert content.sections[0].text.endswith(f"| 7 | {shown} |")
    assert ("no saved result, in Sheet!B2" in str(content.problem)) == (shown == "(not calculated)")


@pytest.mark.parametrize(
    ("format_id", "value", "shown"),
    [(31, 45420, "2024-05-08"), (58, 45420, "2024-05-08"), (32, 0.5625, "13:30:00"), (31, 13800138000, "13800138000")],
)
def test_a_date_in_one_of_chinese_excels_own_formats_is_a_date(format_id, value, shown):
    book = openpyxl.Workbook()
    for row in (["姓名", "入职"], ["张三", value]):
        book.active.append(row)
    book.active["B2"].number_format = "0"
    book.active["B2"]._style.numFmtId = format_id  # Such as 2024年5月8日. The file holds only the format's number.

    assert excel.read(saved(book), "a.xlsx").sections[0].text.endswith(f"| 张三 | {shown} |")


@pytest.mark.parametrize(
    ("number_format", "shown"),
    [
        ('"R$" #,##0.00', "R$5"),
        ("[$HK$-C04]#,##0", "HK$5"),
        ("[$CHF-807] #,##0", "CHF5"),
        ("[$₹-4009] 0", "₹5"),
        ("[$-409]#,##0;[RED]-0", "5"),
        ("\\$#,##0", "$5"),
        ('#,##0.00"万元"', "5 万元"),
        ('0\\ "kg";\\-0\\ "kg"', "5 kg"),
        ('General" m²"', "5 m²"),
        ('0.0,"k"', "5"),
        ('0\\.0,"万"', "5"),
    ],
)
def test_a_cell_keeps_its_own_currency_or_unit(number_format, shown):
    assert excel._as_shown(5, number_format) == shown
