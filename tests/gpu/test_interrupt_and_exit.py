"""Ctrl-C and the interpreter's exit during a transfer of GPU tensors."""

import contextlib
import threading

import tensorxfer as tx
from tests.gpu.conftest import on_routes, on_stand_in
from tests.support import cuda, gpu
from tests.support.cuda.arrays.runtime import OUT_OF_MEMORY
from tests.support.limits import each_side
from tests.support.processes import eventually
from tests.support.shutdown import ctrl_c, pending, resume_during_shutdown
from tests.support.tensors import LARGE


def interrupt_as_it_ends(ep, then=lambda: None):
    """Gives the KeyboardInterrupt of a receive whose message arrived at that very moment."""

    def let_it_arrive():
        ep.send(gpu.numbered(1, LARGE), ep.address)
        assert eventually(pending(ep, 0))
        then()

    gpu.numbered(0)
    with ctrl_c(pending(ep, 1), let_it_arrive) as caught:
        ep.recv()
    return caught.value


@on_routes("auto")
def test_a_receive_that_ends_at_the_moment_of_ctrl_c_leaves_its_message(a):
    def receive(ep):
        assert not hasattr(interrupt_as_it_ends(ep), "transfer")
        return gpu.describe(ep.recv())

    assert a.run(receive) == (gpu.CUPY, 1)


@on_stand_in
@on_routes("auto")
def test_an_interrupted_receive_that_cannot_put_its_message_back_gives_its_transfer(a):
    def receive(ep):
        interrupt = interrupt_as_it_ends(ep, lambda: cuda.refuse("cuMemcpyAsync", OUT_OF_MEMORY))
        assert not ep.irecv().done()
        return gpu.describe(interrupt.transfer.wait())

    assert a.run(receive) == (gpu.CUPY, 1)


@each_side
@on_routes("auto", "nccl", "tcp")
def test_the_interpreter_exits_under_a_daemon_thread_in_mid_transfer(peer, side, capfd):
    def keep_fetching(ep):
        def fetch():
            with contextlib.suppress(tx.TransferError):
                while True:
                    ep.fetch(ticket)
                    busy.set()

        busy = threading.Event()
        gpu.numbered(0)
        threading.Thread(target=fetch, daemon=True).start()
        assert busy.wait(60)

    exiting, other = peer(fresh=True), peer()
    a, b = (exiting, other) if side == "sender" else (other, exiting)
    ticket = a.run(lambda ep: ep.publish(gpu.numbered(1, 4 * LARGE)))
    b.run(keep_fetching)
    other.pause()
    exiting.run(resume_during_shutdown, other.pid)
    assert (exiting.exit(), capfd.readouterr().err) == (0, "")
