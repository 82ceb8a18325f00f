"""Checks the layers of csrc/, as .importlinter does those of the Python package."""

import re
import sys
from pathlib import Path

CSRC = Path(__file__).parents[1] / "csrc"
LAYERS = ["base", "memory", "transport", "protocol", "engine", "python"]  # the lowest first
INTERFACES = {"transport/transport.h", "transport/channel.h"}
TRANSPORT_FILES = {"transport.h", "transport.cpp", "api.h"}


def transport_of(path):
    """The name of the transport whose folder the path is in, if any."""
    match = re.match(r"transport/(?!common/)(\w+)/", path)
    return match and match[1]


def problems_in(path):
    layer = path.partition("/")[0]
    if transport_of(path) and Path(path).name not in TRANSPORT_FILES:
        yield f"a transport's files are named {', '.join(sorted(TRANSPORT_FILES))}"
    for header in re.findall(r'#include "(.*)"', (CSRC / path).read_text()):
        its_layer = header.partition("/")[0]
        if its_layer not in LAYERS[: LAYERS.index(layer) + 1]:
            yield f"{header} is not in this layer or a lower one"
        elif (layer, its_layer) == ("protocol", "transport") and header not in INTERFACES:
            yield f"the protocol may include only the transports' interfaces, and not {header}"
        elif layer == "transport" and transport_of(header) not in (None, transport_of(path)):
            yield f"{header} belongs to one transport; shared code goes in transport/common"


paths = (file for file in sorted(CSRC.rglob("*")) if file.suffix in (".h", ".cpp", ".cu"))
problems = [
    f"csrc/{path}: {problem}"
    for path in (file.relative_to(CSRC).as_posix() for file in paths)
    for problem in problems_in(path)
]
sys.exit("\n".join(problems) or None)
