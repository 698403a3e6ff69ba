import pytest

from quantserve.errors import OptionError
from quantserve.gateway.key_secrets import INSTALL, LISTED, client_entries, last_listed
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


@pytest.mark.parametrize("text", ["{", '{"team": {"maxConcurent": 1}}', '{"team": {"tokensPerMinute": 0}}'])
def test_bad_limits_stop_the_start_and_later_change_nothing_and_delay_no_revocation(tmp_path, caplog, text):
    folder, limits = tmp_path / "keys", tmp_path / "limits.json"
    folder.mkdir()
    for name in ("team.a", "leaked"):
        (folder / name).write_text(name)
    limits.write_bytes(b'\xef\xbb\xbf{"team": {"priority": 2}, "taem": {"priority": 1}}\r\n')
    keys = KeyFolder(folder, limits_file=limits)
    assert "'taem', but no key has that name" in caplog.text

    limits.write_text(text)
    (folder / "leaked").unlink()
    keys.reload()
    assert (keys("team.a").priority, keys("leaked")) == (2, None)
    with pytest.raises(OptionError, match="--key-limits-file"):
        KeyFolder(folder, limits_file=limits)


def test_made_keys_are_kept_until_they_leave_the_list():
    first = client_entries({"by-hand": "x"}, ["default", "team.a", "gone"], listed_before=[])
    assert len(set(first.values())) == 4
    second = client_entries(first, ["default", "team.a.b", "new"], listed_before=["default", "team.a", "gone"])
    assert second.pop("new") not in first.values()
    assert second == {"by-hand": "x", "default": first["default"], "team.a.b": first["team.a"]}
    assert client_entries(second, ["default"], listed_before=[]) == second


def test_an_install_narrows_a_kept_key_but_never_widens_it():
    entries = client_entries({"default.a": "x", "team.a.b": "y"}, ["default", "team.b"], listed_before=[])
    assert entries.pop("default") != "x"
    assert entries == {"default.a": "x", "team.b": "y"}


@pytest.mark.parametrize("then, now, revokes", [("1", "1", True), ("", "1", True), ("1", "", False), ("1", "2", False)])
def test_only_the_install_that_listed_a_key_revokes_it(then, now, revokes):
    assert last_listed({"annotations": {LISTED: '["team"]', INSTALL: then}}, now) == (["team"] if revokes else [])


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(OptionError, match="--api-keys-dir"):
        KeyFolder(tmp_path / "absent")
