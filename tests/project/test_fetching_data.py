"""`make test-data`, against a server on loopback, and the manifest that it reads."""

import base64
import hashlib
import json
import re
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.data import data_path
from tools.testdata import fetch as fetching
from tools.testdata.assemble import OWN, assemble
from tools.testdata.fetch import MANIFEST, FetchError, fetch
from tools.testdata.steps import STEPS

SOURCES = {"bundle": b'{"quotes": [{"hex": "0x00ff6162"}]}', "poem": b"one\r\ntwo\r\nthree\r\n"}
FILES = {
    "evidence/quote.bin": "bundle | member quotes 0 hex | from-hex | bytes 2:",
    "text/joined.txt": ["poem | to-lf | lines 2:", "poem | to-lf | without-lines 1 2"],
    "text/packed.tar.xz": {"folder/poem": "poem"},
    "text/parts.json": {"first": "poem | bytes :3", "second": "poem | bytes :2 | to-hex"},
}
LISTED = json.loads(MANIFEST.read_bytes())


@pytest.fixture
def origin(tmp_path):
    """Redirects each request once, as a model hub does."""
    served, asked = dict(SOURCES), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, place, name = self.path.split("/")
            if place == "old":
                asked.append(name)
            self.send_response(302 if place == "old" else 200 if name in served else 404)
            self.send_header("Location", f"/new/{name}")
            self.end_headers()
            self.wfile.write(served.get(name, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        manifest, folder = tmp_path / "manifest.json", tmp_path / "data"
        sources = {
            name: {
                "url": f"http://127.0.0.1:{server.server_port}/old/{name}",
                "sha256": hashlib.sha256(content).hexdigest(),
                "licence": "MIT",
            }
            for name, content in SOURCES.items()
        }

        def run(files=FILES):
            manifest.write_text(json.dumps({"sources": sources, "files": files}))
            fetch(manifest, folder, tmp_path / "cache")

        yield SimpleNamespace(run=run, folder=folder, served=served, asked=asked, server=server)
        server.shutdown()


def test_files_are_made_from_their_sources(origin):
    origin.run()
    assert (origin.folder / "evidence/quote.bin").read_bytes() == b"ab"
    assert (origin.folder / "text/joined.txt").read_bytes() == b"three\none\n"
    parts = json.loads((origin.folder / "text/parts.json").read_bytes())
    assert parts == {"first": "one", "second": "6f6e"}
    with tarfile.open(origin.folder / "text/packed.tar.xz") as archive:
        assert archive.extractfile("folder/poem").read() == SOURCES["poem"]


def test_a_new_manifest_replaces_the_folder_and_downloads_only_what_is_damaged(origin, tmp_path):
    origin.run()
    (tmp_path / "cache" / hashlib.sha256(SOURCES["poem"]).hexdigest()).write_bytes(b"cut short")
    origin.asked.clear()
    origin.run({"other": "poem"})
    assert origin.asked == ["poem"]
    assert (origin.folder / "other").read_bytes() == SOURCES["poem"]
    assert not (origin.folder / "text").exists()


def test_other_content_is_refused_and_leaves_no_folder(origin):
    origin.served["poem"] = b"one\ntwo\nthree\n"
    with pytest.raises(FetchError, match="/poem has the SHA-256"):
        origin.run()
    assert not origin.folder.exists()


def test_a_second_try_asks_only_for_what_the_first_lacked(origin):
    del origin.served["poem"]
    with pytest.raises(FetchError, match="/poem answered with status 404"):
        origin.run()
    origin.served |= SOURCES
    origin.run()
    assert sorted(origin.asked) == ["bundle", "poem", "poem"]


def test_a_server_that_is_down_is_named(origin):
    origin.server.shutdown()
    origin.server.server_close()
    with pytest.raises(FetchError, match="/bundle could not be downloaded"):
        origin.run()


def test_a_download_stops_at_the_limit(origin, monkeypatch):
    monkeypatch.setattr(fetching, "LARGEST_SOURCE", 20)
    with pytest.raises(FetchError, match="/bundle is larger than 20 bytes"):
        origin.run()


def test_a_folder_of_someone_elses_is_left_alone(origin):
    (origin.folder / "mine").mkdir(parents=True)
    with pytest.raises(FetchError, match="not made by this command"):
        origin.run()
    assert (origin.folder / "mine").exists()


@pytest.mark.parametrize(
    ("steps", "source", "expected"),
    [
        ("from-base64", base64.urlsafe_b64encode(b"\xfb\xff").rstrip(b"=").decode(), b"\xfb\xff"),
        ("member a", '{"a": [104, 105]}', b"hi"),
        (
            "paragraphs | normalize NFD",
            "<div><h1>é</h1> <p>&amp;</p></div>",
            "e\u0301\n&\n",
        ),
        ("emoji", "# group\n\n1F600 ; ok # x\n263A FE0F ; ok\n", "\U0001f600 \u263a\ufe0f "),
        (
            "prompts set task",
            '{"task": "Add", "instances": [{"input": "1, 2"}]}\n{"task": "Hi"}\n',
            '{"src": "set", "text": "Add\\n\\n1, 2"}\n{"src": "set", "text": "Hi"}\n',
        ),
    ],
)
def test_steps(steps, source, expected):
    made = assemble("file", f"source | {steps}", lambda _: source.encode())
    assert made == (expected if isinstance(expected, bytes) else expected.encode())


@pytest.mark.parametrize("end", [b"", b"\n__ggml_vocab_test__\n"])
def test_vectors_pair_each_text_with_its_ids(end):
    texts = b"\n__ggml_vocab_test__\n".join([b"", b" a\n"]) + end
    recipe = {"text": "inp | vector-texts", "ids": "out | vector-ids"}
    made = assemble("v.jsonl", recipe, {"inp": texts, "out": b"\n 7 8\n"}.get)
    rows = [json.loads(line) for line in made.splitlines()]
    assert rows == [{"text": "", "ids": []}, {"text": " a\n", "ids": [7, 8]}]


def test_every_source_is_pinned_to_a_commit_and_a_hash():
    for source in LISTED["sources"].values():
        assert re.fullmatch(r"https://\S+/[0-9a-f]{40}/\S+", source["url"])
        assert re.fullmatch("[0-9a-f]{64}", source["sha256"])


def test_the_recipes_use_exactly_the_sources_and_steps_that_there_are():
    sources, steps = set(), set()
    for recipe in LISTED["files"].values():
        pieces = recipe.values() if isinstance(recipe, dict) else recipe
        for piece in [recipe] if isinstance(recipe, str) else pieces:
            source, *rest = piece.split(" | ")
            sources.add(source)
            steps |= {step.split()[0] for step in rest}
    assert sources == {*LISTED["sources"], *(f"own/{path.name}" for path in OWN.iterdir())}
    assert steps == set(STEPS)


def test_the_test_data_has_every_file_of_the_manifest():
    assert all(data_path(name).is_file() for name in LISTED["files"])
