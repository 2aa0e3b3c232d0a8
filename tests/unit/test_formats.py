"""What a release has stored opens whole in every later one. Never edit a format-N.json: add the next."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from segue_fleet.work import read_work
from segue_router.apis.bodies import Ignored
from segue_router.apis.openai.body import parse_body
from segue_schemas import formats, records, stored
from segue_schemas.chat import Message
from segue_schemas.envelope import Delivery
from segue_schemas.errors import UnknownFormat
from segue_schemas.formats import INTRODUCED, LATEST_FORMAT
from segue_schemas.request import Request, digest
from segue_schemas.subjects import Subjects

FORMATS = range(1, LATEST_FORMAT + 1)
KINDS = vars(records) | vars(stored) | {"ModelInfo": records.PoolInfo}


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
    repeated = {"id": work.id, "reply_to": work.envelope.listeners[0].subject} if version == 2 else {}
    assert json.loads(msgspec.json.encode(work.envelope)) | repeated == json.loads(kept["envelope"])
    assert work.envelope.format == version


def test_a_retried_call_has_the_digest_that_format_2_stored_for_it():
    body = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0.5, "cache_salt": "s"}
    neutral = {"tool_choice": "auto", "tools": [], "echo": False, "logit_bias": {}, "skip_special_tokens": True}
    [request], *_ = parse_body(json.dumps(body | neutral).encode(), Ignored(), chat=True)
    assert digest(request, "smol") == "2db0d24bf97efdc03088d3a0ff5def09"


@pytest.mark.parametrize(("kind", "column"), [(Request, "request"), (Message, "message")])
def test_the_table_names_each_field_once(kind, column):
    named = [name for fields in INTRODUCED.values() for name in getattr(fields, column).split()]
    assert sorted(named) == sorted(kind.__struct_fields__)


def test_a_new_format_changes_only_the_requests_that_use_its_field():
    """As if `seed` were new."""
    source = Path(formats.__file__).read_text()
    later = source.replace("\n}\nFIRST", f"{LATEST_FORMAT + 1}: Fields('seed')}}\nFIRST")
    script = f"""
import segue_schemas.formats as formats
exec({later!r}, vars(formats))
from segue_schemas.bodies import Body
from segue_schemas.envelope import Envelope, Reference, Request
stored = Envelope(Request(), rest=Reference(Body("", 1, 1, ""), "d", 1))
print(*(each.format for each in (*map(Envelope, (Request(), Request(tools=[]), Request(seed=1))), stored)))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["1", "2", str(LATEST_FORMAT + 1), "2"]


def test_new_fields_are_ignored_and_a_later_format_is_not_misread():
    assert records.unpack(records.pack({"v": 1, "name": "m", "new": 1}), records.PoolInfo).name == "m"
    with pytest.raises(UnknownFormat):
        records.unpack(records.pack({"v": records.FORMAT + 1, "name": "m"}), records.PoolInfo)
