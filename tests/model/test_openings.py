"""What chats open with is tokenized once, and gets the ids that the whole text would."""

from types import SimpleNamespace as Only

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from segue_schemas.decoding import convert
from segue_schemas.records import Claim, WorkerInfo
from segue_schemas.request import Request
from segue_schemas.tenants import Tenant
from segue_worker.model import openings
from segue_worker.model.encoder import Encoder
from segue_worker.model.openings import Openings
from segue_worker.model.prompts import Prompts
from segue_worker.requests.preparer import Preparer
from tests.model.folders import load

SYSTEM = "You are a careful agent."
PARTS = ["<|im_start|>", "<|im_end|>", "[A]", "[A]", "[", "]", "x", "A", " bbA", "b", " ", " ", "\n", "\u0338", "_"]


def exact(text, **options):
    return AddedToken(text, **{"normalized": False, **options})


ADDED = {
    "plain": [exact("[A]")],
    "takes space before it": [exact("[A]", lstrip=True)],
    "takes space after it": [exact("[A]", rstrip=True)],
    "a whole word": [exact("[A]", single_word=True)],
    "normalized": [exact("[A]", normalized=True)],
    "overlapped": [exact("[A]"), exact("x[")],
    "the start of another": [exact("[A]"), exact("[A]b", lstrip=True)],
    "a letter after a whole word": [exact("A"), exact("bb", single_word=True)],
}


@pytest.fixture(scope="module", params=["bytes", "a space in front of each piece", "a space in front of the first"])
def spelling(request):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(PARTS[:2])
    if "each" in request.param:
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Prepend(" ")])
    if "first" in request.param:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")
    return tokenizer.to_str()


@pytest.fixture(scope="module", params=ADDED)
def encoder(request, spelling, tmp_path_factory):
    tokenizer, file = Tokenizer.from_str(spelling), tmp_path_factory.mktemp("model") / "tokenizer.json"
    tokenizer.add_tokens(ADDED[request.param])
    tokenizer.save(str(file))
    return Encoder(file)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(text=st.lists(st.sampled_from(PARTS), min_size=8, max_size=40).map("".join))
@example(text="x [A]b x[A] bbA x[A]x [A]\u0338 [A] x")
def test_any_text_gets_the_ids_of_the_whole_however_often_it_comes(encoder, text):
    cache, expected = Openings(encoder, "".join(PARTS)), encoder.encode(text, add_special_tokens=False)
    for _ in range(8):
        assert cache.encode(text, None) == expected


class Chats:
    def __init__(self, folder, monkeypatch):
        self.prompts, self.read, self.count = Prompts(load(folder)), [], 0
        tenants = {name: Tenant(name, private_cache=False) for name in ("open", "another")} | {
            "private": Tenant("private")
        }
        self.preparer = Preparer(
            WorkerInfo(1, "w", "m", "r", "sim", "both", 1, context_length=4096),
            Only(tenants=tenants),
            self.prompts,
            None,
        )
        encode = Encoder.encode
        monkeypatch.setattr(Encoder, "encode", lambda *a, **named: self.read.append(a[1]) or encode(*a, **named))

    async def reads_again(self, system=SYSTEM, tenant="open", **fields):
        """Whether one more chat with this system prompt has it tokenized."""
        self.count += 1
        messages = [{"role": "system", "content": system}, {"role": "user", "content": f"Question {self.count}"}]
        request = convert({"messages": messages, **fields}, Request)
        whole = self.prompts.tokenize(request, 0)
        assert system in self.read.pop(), "counting tokens knows no tenant, so it shares nothing"
        self.read.clear()
        work = Only(request=request, tenant=tenant, envelope=Only(rest=None), delivery=Only(data=b""))
        claim = Claim(v=1, id="r", state="queued")
        arrival = Only(work=work, slot=Only(admission=Only(passed=None)))
        assert (await self.preparer.prepare(arrival, claim, claim.output.tokens, None)).inputs.tokens == whole
        return any(system in text for text in self.read)


@pytest.fixture
async def chats(folder, monkeypatch):
    chats = Chats(folder, monkeypatch)
    assert [await chats.reads_again() for _ in range(4)] == [True, True, False, False]
    return chats


async def test_an_opening_is_shared_as_far_as_the_prefix_cache_is(chats):
    assert not await chats.reads_again(tenant="another")
    assert await chats.reads_again(cache_salt="mine")
    assert await chats.reads_again(tenant="private")


@pytest.mark.parametrize("fits", [True, False])
async def test_what_is_kept_has_a_bound(chats, monkeypatch, fits):
    system = "Long. " * (300 if fits else 600)
    monkeypatch.setattr(openings, "_MOST_BYTES", 4800)
    assert [await chats.reads_again(system) for _ in range(3)] == [True, True, not fits]
    assert await chats.reads_again() == fits


async def test_what_has_come_once_is_forgotten_in_time(chats, monkeypatch):
    monkeypatch.setattr(openings, "_MOST_SIGHTINGS", 4)
    for number in (0, 1, 2, 3, 4, 5, 0):
        await chats.reads_again(f"System {number}")
    assert await chats.reads_again("System 0")
