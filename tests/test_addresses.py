import pytest

from frcnn.addresses import Address, masked
from frcnn.errors import UserError


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("rtsp://admin:a b@c@host:554/x", "rtsp://admin:***@host:554/x"),
        ("rtsp://me:a b@c/d@host:554/x", "rtsp://***"),
        ("postgresql+psycopg://me:pw@db:5432/Studies_2", "postgresql+psycopg://***@db:5432/Studies_2"),
        ("see https://token@host/a.", "see https://***@host/a."),
        ("http://host/cgi?user=me&Password=a,b&channel=1", "http://host/cgi?user=***&Password=***&channel=1"),
        ('source="http://host/?anything=abc"', 'source="http://host/?anything=***"'),
        ("[rtsp://a:b@one/x,'rtsp://c@two/y']", "[rtsp://***@one/x,'rtsp://***@two/y']"),
    ],
)
def test_what_is_masked_in_a_text(text, shown):
    assert masked(text) == shown
    assert masked(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://host:80/clip.mp4 with key=1, or ask me@home",
        "download https://example.org/timm/vit_small_patch14.lvd142m/resolve/4610ca14/model.safetensors.",
        "sqlite:///runs/lr=0.1/Optuna.db and file:///home/me@work/mlruns and file://C:/Users/me",
        "An address starts with rtsp://, http://, https://.",
        "http://[::1]:5000",
    ],
)
def test_a_text_without_secrets_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://hush@host/live",
        "rtsp://hush:@host/live",
        "https://hush:x@host/live",
        "rtsp://admin:hush@host/live",
        "rtsp://admin:x@hush/x@host/live",
        "rtsp://hush/x@host/live",
        "http://host/live?access=hush",
        "http://host/live?hush",
        "http://host/live?hush==",
        "http://host/live?channel=hush",
        "http://admin:x@host/live?mail=x@hush",
        "http://host/live#hush",
        "http://host/live;session=hush",
        "http://host/live/me/hush/1.ts",
        "rtsp://host/user=admin_password=hush_channel=1.sdp",
        "rtsps://host:7441/4hushXk29TqB?enableSrtp",
        "https://host/hls/hush-k3j9-x0p2.m3u8",
    ],
)
def test_no_part_of_a_streams_address_shows_a_secret(url):
    assert "hush" not in str(Address(url))
    assert "hush" not in Address(url).file_name


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://10.0.0.2:554/Streaming/Channels/101", "10.0.0.2_554_101"),
        ("rtsp://host/cam/realmonitor?channel=2&subtype=0", "host_realmonitor"),
        ("https://host/videos/front_door.mp4", "host_front_door.mp4"),
        ("http://host", "host"),
    ],
)
def test_a_plain_address_is_shown_whole(url, name):
    assert str(Address(url)) == url
    assert Address(url).file_name == name


@pytest.mark.parametrize("text", ["file:///clip.mp4", "concat://a", "http://"])
def test_other_addresses_are_refused(text):
    with pytest.raises(UserError, match=r"not read|not a valid"):
        Address(text)
