"""glibc ends the process if it cannot allocate a thread's thread-local data on first use."""

import weakref

from tests.support.limits import MEMORY, settle
from tests.support.messaging import connect, send
from tests.support.processes import eventually
from tests.support.tensors import SMALL, MiB, marked


def test_the_python_thread_first_wakes_when_address_space_has_run_out(spawn):
    def drop_a_receive(ep):
        target = marked(SMALL)
        ep.irecv(into=target)
        return weakref.ref(target)

    a, b = spawn().open("shm"), spawn(fresh=True).open("shm")
    connect(a, b)
    # The thread gets a stack but no heap, so each of its allocations needs a new page.
    with MEMORY.applied_to(b, 32 * MiB):
        target = b.keep(drop_a_receive)
        settle(b)
        with MEMORY.applied_to(b, -MiB):
            send(a, b, 1)
            assert eventually(lambda: b.run(lambda _: target() is None))
