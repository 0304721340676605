import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from onnxcl.generation.pieces import decoded, until


def like_gpt2():
    vocabulary = {token: n for n, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ĠÃ"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", "a"), ("Ġ", "Ã")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def like_llama():
    vocabulary = {token: n for n, token in enumerate([*(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "▁a"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.mark.parametrize("make", [like_gpt2, like_llama])
@pytest.mark.parametrize("prompt", ["a", "a 日本", "a<s>"])
@pytest.mark.parametrize("text", [" a  a é", "語🙂🙂 a", "a<s> a<s><s>   a", "\n\n a"])
def test_pieces_are_whole_characters_and_join_to_the_text(make, prompt, text):
    tokenizer = make()
    pieces = list(decoded(tokenizer.encode(text).ids, tokenizer.decode, tokenizer.encode(prompt).ids))
    assert "".join(pieces) == text.replace("<s>", "")
    assert all(1 <= len(piece) <= 2 for piece in pieces)


@pytest.mark.parametrize("make", [like_gpt2, like_llama])
def test_a_character_that_is_cut_off_is_shown_as_one_that_is_unknown(make):
    tokenizer = make()
    assert list(decoded(tokenizer.encode("éé").ids[:-1], tokenizer.decode, [])) == ["é", "\N{REPLACEMENT CHARACTER}"]


def test_the_work_for_a_token_does_not_grow_with_the_text():
    tokenizer, lengths = like_llama(), []

    def decode(tokens):
        lengths.append(len(tokens))
        return tokenizer.decode(tokens)

    assert "".join(decoded(tokenizer.encode("a é" * 99).ids, decode, [])) == "a é" * 99
    assert max(lengths) <= 4


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        (["a E", "N", "D b"], ["END"], ["a "]),
        (["a E", "N", "E", "x", " E"], ["END"], ["a ", "EN", "Ex", " ", "E"]),
        (["aa", "a", "b"], ["aab"], ["a"]),
        (["one two three"], ["three", "two"], ["one "]),
        (["x", "y"], ["x"], []),
    ],
)
def test_what_may_begin_a_stop_string_is_held_back(pieces, stops, expected):
    assert list(until(pieces, stops)) == expected
