import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seqdraft import SeqdraftError
from tests.documents.models import copy, shout


@pytest.mark.parametrize(
    ("format", "source", "expected"),
    [
        ("csv", 'id,text\n1,"a, ""b"""\n2,\n', 'id,text,output\n1,"a, ""b""","A, ""B"""\n2,,\n'),
        ("csv", '\ufeff"Text";"n"\r\n"a\r\n\r\nb";1,5', '\ufeff"Text";"n";output\r\n"a\r\n\r\nb";1,5;"A\r\n\r\nB"'),
        ("csv", "Text,\n\nid, TEXT \n\n1, a\n,\n2\n", "Text,\n\nid, TEXT ,output\n\n1, a,A\n,,\n2,,\n"),
        ("csv", "sep=;\nid;text\r1;a;\r", "sep=;\nid;text;;output\r1;a;;A\r"),
        ("csv", "text\nyes, sir\n", 'text;output\nyes, sir;"YES, SIR"\n'),
        ("csv", "text,Output\na {b},c", "text,Output,output_2\na {b},c,A {b}"),
        ("csv", "text\n=a\n-5\n- b\n@c d\n", "text,output\n=a,'=A\n-5,-5\n- b,'- B\n@c d,'@c D\n"),
        ("tsv", 'n\ttext\n1\t"a\tb"\n2\tc "d"\n', 'n\ttext\toutput\n1\t"a\tb"\t"A\tB"\n2\tc "d"\tC "D"\n'),
        ("tsv", 'n\ttext\n1\t"a" b\n2\t"c\n', 'n\ttext\toutput\n1\t"a" b\t"A" B\n2\t"c\t"C\n'),
        ("tsv", 'n\ttext\n1\t"a\n2\tb\n3\tc"\n', 'n\ttext\toutput\n1\t"a\t"A\n2\tb\tB\n3\tc"\tC"\n'),
        ("tsv", 'text\tn\n"a\t5"\n', 'text\tn\toutput\n"a\t5"\t"A\n'),
        ("tsv", 'n\ttext\n1\t"a\nb"\n', 'n\ttext\toutput\n1\t"a\nb"\t"A\nB"\n'),
        ("csv", "", ""),
    ],
)
def test_each_row_stays_and_gains_a_cell(rewrite, format, source, expected):
    assert rewrite(shout, source, format, field="text") == expected


@pytest.mark.parametrize(("format", "source"), [("csv", 'n,text\n1,"a\n2,b"\n'), ("tsv", 'text\n"a\nb"\n')])
def test_a_quotation_that_may_have_merged_rows_is_named(rewrite, caplog, format, source):
    rewrite(copy, source, format, field="text")
    assert "read as one cell, on row 2" in caplog.text


@pytest.mark.parametrize(
    ("source", "reply", "expected"),
    [
        (b"text\na", "\xe4", "\ufefftext,output\na,\xe4"),
        (b"text\na", "b", "text,output\na,b"),
        (b"\xef\xbb\xbftext\na", "\xe4", "\ufefftext,output\na,\xe4"),
        (b"text\n\xc3\xa4", "\xe4", "text,output\n\xe4,\xe4"),
    ],
)
def test_a_csv_that_excel_could_open_gets_a_mark_once_it_needs_one(rewrite, source, reply, expected):
    assert rewrite(lambda _: reply, source, "csv", field="text") == expected.encode()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.text('ab ,;"\n\r\t.'), min_size=2, max_size=2)),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_a_model_that_copies_repeats_the_column(rewrite, rows, delimiter, quoting):
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([["n", "text"], *rows])
    text = rewrite(copy, file.getvalue(), "csv", field="text")
    found = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))[1:]
    assert [[one, two, new.removeprefix("'")] for one, two, new in found] == [[*row, row[1]] for row in rows]


@pytest.mark.parametrize(
    ("source", "field", "message"),
    [
        ("Report\nid;body\n1;a", None, "field must name the column.*Row 2 has: 'id', 'body'"),
        ("id,body\n1,a", "text", "no column has that name.*'id', 'body'"),
        ("id,text\n1,a\n2,yes, sir", "text", "Row 3 of .*3 cells, and the header has 2"),
        ('id,text\n1,"a\n2,b', "text", "Row 2 of .*quotation marks"),
        ("Text,TEXT\na,b", "text", "columns 1 and 2 are both"),
    ],
)
def test_an_ambiguous_table_is_refused(rewrite, source, field, message):
    with pytest.raises(SeqdraftError, match=message):
        rewrite(copy, source, "csv", field=field)
