import csv
import json
from pathlib import Path

import openpyxl
import pytest
from nltk.metrics.agreement import AnnotationTask
from runs import write_fake_run

from inrole.cli import main
from inrole.evaluation.ratings import read_ratings
from inrole.evaluation.sheets import write_sheets


@pytest.fixture
def study():
    sheets = write_sheets(
        [write_fake_run("poor", 0.1, mark="=1+1 é"), write_fake_run("good", 0.9, lr=2)], "study", samples=10
    )
    return sheets, json.loads(Path("study/key.json").read_text())["items"]


def read_sheet_rows(path):
    return [["" if cell is None else cell for cell in row] for row in openpyxl.load_workbook(path).active.values]


def get_rating(item):
    return (item["system"] == "good") + ((item["example"][0] + item["rater"]) % 3 == 0)


def fill_sheet(path, items):
    return [row[:4] + [get_rating(items[row[0]])] * 3 if row[0] in items else row for row in read_sheet_rows(path)]


def write_csv(rows, path, encoding="utf-8", **dialect):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def test_sheets_are_blind_shuffled_and_contain_only_strings(study):
    sheets, items = study
    orders = [
        [(items[row[0]]["example"], items[row[0]]["system"]) for row in read_sheet_rows(path)[2:]] for path in sheets
    ]
    assert sorted(orders[0]) == sorted(orders[1]) and orders[0] != orders[1] and len(orders[0]) == 20
    assert {system for _, system in orders[0][::2]} == {"poor", "good"}
    cells = [cell for row in openpyxl.load_workbook(sheets[0]).active for cell in row if cell.value]
    assert {cell.data_type for cell in cells} == {"s"} and any(cell.value.startswith("=1+1") for cell in cells)
    assert not any(name in cell.value for cell in cells for name in ("poor", "good"))
    with pytest.raises(FileExistsError):
        write_sheets(["poor"], "study")


def test_ratings_are_read_in_any_format_and_encoding(study, capsys):
    sheets, items = study
    first, second, third = (fill_sheet(path, items) for path in sheets)
    workbook = openpyxl.Workbook()
    for row in first:
        workbook.active.append(row)
    workbook.save(sheets[0])
    write_csv(first, "study/sheets/rater-1.csv")  # a duplicate, which must not count twice
    second[2:] = sorted([row[0].lower(), *row[1:4], *(f"{x},0" for x in row[4:])] for row in second[2:])
    write_csv([*second, [""] * 7], "study/sheets/Copy of mine.CSV", "cp1252", delimiter=";")
    write_csv(
        [[str(cell).upper() for cell in reversed(row)] for row in third], "study/x.tsv", "utf-8-sig", delimiter="\t"
    )
    result = read_ratings("study")
    for system in ("poor", "good"):
        ratings = [get_rating(item) for item in items.values() if item["system"] == system]
        assert result.means[system]["coherence"] == pytest.approx(sum(ratings) / len(ratings))
    task = AnnotationTask(
        [(item["rater"], (item["system"], *item["example"]), get_rating(item)) for item in items.values()]
    )
    assert result.kappa["fluency"] == pytest.approx(task.pi())
    main(["ratings", "study"])
    assert "3 of 3 raters" in capsys.readouterr().out


def test_blank_rating_excludes_example_for_all_systems(study):
    rows = fill_sheet(study[0][0], study[1])
    rows[2][4] = ""
    write_csv(rows, "study/one.csv")
    result = read_ratings("study")
    assert result.means["good"]["fluency"] - result.means["poor"]["fluency"] == pytest.approx(1)
    assert "2 of 60 ratings are left out" in result.notes[1] and "κ needs two raters" in result.notes[2]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (4, "3", "fluency is '3', not an integer from 0 to 2"),
        (5, "1.5", "coherence is '1.5'"),
        (0, "X", "'X' is not in"),
    ],
)
def test_invalid_cell_error_names_file_and_line(study, column, value, message):
    rows = fill_sheet(study[0][0], study[1])
    rows[2][column] = value
    write_csv(rows, "study/one.csv")
    with pytest.raises(ValueError, match=rf"one\.csv, line \d+: .*{message}"):
        read_ratings("study")


def test_missing_or_conflicting_ratings_are_rejected(study):
    with pytest.raises(ValueError, match="No sheet"):
        read_ratings("study")
    rows = fill_sheet(study[0][0], study[1])
    write_csv(rows, "study/one.csv")
    rows[2][4] = (rows[2][4] + 1) % 3
    write_csv(rows, "study/two.csv")
    with pytest.raises(ValueError, match="Keep one sheet per rater"):
        read_ratings("study")


def test_message_log_defaults_to_mcp_scales():
    [sheet] = write_sheets([write_fake_run("a", 0.5, users=3)], "study", raters=1)
    assert read_sheet_rows(sheet)[1][4:] == ["readability", "informativeness", "personalisation"]
