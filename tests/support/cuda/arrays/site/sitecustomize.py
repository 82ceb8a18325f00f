"""Gives torch its "cuda" device when it is imported, in a process that knows nothing of tests."""

import importlib.machinery
import sys


class TorchFinder:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            from tests.support.cuda.arrays import install_torch

            execute(module)
            install_torch()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, TorchFinder())
