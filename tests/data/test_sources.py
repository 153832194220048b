import hashlib
import socket

import numpy as np
import pandas as pd
import pytest

import tfmcert
from tfmcert.data import sources as source
from tfmcert.data.contexts import draw_context
from tfmcert.data.features import encode_features
from tfmcert.data.sources import load_table
from tfmcert.errors import UnavailableError

ARFF = b"""@relation t
@attribute foo numeric
@attribute kind {a,b}
@attribute x numeric
@data
0,a,0.5
200,b,?
100,a,2.5
"""


def description(url):
    fields = dict(id=201, name="pol", version=1, format="ARFF", url=url, default_target_attribute="foo")
    body = "".join(
        f"<oml:{k}>{v}</oml:{k}>" for k, v in {**fields, "md5_checksum": hashlib.md5(ARFF).hexdigest()}.items()
    )
    return f'<oml:data_set_description xmlns:oml="http://openml.org/openml">{body}</oml:data_set_description>'.encode()


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    import openml

    monkeypatch.delenv("TFMCERT_DATA", raising=False)
    monkeypatch.setattr(openml.config, "server", f"{server.url}/api/v1/xml")
    monkeypatch.setattr(openml.config, "_root_cache_directory", tmp_path)
    return openml


@pytest.mark.parametrize("name", ["pol", "POL", "201", "openml:201"])
def test_openml_download_then_cache(client, server, name):
    server.routes = {"/data/201": (200, {}, description(f"{server.url}/pol.arff")), "/pol.arff": (200, {}, ARFF)}
    for _ in range(2):
        table = load_table(name)
        assert (table.name, table.target, (table.labels * 2).tolist()) == ("pol", "foo", [0, 400, 200])
        assert len(server.requests) == 2
    np.testing.assert_array_equal(encode_features(table.features, table.features)[0], [[0, 0.5], [1, np.nan], [0, 2.5]])


def test_a_pre_filled_cache_needs_no_server(client, server, tmp_path):
    folder = tmp_path / f"1:{server.server_port}/0/0/127/datasets/201"
    folder.mkdir(parents=True)
    (folder / "description.xml").write_bytes(description(f"{server.url}/pol.arff"))
    (folder / "dataset.arff").write_bytes(ARFF)
    assert len(load_table("pol").labels) == 3
    assert server.requests == []


def test_openml_failures(client, server, monkeypatch):
    error = b'<oml:error xmlns:oml="http://openml.org/openml"><oml:code>111</oml:code><oml:message>Unknown dataset'
    server.routes = {"/data/7": (412, {}, error + b"</oml:message></oml:error>")}
    with pytest.raises(tfmcert.InputError, match="no dataset with id 7"):
        load_table("7")
    with pytest.raises(UnavailableError, match=r"could not fetch pol .* TFMCERT_DATA"):
        load_table("pol")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setattr(client.config, "server", f"http://127.0.0.1:{mute.getsockname()[1]}/api/v1/xml")
        monkeypatch.setattr(source, "DEADLINE_SECONDS", 0.2)
        with pytest.raises(UnavailableError, match="TimeoutError"):
            load_table("kin8nm")


def test_the_data_folder_comes_before_openml(client, server, tmp_path, monkeypatch):
    pd.DataFrame({"x": [1, 2, 3], "y": [4, 5, 7]}).to_csv(tmp_path / "house_16H.csv.gz", index=False)
    monkeypatch.setenv("TFMCERT_DATA", str(tmp_path))
    assert load_table("house_16h").labels.tolist() == [4, 5, 7]
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("diabetes", "5ab8e326bf29a954"),
        ("synthetic_mi", "b9cd2a8b66a60542"),
        ("synthetic_mi_columns", "67808237d88f9711"),
    ],
)
def test_contexts_never_change(name, digest):
    """Every stored baseline depends on these."""
    assert draw_context(load_table(name), 64, 4, seed=1, index=2).digest[:16] == digest


def test_contexts_are_disjoint_from_their_held_out_rows():
    table = load_table("synthetic_mi")
    first, second = (draw_context(table, 256, 4, index=index) for index in range(2))
    assert (first.X.shape, first.X_query.shape, first.X_held_out.shape) == ((256, 16), (4, 16), (512, 16))
    assert not set(first.X.index) & set(first.X_held_out.index)
    assert first.y.tolist() == table.labels[first.X.index].tolist()
    assert first.digest != second.digest


def test_fewer_held_out_rows_keep_the_context_and_change_the_digest():
    table = load_table("diabetes")
    whole, short = draw_context(table, 48, 2), draw_context(table, 48, 2, held_out=64)
    assert short.X.equals(whole.X)
    assert short.X_held_out.equals(whole.X_held_out[:64])
    assert short.digest != whole.digest


def test_only_the_context_decides_the_encoding():
    X = pd.DataFrame({"kind": ["b", "c", "b"], "empty": [None] * 3, "x": [1, np.inf, 3]})
    context, queries = encode_features(X, pd.DataFrame({"x": [5, 6], "kind": ["a", "c"], "empty": [1, 2]}))
    np.testing.assert_array_equal(context, [[0, 1], [1, np.nan], [0, 3]])
    np.testing.assert_array_equal(queries, [[np.nan, 5], [1, 6]])
