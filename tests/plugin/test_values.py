import pickle

from tffs.plugin import Stat

RELEASED_PICKLE = (
    b"\x80\x04\x950\x00\x00\x00\x00\x00\x00\x00\x8c\x12tffs.plugin.values\x94\x8c\x04Stat\x94\x93\x94)\x81\x94]"
    b"\x94(K\x01K\x02\x89\x8c\x01v\x94eb."
)


def test_attributes_are_pickled_but_not_compared():
    stat = Stat(1, 2, False, "v", attributes={"ContentType": "a/b"})
    assert pickle.loads(pickle.dumps(stat)).attributes == stat.attributes
    assert {stat} == {Stat(1, 2, False, "v")}


def test_a_pickle_with_no_attributes_still_opens():
    stat = pickle.loads(RELEASED_PICKLE)
    assert stat == Stat(1, 2, False, "v") and stat.attributes is None
