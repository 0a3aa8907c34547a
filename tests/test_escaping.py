import pytest

from skinray.escaping import mask_password


@pytest.mark.parametrize("password", ["secret", "1234", "p@ss", "a/b+c", "p@ss/word", "12:34", "two words", "a%40b#?"])
@pytest.mark.parametrize("template", ["http://me:{}@host:9091/a", 'cannot reach "https://:{}@host": refused'])
def test_mask_password_masks_any_password(template, password):
    assert mask_password(template.format(password)) == template.format("***")


def test_mask_password_masks_each_url_and_a_url_without_a_scheme():
    assert mask_password("http://a:b@one,http://c:d@two") == "http://a:***@one,http://c:***@two"
    assert mask_password("me:secret@host:9091") == "me:***@host:9091"


@pytest.mark.parametrize(
    "text",
    [
        "http://host:9000/bucket/a@2x.jpg",
        "http://[::1]:9000/a@2x.jpg",
        "http://host:9091: ask admin@example.org",
        "s3://bucket/12:30/a@2x.jpg",
        "/archive/12:30/a@2x.jpg",
        "http://me@host/",
    ],
)
def test_mask_password_keeps_text_without_a_password(text):
    assert mask_password(text) == text
