import csv
import gzip

import numpy as np
import pytest
from astropy.table import MaskedColumn, Table
from hypothesis import example, given
from hypothesis import strategies as st

from simlens.runtime import table_formats
from simlens.runtime.errors import InputError
from simlens.runtime.tables import read_table, write_table

CLEAN = "name,z_lens,detected\n0001,0.25,true\n1e5,1.125,false\n"
EXPECTED = [("0001", 0.25, True), ("1e5", 1.125, False)]


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, required=("name",)):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv", required)

    return save_and_read


def values(rows):
    return [(row.text("name"), row.number("z_lens"), row.boolean("detected")) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " ,\u00a0 "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("name,z_lens", "Name,Z Lens"),
        CLEAN.replace("true", "YES").replace("false", "0"),
        CLEAN.replace("0.25", '"0,25"').replace("1.125", '"1,125"'),
        'My lenses, 2" apart\n\n' + CLEAN,
        "# " + CLEAN + "# dropped,0.5,true\n#end\n",
        CLEAN.replace("1e5", "name,z_lens,detected\n1e5"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", " \t  ").replace("\n", "\r\n"),
        "My lenses, by name\n\n# " + CLEAN.replace(",", " ") + "# dropped 0.5 true\n",
        "#\n" * 200 + CLEAN.replace("detected\n", "detected\n ,mag, \n----,---,-\n").replace(",", "\t"),
        "|name|z_lens|detected|\n|:--|---|---|\n|0001|0.25|true|\n|1e5|1.125|false|\n",
    ],
)
def test_tables_as_people_save_them(read, content):
    assert values(read(content, ["name", "z_lens"])) == EXPECTED


@pytest.mark.parametrize(
    "form",
    ["votable", *(f"ascii.{name}" for name in ("ipac", "mrt", "basic", "commented_header", "fixed_width_two_line"))],
)
def test_formats_of_astronomy_whatever_the_suffix(tmp_path, form):
    rows = [("0001", 0.25, "true"), ("SDSS J1", 1.125, "false")]
    table = Table(rows=rows, names=["name", "z_lens", "detected"])
    table["mass"] = MaskedColumn([0.5, 0], mask=[False, True], unit="solMass")
    table.write(tmp_path / "t.txt", format=form)
    loaded = read_table(tmp_path / "t.txt", ["name", "z_lens"])
    assert values(loaded) == [("0001", 0.25, True), ("SDSS J1", 1.125, False)]
    assert [row.number("mass", None) for row in loaded] == [0.5, None]


def test_a_row_above_dashes_is_not_taken_for_units(read):
    assert read("name,z_lens\na,0.2\n---,---\n")[0].text("name") == "a"


@pytest.mark.parametrize("version", ["inf", "-inf", "0", "-1", "1.5", "one"])
def test_a_nonsensical_version_is_named(read, version):
    with pytest.raises(InputError, match=f"row 2: format_version is '{version}'"):
        read(f"name,format_version\na,{version}\n")[0].check_format("table", 2)


def test_only_a_later_version_is_refused(read):
    *known, later = read("name,format_version\na,1\nb,2.0\nc,\nd,3\n")
    for row in known:
        row.check_format("table", 2)
    with pytest.raises(InputError, match="format 3"):
        later.check_format("table", 2)


