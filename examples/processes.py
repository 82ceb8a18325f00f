"""Plain multiprocessing: workers fetch published parameters, and send gradients back.

python examples/processes.py
"""

import multiprocessing

import numpy as np

import tensorxfer as tx

WORKERS, STEPS, FEATURES = 3, 30, 16
TRUTH = np.arange(FEATURES, dtype=np.float64)


def worker(seed, server, ticket):
    inputs = np.random.default_rng(seed).normal(size=(256, FEATURES))
    targets = inputs @ TRUTH
    weights = np.empty(FEATURES)
    with tx.Endpoint() as ep:
        for _ in range(STEPS):
            ep.fetch(ticket, into=weights)  # reads the current values; the server makes no call
            ep.send(inputs.T @ (inputs @ weights - targets) / len(inputs), server)
            ep.recv(server)


def main():
    weights = np.zeros(FEATURES)
    with tx.Endpoint() as ep:
        ticket = ep.publish(weights)
        for seed in range(WORKERS):
            multiprocessing.Process(target=worker, args=(seed, ep.address, ticket)).start()

        for _ in range(STEPS):
            receives = [ep.irecv() for _ in range(WORKERS)]
            gradients = [receive.wait() for receive in receives]
            # Every worker has fetched and is waiting, so the published array may change.
            weights -= 0.5 * np.mean(gradients, axis=0)
            for receive in receives:
                ep.send("go on", receive.peer)

    print("found the true weights:", np.allclose(weights, TRUTH, atol=1e-3))


if __name__ == "__main__":
    main()
