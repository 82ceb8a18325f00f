"""A reward model as a service: a tokenizer's output goes in, and the model's output comes back.

python examples/reward_service.py [MODEL]

MODEL is a text classifier's name on the Hugging Face hub, or its folder. The clients start before
the service does, and one of them is killed before it has its answer. It needs transformers.
"""

import contextlib
import multiprocessing
import os
import secrets
import signal
import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding
from transformers.modeling_outputs import SequenceClassifierOutput

import tensorxfer as tx

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PORT = 29650
SERVICE = f"127.0.0.1:{PORT}"

tx.register_type(BatchEncoding)
tx.register_type(SequenceClassifierOutput)


def serve(name, token):
    model = AutoModelForSequenceClassification.from_pretrained(name)
    with tx.Endpoint(port=PORT, token=token, timeout=None) as ep, torch.inference_mode():
        while True:
            with contextlib.suppress(tx.PeerLost):  # a client has died halfway through a request
                batch, client, tag = ep.recv_from(tag=tx.ANY_TAG)
                ep.isend(model(**batch), client, tag=tag)


def ask(name, token, texts, dies=False):
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with tx.Endpoint(token=token, timeout=600) as ep:
        ep.connect(SERVICE)
        ep.send(batch, SERVICE)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        rewards = ep.recv(SERVICE).logits.softmax(-1)[:, 1]
    lines = (f"{reward:.2f} {text}\n" for reward, text in zip(rewards, texts, strict=True))
    sys.stdout.write("".join(lines))


def start(target, *args):
    process = multiprocessing.Process(target=target, args=(*shared, *args), daemon=True)
    process.start()
    return process


if __name__ == "__main__":
    shared = sys.argv[1] if len(sys.argv) > 1 else MODEL, secrets.token_hex()
    early = [start(ask, ["A clear and kind answer.", "Rude, and wrong."]), start(ask, ["?"], True)]
    start(serve)
    for client in early:
        client.join()
    start(ask, ["It still works well."]).join()
