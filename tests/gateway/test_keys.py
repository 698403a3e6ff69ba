import pytest

from quantserve.errors import OptionError
from quantserve.gateway.keys import KeyFolder
from quantserve.gateway.options import GatewayOptions


def test_scopes_come_from_file_names(tmp_path):
    files = {"admin": "everything\n", "team.a.b": "some", "again.c": "some", "blank": "", ".hidden": "no"}
    for name, key in files.items():
        (tmp_path / name).write_text(key)
    (tmp_path / "..data").mkdir()
    keys = KeyFolder(tmp_path, ["flag"])
    assert keys("everything").namespaces is None
    assert keys("flag").namespaces is None
    assert keys("some").namespaces == {"a", "b", "c"}
    assert [keys(key) for key in ("", "no", "admin")] == [None] * 3


def test_a_key_file_is_one_key_however_it_was_saved(tmp_path, caplog):
    files = {"windows": b"\xef\xbb\xbfa long phrase\r\n", "two": b"one\ntwo\n", "binary": b"\xff\xfe", "blank": b" "}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    keys = KeyFolder(tmp_path)
    keys.reload()
    assert keys("a long phrase") is not None
    assert [keys(key) for key in ("a", "one", "one\ntwo", "??", "\ufffd\ufffd", "")] == [None] * 6
    assert [record.getMessage().split("'")[1] for record in caplog.records] == ["binary", "blank", "two"]


def test_an_empty_flag_does_not_open_the_gateway():
    with pytest.raises(OptionError, match="--api-keys-dir is empty"):
        GatewayOptions(api_keys_dir="")


def test_removing_the_last_key_admits_nobody(tmp_path):
    (tmp_path / "only").write_text("old")
    keys = KeyFolder(tmp_path)
    (tmp_path / "only").unlink()
    keys.reload()
    assert (keys("old"), keys("")) == (None, None)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(OptionError, match="--api-keys-dir"):
        KeyFolder(tmp_path / "absent")
