import random
from itertools import compress

import pyarrow.compute as pc
import pytest
import tiny
import torch

from inrole.datamodules import HistoryDataModule, PersonaDataModule
from inrole.models import Decoding, Dialogue
from inrole.models.users import PRIVATE_HASH_FLAG, Users
from inrole.utils.pii import redact_pii
from inrole.utils.pii.conversations import redact_texts
from inrole.utils.pii.pseudonyms import compute_name_hash, hash_private_name, load_pseudonym_key, pseudonymize_name
from inrole.utils.pii.redaction import PREFILTER

PRIVATE = {
    "[EMAIL]": ["ana.k+x@mail.example.org", "zoë@bücher.example", "o'neil@example.com"],
    "[PHONE]": [
        *("+1 (555) 010-0199", "(555) 010-0199", "555.010.0199", "5550100199", "555-0199", "+49 171 2345678"),
        *("0171/2345678", "06.12.34.56.78", "06 12 34 56 78", "612 345 678", "0049 171 2345678", "138 0013 8000"),
        *("٠١٠١٢٣٤٥٦٧٨", "555\u2011010\u20110199", "+7 912 345-67-89", "090-1234-5678", "+44 20 7946 0000"),
        *("612 345 000", "+34 600 000 000"),
    ],
    "[CARD]": [
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "378282246310005",
        "4000 0000 0000 0002",
        *(separator.join(["4111", "1111", "1111", "1111"]) for separator in ("\t", ",", ", ", "\n")),
        "3782\n822463\n10005",
    ],
    "[IBAN]": ["GB82 WEST 1234 5698 7654 32", "NL91ABNA0417164300", "de89 3704 0044 0532 0130 00"],
    "[SECRET]": ["sk-proj-" + "a1B2" * 8, "ghp_" + "x" * 36, "AKIA" + "ABCD2345" * 2, "xoxb-12345-" + "aB" * 8],
}
HARMLESS = [
    *("on 2024-03-04 10:30", "3.4.2024", "12/25/2023", "2019-2020", "10:30-11:45", "9.30 - 11.45", "3.14159265"),
    *("1,000,000", "1 000 000", "2.500.000", "1000000", "@ana", "meet @ 5", "1 2 3 4 5 6 7", "room 101, 2nd floor"),
    *("1500 - 2000 euros", "12500.50", "2500000", "21-15 21-18", "15.03.2024-20.03.2024", "in 2019. 300 people"),
    *("react@18.2.0", "€1250 - 1375", "2 345 000", "2019, 2020, 2021, 2022", "4111, 1111, 1111, 1112"),
    *("the password is wrong", "I forgot my password", "zip code is 84604", "I code in python3", "iPhone11Pro"),
    *("https://example.org/watch?v=aB3dE5fG7hJ", "HuggingFaceTB/SmolLM2-135M-Instruct", "the key is patience"),
]
CREDENTIALS = [
    ("wifi password is {}", "Tr0ub4dor&3"),
    ("Password: {}", "correct horse battery staple"),
    ("the password for the router is {}, ok?", "sunshine"),
    ("changed my password to {}", "hunter22"),
    ('pw "{}"', "my dog rex"),
    ("das Passwort ist {}", "blume77"),
    ("密码是{}", "abc12345"),
    ("your code is {}", "482913"),
    ("your code is {}.", "482 913"),
    ("{} is your verification code", "G-482913"),
    ("PIN {}", "4821"),
    ("cvv: {}", "123"),
    ("API_KEY={}", "abcd1234efgh"),
    ("try {} again", "Tr0ub4dor&3"),
    ("https://example.org/a?token={}&page=2", "abc123def"),
    ("https://example.org/j/1?pwd={}.", "abcDEF"),
    ("postgres://ana:{}@db.example.org/x", "hunter2"),
    ("Bearer {}", "abcdefghij" * 3),
    ("my key\n{}\nthanks", "-----BEGIN RSA PRIVATE KEY-----\nMIIB\n-----END RSA PRIVATE KEY-----"),
]


@pytest.mark.parametrize(("frame", "secret"), CREDENTIALS)
def test_credentials_are_redacted(frame, secret):
    expected = frame.format("[SECRET]")
    assert redact_pii(frame.format(secret)) == expected
    assert redact_pii(expected) == expected


def test_a_label_overrides_the_shape_of_an_amount():
    assert redact_pii("call me on 600 000 000 about the 600 000 000") == "call me on [PHONE] about the 600 000 000"


def test_answers_to_a_request_and_repeats_of_a_secret_are_redacted():
    turns = ["what's the wifi password?", "sunshine", "and the door code", "it's 482913", "482913 again?", "sunshine!"]
    assert redact_texts(turns, [-1, 0, 1, 2, 3, 4]) == [
        *(turns[0], "[SECRET]", turns[2], "it's [SECRET]", "[SECRET] again?", "sunshine!")
    ]


