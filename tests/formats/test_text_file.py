import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.formats.text_file import decode
from cinnbisect.formats.yaml_file import read_mapping
from cinnbisect.model.errors import InputError


@given(st.text().map("#".__add__), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_utf8_and_marked_utf16_are_read(text, encoding):
    assert decode(text.encode(encoding), Path("file")) == text


@given(st.binary())
def test_any_bytes_are_read_whole_or_refused(content):
    with contextlib.suppress(InputError):
        assert "\ufffd" not in decode(content.replace(b"\xfd", b"").replace(b"\xbd", b""), Path("file"))


def test_gbk_is_refused_with_its_line(tmp_path):
    (tmp_path / "my.yaml").write_text("prim: true\nenv: {A: 数据}\n", "gbk")
    with pytest.raises(InputError, match=r"my\.yaml is not UTF-8 text, at line 2"):
        read_mapping(tmp_path / "my.yaml")