@pytest.mark.parametrize("suffix", ["ecsv", "fits", "fits.gz"])
def test_typed_formats(tmp_path, suffix):
    table = Table(rows=EXPECTED, names=["NAME", "z_lens", "detected"])
    table["mass"] = MaskedColumn(np.float32([0.1, 0]), mask=[False, True])
    table["vector"] = np.ones((2, 3))
    table.write(tmp_path / f"t.{suffix}")
    rows = read_table(tmp_path / f"t.{suffix}", ["name"])
    assert values(rows) == EXPECTED
    assert [row.number("mass", None) for row in rows] == [0.1, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column name"),
        ("label,z_lens\na,1\n", "no column name.*label, z_lens"),
        ("name,z_lens,Z_LENS\na,1,2\n", "two columns named z_lens"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("1e5", "é").encode("cp1252"), "not UTF-8"),
        (gzip.compress(CLEAN.encode()), "not UTF-8"),
        ("# %ECSV 1.0\nname\n", "as ECSV"),
        ("<?xml version='1.0'?><VOTABLE><RESOURCE>", "as VOTable"),
        ("Byte-by-byte Description\n", "as MRT"),
        ("name z_lens\nSDSS J1 0.2\n", "separated by spaces"),
        ("SIMPLE  = broken", "as FITS"),
        (CLEAN.replace("0001", '"0001'), "row 2: a double quote"),
        ("Title\n\n" + CLEAN.replace("1.125", "high"), "row 5: z_lens is 'high', which is not a number"),
        (CLEAN.replace("0.25", "1_0"), "not a number"),
        (CLEAN.replace("0.25", ""), "row 2: z_lens is empty"),
        (CLEAN.replace("0.25", "NaN"), "row 2: z_lens is 'NaN'"),
        (CLEAN.replace("true", "maybe"), "row 2: detected is 'maybe'"),
        (CLEAN.replace("0.25", "0,25"), "row 2: 4 cells under 3 columns"),
        (CLEAN.replace("0001", "#1"), "row 2: '#1' could be a comment"),
        (CLEAN.replace("1.125", '"1,125"'), "row 3.*write 1.1250 or 1125"),
        (CLEAN.replace(",", ";").replace("0.25", "0,25"), "row 3.*write 1.1250 or 1125"),
        ("name\na\n", "row 2: there is no column z_lens"),
    ],
)
def test_faults_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        values(read(content))


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_table(path, ["name"])


def test_defaults(read):
    (row,) = read("name,a,b,c\nNA,,n/a\n")
    assert row.text("name") == "NA"
    assert (row.text("a", "x"), row.number("b", None), row.boolean("c", False)) == ("x", None, False)
    assert row.number("absent", 2.0) == 2.0


def test_limits(read, tmp_path):
    assert table_formats.MAX_TABLE_ROWS >= 1_000_000
    with pytest.raises(InputError, match="over the limit of 2,000,000"):
        read("name\n" + "a\n" * (table_formats.MAX_TABLE_ROWS + 1))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table_formats.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="512 MiB"):
        read_table(tmp_path / "huge.csv", ["name"])


def test_written_values(tmp_path):
    row = {
        "a": np.True_,
        "b": False,
        "c": None,
        "d": np.float32("nan"),
        "e": np.float32(-0.1),
        "f": np.int64(-3),
    }
    write_table(tmp_path / "t.csv", "abcdefg", iter([row]))
    assert (tmp_path / "t.csv").read_bytes() == b"a,b,c,d,e,f,g\ntrue,false,,,-0.1,-3,\n"


def test_a_failed_write_keeps_the_old_table(tmp_path):
    def rows():
        yield {"name": "new"}
        raise OSError("disk full")

    write_table(tmp_path / "t.csv", ["name"], [{"name": "old"}])
    with pytest.raises(OSError, match="disk full"):
        write_table(tmp_path / "t.csv", ["name"], rows())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["name\nold\n"]


@given(
    st.lists(st.text(min_size=1) | st.text("'\"=+-@#,; \t\r\n1.", min_size=1), max_size=20),
    st.floats(allow_nan=False),
)
@example(["=1+1", "'=1+1", "'t Hooft", " ", "a '", "# b", "0001", "name", "nan", "1,5", "a\rb"], 1.125)
def test_round_trip(tmp_path, names, score):
    path = tmp_path / "t.csv"
    write_table(path, ["name", "score"], ({"name": name, "score": score} for name in names))
    rows = read_table(path, ["name", "score"])
    assert [(row.text("name"), row.number("score")) for row in rows] == [(name, score) for name in names]
    with path.open(encoding="utf-8", newline="") as file:
        assert not any(cells[0].startswith(tuple("=+-@\t\r")) for cells in csv.reader(file))
