"""Weight sync, from sharded trainer ranks to workers that shard the weights differently.

docs/weights.md says how it works, and docs/architecture.md what each module does.
"""

from tensorxfer.weights._publisher import Publisher
from tensorxfer.weights._state import Shard
from tensorxfer.weights._subscriber import Subscriber

__all__ = ["Publisher", "Shard", "Subscriber"]
