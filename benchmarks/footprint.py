"""Start-up time, first without and then with compiled kernels, and the memory of all processes. Linux only.

Arguments are for `baton serve`, such as a model.
"""

import os
import sys
import tempfile
import time

import psutil
from huggingface_hub.constants import HF_HOME

from tests.support.clusters import served


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
        for name in ("first", "second", "third", "fourth"):
            start = time.perf_counter()
            # A pool of one block is as good as none.
            with served(*sys.argv[1:], "--kv-blocks", 1, env=env) as cluster:
                elapsed_s = time.perf_counter() - start
                cluster.complete("Hello", max_tokens=8)
                launcher = psutil.Process(cluster.process.pid)
                pss = sum(each.memory_full_info().pss for each in [launcher, *launcher.children(recursive=True)])
            print(f"{name} start: {elapsed_s:.1f} s, {pss / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