@pytest.mark.parametrize(
    "unit", ["1", "1 ", "1111,", "a", "a@", "a.", "A1", "code ", "password ", "?a=", "://", "AB12 "]
)
def test_a_long_repetitive_text_is_redacted_in_bounded_time(unit):
    """With a quadratic pattern this would not end."""
    assert redact_pii(unit * 10_000 + " ana@example.org").endswith("[EMAIL]")


def test_pseudonyms_depend_on_the_key_and_leave_other_names_alone():
    hashed = hash_private_name("Chat with +44 7700 900456")
    assert hashed.startswith("Chat with [PHONE]#") and hash_private_name(hashed) == hashed
    assert compute_name_hash(hashed) == compute_name_hash("Chat with +44 7700 900456")
    key = load_pseudonym_key()
    assert load_pseudonym_key() == key and len(key) == 32
    others = [hash_private_name("Chat with +44 7700 900457"), hashed]
    assert len({hashed, pseudonymize_name(hashed, b"other"), *(pseudonymize_name(name, key) for name in others)}) == 4
    for name in ("Ana", "2024-03-14", "12345678-1234-1234-1234-123456789012"):
        assert pseudonymize_name(hash_private_name(name), key) == name


def test_hashed_names_keep_their_split_and_their_speaker_vector():
    log = [message | {"author": f"+1 555 010 777{message['author'][1]}"} for message in tiny.generate_messages()]
    options = {"split_by": "user", "speakers": ["+1 555 010 7770", "+1 555 010 7771"]}
    hashed, raw = HistoryDataModule(log, **options), HistoryDataModule(log, mask_private=False, **options)
    assert hashed.split.tolist() == raw.split.tolist() and hashed.counts == raw.counts
    users = Users(4, 3).eval()
    users.initialize_from_data(hashed)
    torch.nn.init.normal_(users.own)
    expected = users(raw.authors)
    assert torch.equal(users(hashed.authors), expected) and len(expected.unique(dim=0)) == 3
    users.known %= PRIVATE_HASH_FLAG  # as saved under rules by which these names were not private
    assert torch.equal(users(hashed.authors), expected)


@pytest.mark.parametrize(("label", "text"), [(label, text) for label, texts in PRIVATE.items() for text in texts])
def test_what_is_private_is_masked(label, text):
    for frame in ("{}", "it is {}.", "(or {})", "电话是{}好吗", "at 10:30 {}\nbye"):
        assert redact_pii(frame.format(text)) == frame.format(label)


@pytest.mark.parametrize("text", HARMLESS)
def test_dates_and_amounts_stay(text):
    assert redact_pii(text) == text


def test_arrow_skips_only_texts_with_nothing_to_redact_pii():
    rng = random.Random(0)
    pieces = [*HARMLESS, *(text for texts in PRIVATE.values() for text in texts), *"a1 .-(\n"]
    pieces += [part for frame, secret in CREDENTIALS for part in (frame.format(secret), *frame.split("{}"), secret)]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(2000)]
    skipped = pc.invert(pc.match_substring_regex(texts, PREFILTER)).to_pylist()
    assert any(skipped) and [text for text in compress(texts, skipped) if redact_pii(text) != text] == []


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bart"])
def test_a_mask_is_read_but_carries_no_loss(load, kind):
    model, d = load(kind), Dialogue([], ["what ?", "[PHONE] the cat [EMAIL]", "no", "yes"])
    batch = tiny.build_batch(model, [d])
    assert model.decode_tokens(batch.labels.targets.tolist()) == "the catyes" and len(batch.labels.targets) == len(
        model.log_probs(batch)
    )
    log_probs, targets = tiny.compute_reference_log_probs(model, d, 1)
    at = len(model.tokenizer.encode("[PHONE]", add_special_tokens=False))
    plain = log_probs.gather(1, targets[:, None])[[at, at + 1, -1], 0]
    torch.testing.assert_close(model.log_probs(batch)[:3], plain, atol=1e-4, rtol=0)
    unmasked = tiny.build_batch(model, [Dialogue([], ["what ?", "a"])])
    assert model.prefill(batch).generate_ids(Decoding(5))[0] == model.prefill(unmasked).generate_ids(Decoding(5))[0]


@pytest.mark.parametrize("keep", [False, True])
def test_no_number_reaches_a_model_unless_asked(load, keep):
    log = [
        m | {"text": f"{m['text']} 555-010-0199", "author": f"+1 555 010 777{m['author'][1]}"}
        for m in tiny.generate_messages(group=3)
    ]
    model, switch = load(), {"mask_private": False} if keep else {}
    batches = list(HistoryDataModule(log, **switch).loader("train", model))
    seen = [model.tokenizer.decode(batch.inputs.input_ids.flatten()) + str(batch.pasts) for batch in batches]
    data = PersonaDataModule(test_source=[Dialogue(["a@example.com"], ["555-010-0199", "ok"])], **switch)
    for text in ("0199", "777"):
        assert (text in str(seen)) == keep
    assert ("@" in str(data.splits)) == ("0199" in str(data.splits)) == keep
