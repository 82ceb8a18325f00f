"""Downloads models from Hugging Face for a run that has no network of its own."""

import subprocess
import sys

MODEL_FILES = ["*.json", "model.safetensors"]


class Downloader:
    """A process that stays outside the run's network namespace, if it is started first.

    It downloads nothing until a benchmark asks for a model that is not in the local cache.
    """

    def __init__(self):
        pipe = subprocess.PIPE
        command = [sys.executable, "-I", __file__]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def folder_of(self, model):
        """The folder that holds the model's files. Raises OSError if there is none to be had."""
        print(model, file=self._process.stdin, flush=True)
        outcome, _, text = self._process.stdout.readline().strip().partition(" ")
        if outcome != "folder":
            raise OSError(f"cannot download {model}: {text}")
        return text

    def close(self):
        self._process.kill()
        self._process.communicate()


def _download(model):
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = isinstance(try_to_load_from_cache(model, "model.safetensors"), str)
    return snapshot_download(model, allow_patterns=MODEL_FILES, local_files_only=cached)


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            print("folder", _download(line.strip()), flush=True)
        except Exception as error:
            print("error", repr(error), flush=True)
