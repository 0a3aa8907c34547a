import csv
import io
import unicodedata

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skinray.errors import InputError
from tests.support.sources import make_jpeg_files, read_samples, write_files

ROWS = [
    ["image", "label", "group", "concept:blue veil", "age", "site"],
    ["img/a.jpg", "melanoma", "p1", "1", "61", "back, upper"],
    ["img/b é.jpg", "blue nevus", "p1", "0", "", "arm"],
    ["img/c [1].png", "blue nevus", "p2", "", "40", "leg"],
]


def format_csv(rows, **dialect) -> str:
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def format_xlsx(*sheets, merge: str | None = None) -> bytes:
    book = openpyxl.Workbook()
    file = io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"sheet {number}")
        for row in rows:
            sheet.append([float(cell) if cell.isdigit() else cell or None for cell in row])
        if merge:
            sheet.merge_cells(merge)
    book.save(file)
    return file.getvalue()


def replace_column(name: str, cells: list[str]) -> list[list[str]]:
    index = ROWS[0].index(name)
    return [ROWS[0], *([*row[:index], cell, *row[index + 1 :]] for row, cell in zip(ROWS[1:], cells, strict=True))]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    files = make_jpeg_files(*(row[0] for row in ROWS[1:])) | {"img/a.json": "{}", "img/._a.jpg": ""}
    return write_files(tmp_path_factory.mktemp("table"), files)


@pytest.fixture(scope="module")
def read_rows(directory):
    def read_table_content(content, **columns):
        write_files(directory, {"labels": content})
        return read_samples(f"{directory}/labels", "csv", **columns)[0].drop(columns="_line")

    return read_table_content


def test_csv_reads_a_clean_table(read_rows, directory):
    rows = read_rows(format_csv(ROWS))
    assert rows["label"].to_dict() == {"a": "melanoma", "b é": "blue nevus", "c [1]": "blue nevus"}
    assert rows["_uri"].tolist() == [f"{directory}/{row[0]}" for row in ROWS[1:]]
    assert rows["concept:blue veil"].tolist() == [True, False, None]
    assert rows["age"].sum() == 101
    assert rows.loc["a", "site"] == "back, upper"


