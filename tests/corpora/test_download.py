"""Test downloads against a server on the loopback interface."""

import errno
import hashlib
import io
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from corpus_files import write_media

from bioattn._core.errors import InputError
from bioattn.corpora import load_corpus
from bioattn.corpora.download import DOWNLOADS, Download, ExpectedRecordings, fetch_corpus, hash_recordings

EXPECTED_RECORDINGS = {
    name: download.recordings for name, download in DOWNLOADS.items() if download.recordings
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.request_count += 1
        if server.fault == "disconnect":
            return
        self.send_response(404 if server.fault == "not found" else 200)
        self.send_header("Content-Length", str(len(server.body)))
        self.end_headers()
        self.wfile.write(
            {"truncate": server.body[:100], "corrupt": server.body[::-1]}.get(server.fault, server.body)
        )

    def log_message(self, *_):
        pass


class ArchiveServer(HTTPServer):
    request_count, fault, body = 0, None, b""

    def set_archive(self, body, archive="fsdd.tar.gz"):
        self.body, self.url = body, f"http://127.0.0.1:{self.server_port}/{archive}"
        DOWNLOADS["fsdd"] = Download("audio", self.url, f"sha256:{hashlib.sha256(body).hexdigest()}", archive)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archives")
    names = (
        f"repo-1.0/recordings/{digit}_{speaker}_0.wav" for digit in range(3) for speaker in ("ann", "bo")
    )
    tree = write_media(directory / "tree", *names)
    return {
        kind: Path(shutil.make_archive(directory / "a", kind, tree)).read_bytes() for kind in ("gztar", "zip")
    }


@pytest.fixture(autouse=True)
def server(monkeypatch, archives, empty_cache, tmp_path):
    """Serve the archive, and remove the public URLs from `DOWNLOADS` so that no test can reach one."""
    for name in list(DOWNLOADS):
        monkeypatch.delitem(DOWNLOADS, name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with ArchiveServer(("127.0.0.1", 0), Handler) as server:
        server.set_archive(archives["gztar"])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def list_downloads(cache):
    return sorted(path.name for path in (cache / "data").iterdir() if path.suffix != ".lock")


@pytest.mark.parametrize(("kind", "archive"), [("gztar", "fsdd.tar.gz"), ("zip", "fsdd.zip")])
def test_load_corpus_downloads_once_with_progress(server, archives, empty_cache, capsys, kind, archive):
    server.set_archive(archives[kind], archive)
    corpus = load_corpus("fsdd")
    assert (corpus.name, corpus.categories, corpus.builtin) == ("fsdd", ["ann", "bo"], False)
    assert "100%" in capsys.readouterr().err
    assert load_corpus("fsdd").items.equals(corpus.items)
    assert (server.request_count, list_downloads(empty_cache)) == (1, ["fsdd"])


def test_fetch_corpus_shares_download_between_threads(server):
    with ThreadPoolExecutor(3) as pool:
        counts = list(pool.map(lambda _: len(list(fetch_corpus("fsdd").rglob("*.wav"))), range(3)))
    assert (counts, server.request_count) == ([6, 6, 6], 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("disconnect", r"cannot download fsdd \(ConnectionError\).*http://127.* save it as .*fsdd.tar.gz"),
        ("truncate", "cannot download fsdd"),
        ("not found", "HTTP 404"),
        ("corrupt", "does not match its checksum.*clone"),
    ],
)
def test_fetch_corpus_cleans_up_after_failed_download(server, empty_cache, fault, message):
    server.fault = fault
    with pytest.raises(InputError, match=message):
        load_corpus("fsdd")
    assert list_downloads(empty_cache) == []
    server.fault = None
    assert len(load_corpus("fsdd").items) == 6


@pytest.mark.parametrize("change", [None, "a clip is missing", "a clip differs", "corrupt"])
def test_fetch_corpus_verifies_repacked_archive_by_content(server, archives, empty_cache, tmp_path, change):
    (tmp_path / "original.zip").write_bytes(archives["zip"])
    shutil.unpack_archive(tmp_path / "original.zip", tmp_path / "tree")
    clips = sorted((tmp_path / "tree").rglob("*.wav"))
    recordings = ExpectedRecordings(6, "*_ann_*", hash_recordings(clips[::2]))
    DOWNLOADS["fsdd"] = DOWNLOADS["fsdd"]._replace(recordings=recordings)
    if change == "a clip is missing":
        clips[1].unlink()
    elif change == "a clip differs":
        shutil.copy(clips[1], clips[0])
    (tmp_path / "tree" / "repo-1.0").rename(tmp_path / "tree" / "repo-v1.0")
    server.body = Path(shutil.make_archive(tmp_path / "again", "gztar", tmp_path / "tree")).read_bytes()
    server.fault = "corrupt" if change == "corrupt" else None
    if change is None:
        assert len(load_corpus("fsdd").items) == 6
    else:
        with pytest.raises(InputError, match="does not match its checksum"):
            load_corpus("fsdd")
        assert list_downloads(empty_cache) == []


@pytest.mark.parametrize("name", EXPECTED_RECORDINGS)
def test_expected_recordings_match_real_data(real_data, name):
    expected = EXPECTED_RECORDINGS[name]
    files = [
        file for file in (real_data / name).rglob(expected.sample_pattern) if file.suffix in (".wav", ".flac")
    ]
    assert hash_recordings(files) == expected.sample_hash


def test_fetch_corpus_verifies_manually_saved_archive(server, empty_cache):
    (empty_cache / "data").mkdir(parents=True)
    (empty_cache / "data/fsdd.tar.gz").write_bytes(server.body[:-1])
    with pytest.raises(InputError, match="does not match its checksum; delete it"):
        load_corpus("fsdd")
    (empty_cache / "data/fsdd.tar.gz").write_bytes(server.body)
    assert (len(load_corpus("fsdd").items), server.request_count) == (6, 0)


def test_fetch_corpus_keeps_only_archive_when_disk_is_full(server, empty_cache, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", raise_disk_full)
        patch.setattr(tarfile, "copyfileobj", raise_disk_full)
        with pytest.raises(InputError, match=r"No space left on device.*BIOATTN_CACHE"):
            load_corpus("fsdd")
    assert list_downloads(empty_cache) == ["fsdd.tar.gz"]
    assert (len(load_corpus("fsdd").items), server.request_count) == (6, 1)


def test_fetch_corpus_discards_stale_staging_directory(empty_cache):
    write_media(empty_cache / "data/.fsdd.part/files", "repo-1.0/recordings/9_ann_0.wav")
    assert len(load_corpus("fsdd").items) == 6


def test_fetch_corpus_rejects_path_traversal(server, empty_cache, tmp_path):
    def build_tar(*members):
        with tarfile.open(fileobj=(body := io.BytesIO()), mode="w:gz") as archive:
            for member in members:
                archive.addfile(member, io.BytesIO())
        return body.getvalue()

    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    for members in ([link, tarfile.TarInfo("link/escaped")], [tarfile.TarInfo("../../escaped")]):
        server.set_archive(build_tar(*members))
        with pytest.raises(InputError, match="cannot unpack"):
            fetch_corpus("fsdd")
        shutil.rmtree(empty_cache)
    assert not list(tmp_path.rglob("escaped"))


def test_load_corpus_skips_download_for_wrong_modality_or_local_directory(server, tmp_path):
    with pytest.raises(InputError, match="fsdd has recordings"):
        load_corpus("fsdd", modality="vision")
    write_media(tmp_path, "fsdd/0_cy_0.wav", "fsdd/0_di_0.wav")
    assert (load_corpus("fsdd").categories, server.request_count) == (["cy", "di"], 0)


def test_fetch_corpus_reports_disk_error_during_download(empty_cache, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pooch.HTTPDownloader.__call__", raise_disk_full)
    with pytest.raises(InputError, match=r"cannot store fsdd .* No space left on device"):
        fetch_corpus("fsdd")
    assert list_downloads(empty_cache) == []


def test_fetch_corpus_accepts_relative_cache_directory(monkeypatch):
    monkeypatch.setenv("BIOATTN_CACHE", "relative")
    assert len(list(fetch_corpus("fsdd").rglob("*.wav"))) == 6
