import pickle
from dataclasses import astuple, dataclass

import pytest

from tffs.plugin import Condition, Stat

RELEASED_PICKLE = (
    b"\x80\x04\x950\x00\x00\x00\x00\x00\x00\x00\x8c\x12tffs.plugin.values\x94\x8c\x04Stat\x94\x93\x94)\x81\x94]"
    b"\x94(K\x01K\x02\x89\x8c\x01v\x94eb."
)


@dataclass(frozen=True)
class OwnedStat(Stat):
    owner: str = ""


@pytest.mark.parametrize(
    ("kind", "values"), [(Stat, (1, 2, False, "v")), (Condition, (False, "v"))]
)
def test_attributes_are_no_field(kind, values):
    described = kind(*values, attributes={"ContentType": "a/b"})
    assert described.attributes == {"ContentType": "a/b"}
    assert astuple(described) == values
    assert {described} == {kind(*values)}


def test_a_subclass_keeps_its_own_fields_in_a_pickle():
    stat = pickle.loads(pickle.dumps(OwnedStat(1, 2, False, "v", "me")))
    assert (stat.owner, stat.attributes) == ("me", None)


def test_a_pickle_with_no_attributes_still_opens():
    stat = pickle.loads(RELEASED_PICKLE)
    assert stat == Stat(1, 2, False, "v") and stat.attributes is None
