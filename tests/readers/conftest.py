import pytest

from qcontrol.readers.tables.table import read_table


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, encoding="utf-8", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return read_table(path, **options)

    return write_and_read
