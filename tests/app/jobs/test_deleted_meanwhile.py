"""Whenever an evaluation is deleted during a request, the answer is whole or a 404."""

import pytest

from gradsight.app.api.downloads import Download
from gradsight.app.runs.folder import RunFolder
from support.jobs import finished, photos, submit

DOWNLOADS = ["images/0", "results.csv", "results.csv?excel=true", "results.jsonl", "maps.zip"]


def delete(client, url):
    store = client.app.state.jobs.store
    store.delete(store.folder(url.rpartition("/")[2]))


@pytest.fixture
def url(client):
    url = submit(client, photos(2), analysis="maps")
    finished(client, url)
    return url


@pytest.mark.parametrize("route", DOWNLOADS)
def test_a_download_that_has_begun_is_whole(client, url, monkeypatch, route):
    whole, send = client.get(f"{url}/{route}").content, Download.__call__

    async def after_deleting(self, *arguments):
        delete(client, url)
        await send(self, *arguments)

    monkeypatch.setattr(Download, "__call__", after_deleting)
    assert client.get(f"{url}/{route}").content == whole
    assert client.get(url).status_code == 404


@pytest.mark.parametrize(
    ("route", "step"),
    [
        ("", "outcome"),
        ("/results.csv", "chunks"),
        ("/results.jsonl", "rows"),
        ("/images/0", "items"),
        ("/images/0/thumbnail", "items"),
        ("/maps.zip", "file"),
        ("/confusion", "chunks"),
    ],
)
def test_a_deletion_during_the_reading_gives_404(client, url, monkeypatch, route, step):
    read = getattr(RunFolder, step)

    def after_deleting(self, *arguments):
        delete(client, url)
        return read(self, *arguments)

    folder = client.app.state.jobs.store.folder(url.rpartition("/")[2])
    for index in folder.cache.glob("*.sqlite"):
        index.unlink()
    monkeypatch.setattr(RunFolder, step, after_deleting)
    assert client.get(url + route).status_code == 404
