import pytest

from skinray.errors import InputError
from skinray.serving.auth import get_required_token_digest, hash_token


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_get_required_token_digest_needs_no_token_on_loopback(host: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SKINRAY_TOKEN", " ")
    assert get_required_token_digest(host) is None


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.org", "127.0.0.1.example.org"])
def test_get_required_token_digest_needs_a_token_elsewhere(host: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SKINRAY_TOKEN", " ")
    with pytest.raises(InputError, match="without a token"):
        get_required_token_digest(host)
    monkeypatch.setenv("SKINRAY_TOKEN", "secret\n")
    assert get_required_token_digest(host) == hash_token("secret")
