"""The outputs of real tokenizers and models of transformers. The models are tiny and untrained."""

import runpy

import pytest
import torch

import tensorxfer as tx
from tests.support.remote import ROOT
from tests.support.scripts import lines_of
from tests.support.values import assert_equal, assert_same

pytestmark = pytest.mark.slow

TEXTS = ["a clear answer", "wrong"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "clear", "answer", "wrong", "well"]


def tokenizer(words=WORDS):
    from transformers import BertTokenizer

    return BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def classifier():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(WORDS), num_hidden_layers=2, initializer_range=1.0, **sizes)
    return BertForSequenceClassification(config).eval()


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=10, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config).eval()


def batch():
    return tokenizer()(TEXTS, padding=True, return_tensors="pt")


def classified():
    return classifier()(**batch(), output_hidden_states=True)


@pytest.fixture
def pair(spawn):
    return spawn().open(), spawn().open()


@pytest.mark.parametrize("registered", [False, True], ids=["as a pytree", "registered"])
def test_a_model_output(pair, registered):
    def send(ep):
        output = classified()
        if registered:
            tx.register_type(type(output))
        for _ in range(2):
            ep.send(output, b.address)

    def receive(ep):
        expected, into = classified(), classified()
        if registered:
            tx.register_type(type(expected))
        into.logits.detach().zero_()
        for got in (ep.recv(), ep.recv(into=into)):
            assert_same(got, expected)
            assert got.logits is got["logits"] is got[0]
            assert got.loss is None
        assert got.logits is into.logits

    a, b = pair
    a.run(send)
    b.run(receive)


def test_a_batch_encoding_still_maps_its_tokens_to_words(pair):
    def send(ep):
        tx.register_type(type(batch()))
        for _ in range(2):
            ep.send(batch(), b.address)

    def receive(ep):
        tx.register_type(type(expected := batch()))
        into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        for got in (ep.recv(), ep.recv(into=into)):
            assert_same(got, expected)
            assert_equal(got.word_ids(0), [None, 0, 1, 2, None])
            assert_equal(got.token_to_chars(0, 2), expected.token_to_chars(0, 2))
        assert got.input_ids is into["input_ids"]

    a, b = pair
    a.run(send)
    b.run(receive)


def test_decoding_goes_on_from_a_cache_that_has_crossed(pair):
    def prefill(tokens):
        from transformers import DynamicCache

        tx.register_type(DynamicCache, flatten=list, unflatten=DynamicCache)
        return language_model()(torch.tensor([tokens]), use_cache=True)

    def next_logits(output):
        return language_model()(torch.tensor([[4]]), past_key_values=output.past_key_values).logits

    def receive(ep):
        for into in (None, prefill([0, 0, 0])):
            assert_same(next_logits(ep.recv(into=into)), next_logits(prefill([1, 2, 3])))

    a, b = pair
    a.run(lambda ep: [ep.send(prefill([1, 2, 3]), b.address) for _ in range(2)])
    b.run(receive)


def test_the_reward_service_answers_every_client_that_lives(pair, tmp_path):
    texts = ["A clear and kind answer.", "Rude, and wrong.", "It still works well."]

    def save(_):
        for part in (tokenizer(), classifier()):
            part.save_pretrained(tmp_path)
        logits = classifier()(**tokenizer()(texts, padding=True, return_tensors="pt")).logits
        return logits.softmax(-1)[:, 1].tolist()

    rewards = pair[0].run(save)
    lines = lines_of("reward_service.py", tmp_path)
    assert [line.split(" ", 1)[1] for line in lines] == texts
    assert [float(line.split()[0]) for line in lines] == pytest.approx(rewards, abs=0.01)


def test_decoding_from_moved_pages_gives_the_tokens_of_one_process(spawn, tmp_path):
    def save(_):
        """Returns the text that the model generates, and checks that it depends on each page."""
        from transformers import GPT2Config, GPT2LMHeadModel

        example = runpy.run_path(str(ROOT / "examples/kv_cache.py"))
        words = list(dict.fromkeys([*WORDS, *example["PROMPT"].lower().split()]))
        torch.manual_seed(0)
        # With small or tied weights, a token depends on little but the token before it.
        weights = {"initializer_range": 0.3, "tie_word_embeddings": False}
        sizes = {"vocab_size": len(words), "n_embd": 64, "n_layer": 2, "n_head": 8}
        config = GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **weights)
        model = GPT2LMHeadModel(config).eval()
        for part in (tokenizer(words), model):
            part.save_pretrained(tmp_path)
        prompt = tokenizer(words).encode(example["PROMPT"])
        expected = example["decode_with_no_cache"](model, prompt)

        engine, pages = example["Engine"](tmp_path), torch.arange(example["PAGES"])
        for wrong in range(len(prompt) // example["PAGE_SIZE"]):
            tokens = [*prompt, engine.step(prompt, pages, cached=0)]
            for layer in engine.pool:
                layer[:, wrong] = layer[:, -1]
            while len(tokens) < len(expected):
                tokens.append(engine.step(tokens, pages, cached=len(tokens) - 1))
            assert tokens != expected, wrong
        return tokenizer(words).decode(expected[len(prompt) :])

    text = spawn().open().run(save)
    lines = lines_of("kv_cache.py", tmp_path)
    assert lines[1:] == [repr(text), "same tokens as in one process: True"]
