import os


def test_idle_connections_make_way_for_those_to_another_store(bucket, proxy, connect, monkeypatch):
    path, stores = bucket.put("f", b"abc"), [connect(proxy) for _ in range(3)]
    sysconf = os.sysconf
    # An eighth of these descriptors is room for one idle connection.
    monkeypatch.setattr(os, "sysconf", lambda name: 8 if name == "SC_OPEN_MAX" else sysconf(name))

    def connections_after_reading(*numbers):
        assert all(stores[number].read_bytes(path) == b"abc" for number in numbers)
        return proxy.connections

    assert connections_after_reading(0, 1, 2, 2) == 3
    assert connections_after_reading(0, 1) > 3
