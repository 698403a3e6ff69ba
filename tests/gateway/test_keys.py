import pytest

from quantserve.errors import OptionError
from quantserve.gateway.keys import KeyFolder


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


def test_removing_the_last_key_admits_nobody(tmp_path):
    (tmp_path / "only").write_text("old")
    keys = KeyFolder(tmp_path)
    (tmp_path / "only").unlink()
    keys.reload()
    assert (keys("old"), keys("")) == (None, None)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(OptionError, match="--api-keys-dir"):
        KeyFolder(tmp_path / "absent")
