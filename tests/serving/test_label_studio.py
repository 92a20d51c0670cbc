import json

import pytest
import requests
import torch

from frcnn.errors import UserError
from frcnn.model.structures import Detections
from frcnn.serving import label_studio as backend
from frcnn.serving import limits
from frcnn.serving.studio_client import StudioClient
from tests.serving.harness import BOXES, HEIGHT, ODD, WIDTH, ColourFinder, picture, recording_server, serving

LINK = "/data/upload/1/a.jpg"


def config(labels='<Label value="Red"/><Label value="&lt;b&gt;&amp;&quot;"/>'):
    control = f'<RectangleLabels name="things" toName="photo">{labels}</RectangleLabels>'
    return f'<View><Image name="photo" value="$file"/>{control}</View>'


def predict(url, *links, label_config=None):
    tasks = [{"id": number, "data": {"file": link}} for number, link in enumerate(links, 1)]
    return requests.post(f"{url}/predict", json={"tasks": tasks, "label_config": label_config or config()})


def pixel_boxes(result):
    def corners(x, y, width, height, **_):
        return [x * WIDTH / 100, y * HEIGHT / 100, (x + width) * WIDTH / 100, (y + height) * HEIGHT / 100]

    return {each["value"]["rectanglelabels"][0]: [*map(round, corners(**each["value"]))] for each in result}


@pytest.fixture
def other():
    """Stands for any other address."""
    with recording_server({LINK: picture()}) as server:
        yield server


@pytest.fixture
def studio(other):
    answers = {
        LINK: picture("JPEG", rotated=True),
        "/data/upload/1/moved.jpg": other.url + LINK,
        "/data/upload/1/text.jpg": b"text",
        "/data/local-files/?d=my%20photos/%E7%8C%AB.png": picture(),
        "/api/token/refresh/": json.dumps({"access": "short-lived"}).encode(),
        f"/prefix{LINK}": picture(),
    }
    with recording_server(answers) as server:
        yield server


@pytest.fixture
def url(studio):
    with serving(label_studio_url=studio.url) as url:
        yield url


def test_a_task_gets_boxes_under_the_projects_names(url, studio):
    [draft] = predict(url, LINK).json()["results"]
    assert pixel_boxes(draft["result"]) == {"Red": BOXES["red"], ODD: BOXES[ODD]}
    assert {(each["from_name"], each["to_name"]) for each in draft["result"]} == {("things", "photo")}
    assert draft["score"] == pytest.approx(0.75)
    assert studio.requests == [(LINK, "Token studio-token")]


def test_setup_names_the_missing_classes_once(url, capsys):
    answers = [requests.post(f"{url}/setup", json={"schema": config()}).json() for _ in range(2)]
    assert answers[0]["missing_labels"] == ["blue"]
    assert capsys.readouterr().out.count("no label for blue") == 1


def test_the_version_changes_with_whatever_changes_the_boxes(url, studio):
    def version(url, text):
        return requests.post(f"{url}/setup", json={"schema": text}).json()["model_version"]

    assert version(url, config()) == predict(url, LINK).json()["results"][0]["model_version"]
    assert version(url, config()) != version(url, config('<Label value="red"/>'))
    with serving(label_studio_url=studio.url, threshold=0.2) as lower:
        assert version(url, config()) != version(lower, config())


@pytest.mark.parametrize(("asked", "labels"), [(None, ["Red"]), (False, ["Red", ODD])])
def test_an_object_gets_one_box(studio, asked, labels):
    network, twice = ColourFinder(), torch.tensor([[8.0, 8, 64, 64]] * 2)
    network.find = lambda image: Detections(twice, torch.tensor([0.9, 0.8]), torch.tensor([0, 1]), torch.zeros(2, 0))
    with serving(network, label_studio_url=studio.url, agnostic_nms=asked) as url:
        assert list(pixel_boxes(predict(url, LINK).json()["results"][0]["result"])) == labels


def test_labels_are_found_by_value_alias_and_predicted_values():
    labels = '<Label value="Cat"/><Label value="Dog" alias="d"/><Label value="Vehicle" predicted_values="car, bus"/>'
    second = '<RectangleLabels name="more" toName="photo"><Label value="bird"/></RectangleLabels></View>'
    text = config(labels).replace("</View>", second)
    assert backend.read_project(text, ["cat", "Cat", "dog", "bus", "bird", "fish"]).labels == {
        "Cat": ("things", "Cat"),
        "dog": ("things", "d"),
        "bus": ("things", "Vehicle"),
        "bird": ("more", "bird"),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<View>", "not valid XML"),
        ('<!DOCTYPE View [<!ENTITY a "b">]><View>&a;</View>', "not valid XML"),
        (config().replace("Rectangle", "Polygon"), "no <RectangleLabels>"),
        (config('<Label value="Airplane"/>'), "none of the model's classes: red"),
    ],
)
def test_a_config_that_cannot_take_boxes_is_explained(text, cause):
    with pytest.raises(UserError, match=cause):
        backend.read_project(text, ["red"])