TABLE_VARIANTS = {
    "semicolons": format_csv(ROWS, delimiter=";"),
    "tabs": format_csv(ROWS, delimiter="\t"),
    "quoted semicolons": format_csv(ROWS, delimiter=";", quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + format_csv(ROWS),
    "crlf": format_csv(ROWS, lineterminator="\r\n"),
    "cr": format_csv(ROWS, lineterminator="\r"),
    "title": "sep=;\nImage study, 2024;;\n\n" + format_csv(ROWS, delimiter=";"),
    "empty rows and columns": format_csv([[], *(each for row in ROWS for each in (["", *row, ""], [""] * 8))]),
    "repeated header and rows": format_csv(ROWS + ROWS),
    "upper case": format_csv([[cell.upper() for cell in row[:2]] + row[2:] for row in ROWS]),
    "header case": format_csv([[f" {cell.title()} " for cell in ROWS[0]], *ROWS[1:]]),
    "reordered": format_csv([row[::-1] for row in (ROWS[0], *ROWS[:0:-1])]),
    "label spacing": format_csv(replace_column("label", [" Melanoma", "blue\u00a0 nevus", "BlueNevus "])),
    "yes and no": format_csv(replace_column("concept:blue veil", ["Yes", "FALSE", "n/a"])),
    "ids": format_csv(replace_column("image", ["A", "b é", "C [1]"])),
    "windows paths": format_csv(replace_column("image", [".\\img\\a.jpg", "img\\b é.jpg", "c [1].png"])),
    "decomposed accents": unicodedata.normalize("NFD", format_csv(ROWS)),
    "xlsx": format_xlsx([["about this study"]], [["Title"], [], *ROWS]),
    "xlsx merged": format_xlsx(replace_column("group", ["p1", "", "p2"]), merge="C2:C3"),
    "parquet": pd.read_csv(io.StringIO(format_csv(ROWS))).set_axis([7, 3, 5]).to_parquet(),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_csv_reads_every_variant_of_a_table_identically(read_rows, variant):
    pd.testing.assert_frame_equal(read_rows(TABLE_VARIANTS[variant]), read_rows(format_csv(ROWS)))


def test_csv_resolves_absolute_paths_uris_and_parent_directories(read_rows, directory):
    cells = [
        f"{directory}/img/A.JPG",
        f"file://{directory}/img/b é",
        f"../{directory.rpartition('/')[2]}/img/c [1].png",
    ]
    pd.testing.assert_frame_equal(read_rows(format_csv(replace_column("image", cells))), read_rows(format_csv(ROWS)))


def test_column_options_name_other_columns(read_rows):
    table = format_csv([["File Name", "dx", "who", "Blue Veil", "age", "site"], *ROWS[1:]])
    rows = read_rows(table, image="file_name", labels=["DX"], group="who", concepts=["blue veil"])
    pd.testing.assert_frame_equal(rows.drop(columns="who"), read_rows(format_csv(ROWS)))


def test_sheet_option_selects_a_sheet(read_rows):
    assert len(read_rows(format_xlsx(ROWS, ROWS[:2]), sheet="Sheet 1")) == 1


INVALID_TABLES = {
    "is empty": "",
    "not in the UTF-8 encoding .see line 3": format_csv(ROWS).encode("cp1252"),
    "NUL bytes": format_csv(ROWS[:2]).encode("utf-16-le"),
    "no column named 'label'.*image, diagnosis.*--label-column": "image;diagnosis\na;x\n",
    "2 columns named 'label'": "image,label,Label\na,x,y\n",
    "row 2: there are more cells": "image,label\na,nevus, blue\n",
    "row 2: a quotation mark": 'image,label\na,"nevus\nb é,nevus\n',
    "row 3.*'concept:blue veil' holds 'maybe'": format_csv(replace_column("concept:blue veil", ["1", "maybe", "0"])),
    "row 2.*'holdout'.*train, val, test": "image,label,split\na,x,holdout\n",
    "row 2.*only local paths and s3": "image,label\nhttps://example.invalid/a.jpg,x\n",
    "several sheets": format_xlsx(ROWS, ROWS),
    "not a readable .xlsx": format_xlsx(ROWS)[:300],
    "no usable image .image file is missing: other/a.jpg.*--images": "image,label\nother/a.jpg,x\n",
}


@pytest.mark.parametrize("cause", INVALID_TABLES)
def test_csv_refuses_an_invalid_table_with_its_cause(read_rows, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(INVALID_TABLES[cause])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.text('ab,;"\n\r\t /\\.~:é\0', max_size=30) | st.text(max_size=30))
def test_csv_returns_rows_or_an_input_error_for_any_text(read_rows, text):
    try:
        assert len(read_rows(f"image,label\n{text}"))
    except InputError as error:
        assert str(error)


def test_csv_counts_rows_without_a_label_or_a_file(directory):
    write_files(directory, {"gaps.csv": "image,label\na,unknown\nb é,\nmissing,x\n,x\nc [1],N/A\n"})
    rows, source = read_samples(f"{directory}/gaps.csv", "csv")
    assert rows["label"].to_dict() == {"a": "unknown"}
    assert source.dropped == {"no label": ["b é", "c [1]"], "image file is missing": ["missing", "row 5"]}


def test_csv_refuses_an_ambiguous_name_and_accepts_distinct_paths(tmp_path):
    write_files(tmp_path, make_jpeg_files("x/a.jpg", "y/a.jpg"))
    write_files(tmp_path, {"ids.csv": "image,label\na,p\n", "paths.csv": "image,label\nx/a,p\ny/A.jpg,q\n"})
    with pytest.raises(InputError, match="row 2: 'a' matches 2 files"):
        read_samples(tmp_path / "ids.csv", "csv")
    assert read_samples(tmp_path / "paths.csv", "csv")[0]["label"].to_dict() == {"x/a.jpg": "p", "y/a.jpg": "q"}


def test_other_columns_avoid_reserved_names_and_keep_codes_as_text(read_rows):
    rows = read_rows("image,label,id,_uri,zip\na,x,7,here,01234\n")
    assert rows.loc["a", ["source_id", "source__uri", "zip"]].tolist() == [7, "here", "01234"]


ONE_HOT_TABLES = {
    "diagnoses and a flag": "image,MEL,NV,UNK,biopsied\na,1,0,0,1\nb é,0,1,0,1\nc [1],0,0,1,0\n",
    "blank for zero": "image,MEL,NV,UNK\na,1.0,,\nb é,,1.0,\nc [1],,,1.0\n",
    "exponents": "image,MEL,NV,UNK\na,1.000e+00,0,0\nb é,0.000e+00,1,0\nc [1],0,0,1E+00\n",
    "summary column": "image,malignant,MEL,NV,UNK\na,True,1,0,0\nb é,False,0,1,0\nc [1],False,0,0,1\n",
}


@pytest.mark.parametrize("variant", ONE_HOT_TABLES)
def test_csv_detects_one_hot_columns(read_rows, variant):
    assert read_rows(ONE_HOT_TABLES[variant])["label"].tolist() == ["mel", "nv", "unk"]


def test_csv_detects_one_hot_columns_of_other_classes_only_if_there_is_nothing_else(read_rows):
    assert read_rows("image,x,y\na,1,0\nb é,0,1\n")["label"].tolist() == ["x", "y"]
    with pytest.raises(InputError, match="no column named 'label'"):
        read_rows("image,dx,male,female\na,mel,1,0\nb é,nv,0,1\n")


def test_csv_takes_repeated_label_columns_as_one_hot(read_rows):
    table = "image,mel,nv,scar\na,1,0,1\nb é,0,1,0\n"
    with pytest.raises(InputError, match=r"row 2.*both mel and scar.*--label-column"):
        read_rows(table)
    assert read_rows(table, labels=["MEL", "NV"])["label"].tolist() == ["mel", "nv"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["nv", "nev", "nv"], ["nv"] * 3),
        (["melanoma.", "melanoma", "Malignant Melanoma"], ["malignant melanoma"] * 3),
        (["naevus", "naevus", "Nevi"], ["naevus"] * 3),
        (["type-a", "type_a", "type-a"], ["type-a"] * 3),
        (["melanoma", "melanoma in situ", "melanoma?"], ["melanoma", "melanoma in situ", "melanoma?"]),
        (["braf+", "braf-", "braf"], ["braf+", "braf-", "braf"]),
        (["1.5", "15", "1-5"], ["1.5", "15", "1-5"]),
    ],
)
def test_csv_merges_synonyms_into_the_most_frequent_label(read_rows, labels, expected):
    assert read_rows(format_csv(replace_column("label", labels)))["label"].tolist() == expected
