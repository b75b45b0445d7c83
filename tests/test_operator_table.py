import operator_table


def test_the_table_of_onnx_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run tests/operator_table.py"


def test_every_note_is_in_the_table():
    assert [name for name in operator_table.NOTES if f"| {name} |" not in operator_table.table()] == []
