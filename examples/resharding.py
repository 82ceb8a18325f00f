"""Weight sync from 2 trainers, which hold rows, to 3 generators, which hold columns.

Each generator reads its columns of each trainer's rows, straight into place. No process ever holds
the whole model, and no byte is transferred twice.

python examples/resharding.py
"""

import multiprocessing

import numpy as np

import tensorxfer as tx

TRAINERS, GENERATORS = 2, 3
SHAPES = {"wte": (5001, 768), "mlp.up": (768, 3072), "mlp.down": (3072, 768)}


def shard_slice(length, rank, ranks):
    return slice(length * rank // ranks, length * (rank + 1) // ranks)


def block(name, rows, columns):
    """A block of a matrix in which each element's value is its position in the whole matrix."""
    height, width = SHAPES[name]
    return np.add.outer(np.arange(height)[rows] * width, np.arange(width)[columns]).astype(
        np.float32
    )


def trainer(rank, driver):
    shard = {
        name: block(name, shard_slice(height, rank, TRAINERS), slice(None))
        for name, (height, _) in SHAPES.items()
    }
    with tx.Endpoint() as ep:
        ticket = ep.publish(shard)
        ep.send(str(ticket), driver, tag=rank)
        ep.recv(driver)  # every generator has finished, so the weights may change again
        ep.release(ticket)


def generator(rank, tickets, driver):
    with tx.Endpoint() as ep:
        # The generator needs no shapes beforehand: `describe` returns each trainer's layout.
        layouts = [ep.describe(ticket) for ticket in tickets]
        columns = {
            name: shard_slice(info.shape[1], rank, GENERATORS) for name, info in layouts[0].items()
        }
        shard, targets = {}, [{} for _ in tickets]
        for name, info in layouts[0].items():
            ends = np.cumsum([layout[name].shape[0] for layout in layouts])
            shard[name] = np.empty((ends[-1], columns[name].stop - columns[name].start), info.dtype)
            for into, rows in zip(targets, np.split(shard[name], ends[:-1]), strict=True):
                into[name] = rows

        select = {name: np.s_[:, index] for name, index in columns.items()}
        fetches = [
            ep.ifetch(t, select=select, into=into) for t, into in zip(tickets, targets, strict=True)
        ]
        for fetch in fetches:
            fetch.wait()

        correct = all(
            np.array_equal(shard[name], block(name, slice(None), columns[name])) for name in shard
        )
        ep.send((correct, sum(ep.stats()["bytes_received"].values())), driver, tag="done")


def main():
    def start(target, *args):
        process = multiprocessing.get_context("spawn").Process(target=target, args=args)
        process.start()
        return process

    with tx.Endpoint() as ep:
        processes = [start(trainer, rank, ep.address) for rank in range(TRAINERS)]
        receives = [ep.irecv(tag=rank) for rank in range(TRAINERS)]
        tickets = [receive.wait() for receive in receives]
        processes += [start(generator, rank, tickets, ep.address) for rank in range(GENERATORS)]
        results, sizes = zip(*(ep.recv(tag="done") for _ in range(GENERATORS)), strict=True)
        for receive in receives:
            ep.send("done", receive.peer)
    for process in processes:
        process.join()
    print(f"every generator has its columns: {all(results)}")
    print(f"bytes moved, in models: {sum(sizes) / sum(4 * h * w for h, w in SHAPES.values())}")


if __name__ == "__main__":
    main()
