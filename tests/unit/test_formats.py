"""What a release has stored opens whole in every later one. Never edit a format-N.json: add the next."""

import json
from pathlib import Path

import msgspec
import pytest

from segue_schemas import records, stored
from segue_schemas.envelope import LATEST_FORMAT, Delivery, read_work
from segue_schemas.errors import UnknownFormat
from segue_schemas.subjects import Subjects

FORMATS = range(1, LATEST_FORMAT + 1)
KINDS = vars(records) | vars(stored)


def sample(version):
    return json.loads(Path(__file__).with_name(f"format-{version}.json").read_text())


@pytest.mark.parametrize("version", FORMATS)
def test_stored_records_open_with_every_field(version):
    for name, text in sample(version)["records"].items():
        data = bytes.fromhex(text)
        reopened = records.pack(records.unpack(data, KINDS[name]))
        assert msgspec.msgpack.decode(reopened) == msgspec.msgpack.decode(data)


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_hand_off_still_matches_its_claim(version):
    kept = sample(version)
    delivery = Delivery("smol", "resume", 1, 0, kept["envelope"].encode(), str(version))
    work = read_work(delivery, Subjects(), 1 << 20)
    assert work.digest == kept["digest"]
    assert json.loads(msgspec.json.encode(work.envelope)) == json.loads(kept["envelope"])


def test_new_fields_are_ignored_and_a_later_format_is_not_misread():
    assert records.unpack(records.pack({"v": 1, "name": "m", "new": 1}), records.ModelInfo).name == "m"
    with pytest.raises(UnknownFormat):
        records.unpack(records.pack({"v": records.FORMAT + 1, "name": "m"}), records.ModelInfo)