def test_without_label_studio_url_nothing_is_fetched(other, capsys):
    with serving() as url:
        setup = requests.post(f"{url}/setup", json={"schema": config(), "hostname": other.url, "access_token": "t"})
        assert (setup.status_code, predict(url, other.url + LINK).status_code) == (422, 422)
    assert "label_studio_url=" in capsys.readouterr().out
    assert other.requests == []


def test_only_the_files_of_the_named_label_studio_are_fetched(url, studio, other, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(picture())
    host = other.url.removeprefix("http://")
    links = [other.url + LINK, f"//{host}{LINK}", f"{studio.url}@{host}{LINK}", f"@{host}{LINK}", str(file)]
    links += [file.as_uri(), "/api/projects", "/data/upload/../../api/projects", "/data/upload/%2e%2e/%2e%2e/api", None]
    requests.post(f"{url}/setup", json={"schema": config(), "hostname": other.url})
    assert [predict(url, link).status_code for link in links] == [422] * len(links)
    assert studio.requests == []
    assert other.requests == []


def test_a_redirect_is_not_followed(url, other):
    assert "Redirects are not followed" in predict(url, "/data/upload/1/moved.jpg").json()["detail"]
    assert other.requests == []


def test_a_task_that_fails_gets_no_prediction_and_the_others_do(url, capsys):
    answer = predict(url, "/data/upload/1/text.jpg", LINK, "/data/upload/1/gone.jpg").json()
    assert [bool(draft) for draft in answer["results"]] == [False, True, False]
    assert "not an image" in answer["errors"][0]
    assert "Task 3 gets no boxes: Label Studio answers 404" in capsys.readouterr().out


def test_tasks_that_would_take_too_long_are_handed_back(url, studio, monkeypatch):
    monkeypatch.setattr(backend, "_LONGEST_ANSWER", 0)
    assert len(predict(url, LINK, LINK, LINK).json()["results"]) == 1
    assert len(studio.requests) == 1


def test_links_are_read_as_label_studio_writes_them(studio):
    assert StudioClient(studio.url + "/").image(studio.url + LINK) == picture("JPEG", rotated=True)
    assert StudioClient(studio.url).image("/data/local-files/?d=my photos/猫.png") == picture()
    assert StudioClient(f"{studio.url}/prefix").image(f"/prefix{LINK}") == picture()


def test_a_personal_access_token_is_exchanged(studio, monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "a.b.c")
    StudioClient(studio.url).image(LINK)
    assert studio.requests == [("/api/token/refresh/", None), (LINK, "Bearer short-lived")]


def test_an_image_from_label_studio_has_the_limit_of_an_upload(studio, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="limit of 100 bytes"):
        StudioClient(studio.url).image(LINK)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["legacy", "personal"])
def test_tasks_open_with_boxes_in_a_real_label_studio(label_studio, kind, tmp_path, monkeypatch):
    call = label_studio.call
    token = label_studio.token if kind == "legacy" else call("POST", "/api/token/").json()["token"]
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", token)
    project = call("POST", "/api/projects", json={"title": f"served {kind}", "label_config": config()}).json()["id"]
    call("POST", f"/api/projects/{project}/import", files={"file": ("my 猫.jpg", picture("JPEG", rotated=True))})
    (tmp_path / "my 猫.png").write_bytes(picture())
    local = {"project": project, "path": str(tmp_path), "use_blob_urls": True}
    call("POST", f"/api/storages/localfiles/{call('POST', '/api/storages/localfiles', json=local).json()['id']}/sync")

    with serving(label_studio_url=label_studio.url, token="our-token") as url:
        login = {"auth_method": "BASIC_AUTH", "basic_auth_user": "frcnn", "basic_auth_pass": "our-token"}
        added = call("POST", "/api/ml", json={"project": project, "title": "frcnn", "url": url} | login).json()
        assert added["state"] == "CO"
        opened = call("GET", f"/api/projects/{project}/next").json()
        assert [pixel_boxes(each["result"]) for each in opened["predictions"]] == [
            {"Red": BOXES["red"], ODD: BOXES[ODD]}
        ]

        # All tasks at once, of which we hand back all but the first.
        monkeypatch.setattr(backend, "_LONGEST_ANSWER", 0)
        everything = {"selectedItems": {"all": True, "excluded": []}}
        for action in ("delete_tasks_predictions", "retrieve_tasks_predictions"):
            call("POST", f"/api/dm/actions?project={project}&id={action}", json=everything)
    stored = call("GET", f"/api/predictions?project={project}").json()
    assert [pixel_boxes(each["result"]) for each in stored] == [{"Red": BOXES["red"], ODD: BOXES[ODD]}] * 2
