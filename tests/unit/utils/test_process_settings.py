import os
from unittest.mock import Mock

from rlmech.utils import process_settings


def test_configure_process_is_idempotent_and_keeps_user_settings(monkeypatch):
    libc = Mock()
    monkeypatch.setattr(process_settings.ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(process_settings.platform, "libc_ver", lambda: ("glibc", "2.40"))
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "8"})

    process_settings.configure_process()
    environment = dict(os.environ)
    process_settings.configure_process()

    assert os.environ == environment
    assert environment["LRU_CACHE_CAPACITY"] == "8"
    assert environment["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "256"
    assert {call.args for call in libc.mallopt.call_args_list} == {(-1, 2**31 - 1), (-3, 2**25)}
