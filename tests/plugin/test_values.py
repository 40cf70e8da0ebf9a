import pickle
from dataclasses import dataclass

import pytest

from tffs.plugin import Condition, Stat


@dataclass(frozen=True)
class OwnedStat(Stat):
    owner: str = ""


@pytest.mark.parametrize(
    ("kind", "values"), [(Stat, (1, 2, False, "v")), (Condition, (False, "v"))]
)
def test_attributes_do_not_count_in_comparisons(kind, values):
    described = kind(*values, attributes={"ContentType": "a/b"})
    assert described.attributes == {"ContentType": "a/b"}
    assert {described} == {kind(*values)}


def test_a_subclass_keeps_its_own_fields_in_a_pickle():
    stat = pickle.loads(pickle.dumps(OwnedStat(1, 2, False, "v", "me")))
    assert (stat.owner, stat.attributes) == ("me", None)
